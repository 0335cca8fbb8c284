"""How many reservations are unresolved, for the admin and for monitors."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from django.db.models import Count, Max, Min, Q

from ..models import UNRESOLVED, Record, State, UtcNow


@dataclass
class Backlog:
    running: int = 0
    indeterminate: int = 0
    abandoned: int = 0
    # Of those that need someone: a running request is no cause for alarm.
    oldest: timedelta | None = None


def backlog(aliases: Sequence[str]) -> Backlog:
    failed = Q(state=State.INDETERMINATE)
    abandoned = Q(state=State.RUNNING, abandon_at__lte=UtcNow())
    total = Backlog()
    for alias in aliases:
        # A committed receipt is never unresolved, so the index on the state is all this needs.
        unresolved = Record.objects.using(alias).filter(state__in=UNRESOLVED)
        found = unresolved.aggregate(
            running=Count("digest", filter=~failed & ~abandoned),
            indeterminate=Count("digest", filter=failed),
            abandoned=Count("digest", filter=abandoned),
            first=Min("created_at", filter=failed | abandoned),
            now=Max(UtcNow()),
        )
        total.running += found["running"]
        total.indeterminate += found["indeterminate"]
        total.abandoned += found["abandoned"]
        if found["first"]:
            total.oldest = max(found["now"] - found["first"], total.oldest or timedelta(0))
    return total
