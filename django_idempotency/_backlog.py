"""The counts of unfinished work, for `idempotency_status` and the admin's front page."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from django.db.models import Count, Max, Min, Q, QuerySet
from django.db.models.functions import Coalesce

from ._clock import UtcNow
from ._engine import tenants
from ._phases import CallPhase, Wait, in_call_phase
from .models import IS_STEP, QueuedCall, Reconciliation, Record, RecordQuerySet

_Record = TypeVar("_Record", bound=Record)

# The names that `idempotency_status` prints, in its order.
_NAMES = (
    "running",
    "indeterminate",
    "abandoned",
    "interrupted",
    "late_results",
    "overdue_calls",
    "slow_calls",
    "held_calls",
    "failing_calls",
    "given_up_calls",
)


@dataclass
class Backlog:
    counts: dict[str, int]
    # The longest that any of them has been stuck. One that is simply running is not stuck.
    longest_wait: timedelta | None = None


def on_first_attempt(records: RecordQuerySet[Record]) -> RecordQuerySet[Record]:
    """The running operations that have never been taken over."""
    return records.running().exclude(IS_STEP).filter(stalls=None)


def on_a_retry(records: RecordQuerySet[Record]) -> RecordQuerySet[Record]:
    """The running operations that a retry has taken over after an interruption."""
    return records.running().exclude(IS_STEP).exclude(stalls=None)


def not_told_to_wait(records: RecordQuerySet[_Record]) -> RecordQuerySet[_Record]:
    return records.filter(Q(waits_until=None) | Q(waits_until__lte=UtcNow()))


def count_visible(alias: str) -> Backlog:
    """What the current tenant's operator may see in one database."""
    backlog = Backlog(dict.fromkeys(_NAMES, 0))
    _add_database(backlog, alias, tenants.seen_from_here(alias))
    return backlog


def count_everywhere(aliases: Sequence[str]) -> Backlog:
    """The total of every schema in these databases."""
    backlog = Backlog(dict.fromkeys(_NAMES, 0))
    for alias, schema in tenants.places(aliases):
        with tenants.in_place(alias, schema):
            _add_database(backlog, alias, Q())
    return backlog


def _add_database(backlog: Backlog, alias: str, is_visible: Q) -> None:
    records = Record.objects.using(alias).filter(is_visible)
    entries = Reconciliation.objects.using(alias).filter(is_visible)
    calls = QueuedCall.objects.using(alias).filter(is_visible)
    backlog.counts["running"] += on_first_attempt(records).count()
    stuck = not_told_to_wait(records)
    since = Coalesce("waits_until", "created_at")
    _add_stuck(backlog, "indeterminate", stuck.failed(), since)
    _add_stuck(backlog, "abandoned", stuck.abandoned(), since)
    _add_stuck(backlog, "interrupted", stuck.interrupted(), since)
    # An operation that fails on every retry must not clear the alert while a retry is under way.
    _add_stuck(backlog, "interrupted", on_a_retry(stuck), since)
    _add_stuck(backlog, "late_results", entries.filter(needs_attention=True))
    overdue = calls.filter(in_call_phase(CallPhase.DUE)).exclude(waiting_for=Wait.TURN)
    _add_stuck(backlog, "overdue_calls", overdue, since="due_at")
    held = calls.filter(line__isnull=False, waiting_for=Wait.TURN)
    _add_stuck(backlog, "held_calls", held, count=Count("line", distinct=True))
    running = calls.filter(in_call_phase(CallPhase.RUNNING))
    slow = running.filter(failing_since=None, report_by__lte=UtcNow())
    _add_stuck(backlog, "slow_calls", slow, since="tried_at")
    # Nor must a call that fails on every retry.
    failing = calls.filter(failing_since__isnull=False, due_at__isnull=False)
    _add_stuck(backlog, "failing_calls", failing, since="failing_since")
    _add_stuck(backlog, "given_up_calls", calls.given_up(), since="failing_since")


def _add_stuck(
    backlog: Backlog,
    name: str,
    rows: QuerySet[Record | Reconciliation | QueuedCall],
    since: str | Coalesce = "created_at",
    count: Count | None = None,
) -> None:
    """Add the rows to the count of this name. Each has been stuck from its time in `since`."""
    # `aggregate()` takes only aggregates, so the database's time is wrapped in one.
    found = rows.aggregate(count=count or Count("*"), earliest=Min(since), now=Max(UtcNow()))
    backlog.counts[name] += found["count"]
    if found["earliest"]:
        wait = found["now"] - found["earliest"]
        backlog.longest_wait = max(wait, backlog.longest_wait or timedelta(0))
