"""The counts of unfinished work, for `idempotency_status` and the admin's front page."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

from django.db.models import Count, Exists, F, Max, Min, OuterRef, Q, QuerySet, Subquery
from django.db.models.expressions import Combinable
from django.db.models.functions import Coalesce

from ._calls import lanes
from ._clock import UtcNow, elapsed
from ._engine import tenants
from ._phases import STOPPED, CallPhase, Phase, Wait, in_call_phase, in_phase
from .models import (
    IS_STEP,
    QueuedCall,
    QueuedCallQuerySet,
    Reconciliation,
    Record,
    RecordQuerySet,
)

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
class Tally:
    count: int = 0
    # The longest that any of them has been stuck. One that is simply running is not stuck.
    longest_wait: timedelta | None = None
    # There are more than were counted.
    is_cut: bool = False


@dataclass
class Backlog:
    # How many calls of each function to count, or None for all.
    most_calls: int | None = None
    tallies: dict[str, Tally] = field(default_factory=lambda: {name: Tally() for name in _NAMES})

    @property
    def longest_wait(self) -> timedelta | None:
        waits = [tally.longest_wait for tally in self.tallies.values()]
        return max((wait for wait in waits if wait is not None), default=None)

    def add_database(self, alias: str, is_visible: Q) -> None:
        self._add_records(Record.objects.using(alias).filter(is_visible))
        entries = Reconciliation.objects.using(alias).filter(is_visible)
        self._add("late_results", entries.filter(needs_attention=True), F("created_at"))
        self._add_calls(lanes.calls_in(alias).filter(is_visible))

    def _add_records(self, records: RecordQuerySet[Record]) -> None:
        self.tallies["running"].count += on_first_attempt(records).count()
        stuck = not_told_to_wait(records)
        since = Coalesce("waits_until", "created_at")
        self._add("indeterminate", stuck.failed(), since)
        self._add("abandoned", stuck.abandoned(), since)
        self._add("interrupted", without_a_call(stuck.interrupted()), since)
        # An operation that fails on every retry must not clear the alert while one is under way.
        self._add("interrupted", without_a_call(on_a_retry(stuck)), since)

    def _add_calls(self, calls: QueuedCallQuerySet) -> None:
        its_lanes = lanes.all_lanes(calls.db)
        most = self.most_calls
        for part in lanes.in_index_order(_free_to_run(calls), CallPhase.DUE, its_lanes):
            self._add("overdue_calls", part, F("due_at"), most)
        for part in lanes.in_index_order(calls, CallPhase.FAILING, its_lanes):
            self._add("failing_calls", part, F("failing_since"), most)
        for part in lanes.in_index_order(calls, CallPhase.GIVEN_UP, its_lanes):
            since = Coalesce("failing_since", "retrying_since", "created_at")
            self._add("given_up_calls", part, since, most)
        running = calls.filter(in_call_phase(CallPhase.RUNNING))
        slow = running.filter(failing_since=None, report_by__lte=UtcNow())
        self._add("slow_calls", slow, F("tried_at"))
        # Nor must a call that fails on every retry.
        self._add("failing_calls", running.exclude(failing_since=None), F("failing_since"))
        self._add_held(calls)

    def _add_held(self, calls: QueuedCallQuerySet) -> None:
        """A line counts once, by its oldest call that is held."""
        held = QueuedCall.objects.filter(line=OuterRef("turn"), waiting_for=Wait.TURN)
        oldest = Subquery(held.order_by("created_at").values("created_at")[:1])
        holding = calls.filter(Exists(held), turn__isnull=False)
        self._add("held_calls", holding, oldest, self.most_calls)

    def _add(self, name: str, rows: QuerySet, since: Combinable, most: int | None = None) -> None:
        """Each of the rows has been stuck from its time in `since`."""
        times = rows.values(stuck_since=since)
        counted = times if most is None else times[:most]
        # `aggregate()` takes only aggregates, so the database's time is wrapped in one.
        found = counted.aggregate(count=Count("*"), earliest=Min("stuck_since"), now=Max(UtcNow()))
        tally = self.tallies[name]
        tally.count += found["count"]
        tally.is_cut |= found["count"] == most
        if found["earliest"]:
            wait = elapsed(found["earliest"], found["now"])
            tally.longest_wait = max(wait, tally.longest_wait or timedelta(0))


def _free_to_run(calls: QueuedCallQuerySet) -> QueuedCallQuerySet:
    """A call that waits for its line, or for a record in doubt, is counted as that."""
    stopped = Record.objects.using(calls.db).filter(in_phase(*STOPPED)).with_phase()
    in_doubt = stopped.exclude(Q(phase=Phase.INTERRUPTED)).values("digest")
    return calls.exclude(waiting_for=Wait.TURN).exclude(waits_for__in=in_doubt)


def on_first_attempt(records: RecordQuerySet[Record]) -> RecordQuerySet[Record]:
    """The running operations that have never been taken over."""
    return records.running().exclude(IS_STEP).filter(stalls=None)


def on_a_retry(records: RecordQuerySet[Record]) -> RecordQuerySet[Record]:
    """The running operations that a retry has taken over after an interruption."""
    return records.running().exclude(IS_STEP).exclude(stalls=None)


def not_told_to_wait(records: RecordQuerySet[_Record]) -> RecordQuerySet[_Record]:
    return records.filter(Q(waits_until=None) | Q(waits_until__lte=UtcNow()))


def without_a_call(operations: RecordQuerySet[Record]) -> RecordQuerySet[Record]:
    """An interrupted operation that a queued call is trying is counted as that call."""
    calls = QueuedCall.objects.filter(key=OuterRef("key"), digest=OuterRef("digest"))
    return operations.filter(~Exists(calls.filter(attempts__gt=0)))


def count_visible(alias: str, most_calls: int) -> Backlog:
    """What the current tenant's operator may see in one database."""
    backlog = Backlog(most_calls)
    backlog.add_database(alias, tenants.seen_from_here(alias))
    return backlog


def count_everywhere(aliases: Sequence[str]) -> Backlog:
    """The total of every schema in these databases."""
    backlog = Backlog()
    for alias, schema in tenants.places(aliases):
        with tenants.in_place(alias, schema):
            backlog.add_database(alias, Q())
    return backlog
