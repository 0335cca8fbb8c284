"""How many reservations are unresolved, for the admin and for monitors."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from django.db.models import Count, Max, Min, Q

from ..models import ABANDONED, FAILED, INTERRUPTED, UNRESOLVED, Record, State, UtcNow


@dataclass
class Backlog:
    running: int = 0
    indeterminate: int = 0
    abandoned: int = 0
    interrupted: int = 0
    # Of those that need someone: a running or interrupted one is no cause for alarm.
    oldest: timedelta | None = None


def backlog(aliases: Sequence[str]) -> Backlog:
    running = Q(state=State.RUNNING, abandon_at__gt=UtcNow(), operation_id=None)
    total = Backlog()
    for alias in aliases:
        # A committed receipt is never unresolved, so the index on the state is all this needs.
        unresolved = Record.objects.using(alias).filter(state__in=UNRESOLVED)
        found = unresolved.aggregate(
            running=Count("digest", filter=running),
            indeterminate=Count("digest", filter=FAILED),
            abandoned=Count("digest", filter=ABANDONED),
            resumable=Count("digest", filter=INTERRUPTED),
            first=Min("created_at", filter=FAILED | ABANDONED),
            now=Max(UtcNow()),
        )
        total.running += found["running"]
        total.indeterminate += found["indeterminate"]
        total.abandoned += found["abandoned"]
        if found["resumable"]:
            total.interrupted += unresolved.interrupted().count()
        if found["first"]:
            total.oldest = max(found["now"] - found["first"], total.oldest or timedelta(0))
    return total
