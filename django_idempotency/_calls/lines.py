"""`serial_by`: the calls of one function with one value form a *line*, and run in its order.

Only the call that has the line's *turn* may be taken, and a unique index lets just one have it.
It keeps the turn until it is deleted, which passes that on to the earliest call that is left.

Queueing knows nothing of turns, so it waits for no lock. The worker that first meets a call either
gives it the turn or *holds* it, which puts it out of every worker's way.
"""

from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from django.db import IntegrityError, connections, transaction
from django.db.models import F

from .._clock import UtcNow
from .._phases import Wait
from ..models import QueuedCallQuerySet
from . import schedule
from .lanes import calls_in

_MOST_TO_HOLD = 1000
# A held call is looked at again after this long, in case someone has deleted the one with the turn.
_HOLD = timedelta(hours=1)


def put_in_order(alias: str, line: str) -> None:
    """Give the turn to the line's first call, if none has it, and hold the others that are due."""
    calls = calls_in(alias)
    holder = calls.filter(turn=line).values_list("pk", flat=True).first()
    first = holder or _in_order(alias, line).values_list("pk", flat=True).first()
    # Another worker may have given the turn to a call that has only just committed.
    with suppress(IntegrityError), transaction.atomic(alias):
        # While it is locked it cannot be deleted, so it will pass the turn to those held here.
        if first is None or not _lock_unless_busy(calls.filter(pk=first)):
            return
        if holder is None:
            _give_turn(alias, first)
        others = calls.filter(line=line, turn=None).due().order_by("due_at")
        ids = _lock_unless_busy(others, _MOST_TO_HOLD)
        calls.filter(pk__in=ids).update(**schedule.due(UtcNow() + _HOLD), waiting_for=Wait.TURN)


def pass_turn(alias: str, line: str | UUID) -> None:
    """Call it in the transaction that has deleted the call with the turn."""
    gone: list[UUID] = []
    while True:
        following = _in_order(alias, line).exclude(pk__in=gone).values_list("pk", flat=True).first()
        if following is None or _give_turn(alias, following):
            return
        gone.append(following)  # It has just been cancelled.


def _in_order(alias: str, line: str | UUID) -> QueuedCallQuerySet:
    # The id decides between calls that a coarse clock has given the same time.
    return calls_in(alias).filter(line=line).order_by("created_at", "id")


def _give_turn(alias: str, call_id: UUID) -> bool:
    call = calls_in(alias).filter(pk=call_id, turn=None)
    # It has been due since it was queued, so it comes before the function's later calls.
    return bool(call.update(**schedule.due(F("created_at")), turn=F("line"), waiting_for=""))


def _lock_unless_busy(calls: QueuedCallQuerySet, most: int = 1) -> list[UUID]:
    """The ids of those that it has locked. A worker must not wait for a user's transaction."""
    if connections[calls.db].features.has_select_for_update_skip_locked:
        return list(calls.select_for_update(skip_locked=True).values_list("pk", flat=True)[:most])
    calls_in(calls.db).filter(pk=UUID(int=0)).update(attempts=0)  # SQLite's only lock is a write.
    return list(calls.values_list("pk", flat=True)[:most])
