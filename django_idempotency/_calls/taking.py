"""Taking calls for an attempt, and holding them while it runs.

Taking a call moves its `due_at` ahead, so that other workers leave it alone. That is no lock: if
the hold lapses and two workers run one call, `once` decides between them.
"""

from collections.abc import Collection
from contextlib import nullcontext
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db import connections, transaction
from django.db.models import F, Q
from django.db.models.functions import Coalesce, Left

from .._clock import UtcNow
from .._engine.functions import Limits
from .._engine.queries import delete_rows
from ..models import QueuedCallQuerySet
from . import lines, schedule
from .lanes import Lane, calls_in

LOST = "its worker never reported back"
# A supervisor renews its holds, so they can be short.
_SUPERVISORS_HOLD = timedelta(seconds=30)
# An attempt without a time limit fails the alert after this long.
_TOO_SLOW = timedelta(hours=1)
# A batch stays small in memory and in a pipe, since longer arguments are read when the call runs.
_MOST_CHARACTERS = 4096
_MOST_LOOKS = 5


class Call(NamedTuple):
    """What an attempt needs to know of a queued call. It passes between processes."""

    lane: Lane
    id: str
    key: str
    digest: str
    parent_id: str | None
    module: str
    schema_name: str
    start_of_arguments: str
    # The number of this attempt. Its writes name that, so they cannot undo a later attempt's.
    attempt: int
    due_at: datetime
    # Of the attempt before this one.
    tried_at: datetime | None
    follows_lost_attempt: bool
    waits_for: str | None
    line: str | None
    # It is in a line, and has not been given the turn.
    is_out_of_turn: bool

    def row(self) -> QueuedCallQuerySet:
        return calls_in(self.lane.alias).filter(pk=self.id)

    def own_row(self) -> QueuedCallQuerySet:
        """Its row, unless another attempt has taken it since."""
        return self.row().filter(attempts=self.attempt)

    def arguments(self) -> str:
        if len(self.start_of_arguments) < _MOST_CHARACTERS:
            return self.start_of_arguments
        return self.row().values_list("arguments", flat=True).get()


def read(calls: QueuedCallQuerySet, schema: str, most: int) -> list[Call]:
    rows = calls.annotate(start=Left("arguments", _MOST_CHARACTERS)).values_list(
        *("id", "name", "queue", "key", "digest", "parent_id", "module", "schema_name", "start"),
        *("attempts", "due_at", "tried_at", "report_by", "waits_for", "line", "turn"),
        named=True,
    )
    alias = calls.db
    return [
        Call(
            lane=Lane(alias, schema, row.name, row.queue),
            id=str(row.id),
            key=row.key,
            digest=str(row.digest),
            parent_id=str(row.parent_id) if row.parent_id else None,
            module=row.module,
            schema_name=row.schema_name,
            start_of_arguments=row.start,
            attempt=row.attempts + 1,
            due_at=row.due_at,
            tried_at=row.tried_at,
            follows_lost_attempt=row.report_by is not None,
            waits_for=str(row.waits_for) if row.waits_for else None,
            line=str(row.line) if row.line else None,
            is_out_of_turn=row.line != row.turn,
        )
        for row in rows[:most]
    ]


def take(call: Call, hold: timedelta, limits: Limits) -> bool:
    """False if another worker has been quicker."""
    as_read = call.row().due().filter(attempts=call.attempt - 1)
    if call.follows_lost_attempt:
        _count_as_lost(as_read)
    return bool(_begin_attempt(as_read, hold, limits))


def take_batch(lane: Lane, most: int, in_hand: Collection[str] = ()) -> list[Call]:
    """For a supervisor. It learns of a function's own limits once the call has started."""
    due = lane.due_calls()
    if in_hand:
        due = due.exclude(pk__in=in_hand)
    for _ in range(_MOST_LOOKS):
        taken, lines_out_of_order = _take_if_in_turn(due, lane, most)
        if not lines_out_of_order:
            return taken
        for line in lines_out_of_order:
            lines.put_in_order(lane.alias, line)
        # A long line takes several rounds to hold, and must not keep the others waiting.
        due = due.exclude(line__in=lines_out_of_order, turn=None)
    return _take_if_in_turn(due.filter(Q(line=None) | Q(turn__isnull=False)), lane, most)[0]


def _take_if_in_turn(due: QueuedCallQuerySet, lane: Lane, most: int) -> tuple[list[Call], set[str]]:
    """Takes the first calls, or gives the lines of those among them that are out of turn."""
    can_lock = connections[lane.alias].features.has_select_for_update_skip_locked
    with transaction.atomic(lane.alias) if can_lock else nullcontext():
        calls = read(due.select_for_update(skip_locked=True), lane.schema, most)
        out_of_order = {call.line for call in calls if call.line and call.is_out_of_turn}
        if out_of_order or not calls:
            return [], out_of_order
        if not can_lock:
            return [call for call in calls if take(call, _SUPERVISORS_HOLD, Limits())], set()
        lost = [call for call in calls if call.follows_lost_attempt]
        if lost:
            _count_as_lost(_rows_of(lost))
        _begin_attempt(_rows_of(calls), _SUPERVISORS_HOLD, Limits())
    return calls, set()


def keep_holding(call: Call, limits: Limits) -> None:
    call.own_row().exclude(report_by=None).update(
        **schedule.due(UtcNow() + _SUPERVISORS_HOLD),
        report_by=F("tried_at") + (limits.time_limit or _TOO_SLOW),
    )


def give_back(call: Call) -> None:
    """It was taken, but never started. It keeps its place among the due calls."""
    call.own_row().update(
        **schedule.due(call.due_at),
        attempts=call.attempt - 1,
        tried_at=call.tried_at,
        report_by=UtcNow() if call.follows_lost_attempt else None,
    )


def delete(calls: list[Call]) -> None:
    """Their records are completed. They must be in one table, and in no line."""
    delete_rows(_rows_of(calls))


def finish(call: Call) -> None:
    """Delete one whose record is completed. In a line, that may wait for a `cancel()` to commit."""
    if call.line is None:
        delete_rows(call.row())
        return
    with transaction.atomic(call.lane.alias):
        if delete_rows(call.row()):
            lines.pass_turn(call.lane.alias, call.line)


def _rows_of(calls: list[Call]) -> QueuedCallQuerySet:
    return calls_in(calls[0].lane.alias).filter(pk__in=[call.id for call in calls])


def _begin_attempt(rows: QueuedCallQuerySet, hold: timedelta, limits: Limits) -> int:
    return rows.update(
        **schedule.due(UtcNow() + hold),
        attempts=F("attempts") + 1,
        tried_at=UtcNow(),
        report_by=UtcNow() + (limits.time_limit or _TOO_SLOW),
    )


def _count_as_lost(rows: QueuedCallQuerySet) -> None:
    rows.exclude(report_by=None).update(
        has_lost_attempt=True,
        failure=LOST,
        failure_details=None,
        failed_at=UtcNow(),
        failing_since=Coalesce("failing_since", "tried_at"),
    )
