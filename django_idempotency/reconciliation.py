"""Settling a reservation whose outcome is unknown, and erasing what is stored."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db import transaction

from . import _settings
from ._core import resuming, values
from ._core.accounting import account_for, account_for_erased_user, require_note, stored_record
from ._db import erasing
from ._db.rows import Result
from ._db.writes import completion, delete_rows, expire_if_orphaned, sealed
from ._http.given_response import given_response
from ._http.identity import actor, caller_id
from ._ids import new_id
from ._text import storable
from .models import (
    ABANDONED,
    FINISHED,
    UNRESOLVED,
    Reconciliation,
    Record,
    Reservation,
    State,
    UtcNow,
)

__all__ = [
    "ErasureResult",
    "StateChanged",
    "WorkerMayBeRunning",
    "complete",
    "erase_response",
    "erase_user",
    "release",
    "resume",
]

_Action = Reconciliation.Action
_NOT_GIVEN = object()


class StateChanged(Exception):
    """The record is not, or is no longer, in the state that the call needs."""


class WorkerMayBeRunning(Exception):
    """The reservation is only abandoned: its handler may still have its effect."""


@dataclass(frozen=True, kw_only=True)
class ErasureResult:
    """Counts of records. The `unresolved` were left as they are, to be reconciled first."""

    erased: int
    unresolved: int


def release(
    reservation: Reservation,
    *,
    note: str,
    by: object = None,
    worker_stopped: bool = False,
    reached: Collection[str] = (),
) -> None:
    """It did not happen, so a retry is to run it.

    A resumable operation keeps its steps, and its next attempt need not pass those in `reached`.
    """
    _require_steps(reservation, reached)
    stored = _as_read(reservation)
    stopped = stored.stopped()
    # A worker that failed since the record was read may have had its effect since then, too.
    surely_ended = stopped.exclude(ABANDONED).filter(state=reservation.state)
    notes = reservation.notes  # If they were deferred, they cannot be read after the DELETE.
    with transaction.atomic(stored.db):
        if reservation.resume_within:
            _allow_resuming(reservation, reached)
        elif not delete_rows(stopped if worker_stopped else surely_ended):
            if stored.abandoned().exists():
                raise WorkerMayBeRunning(
                    f"The worker of {reservation.command_id} never reported back. "
                    "Make sure that it has stopped, then pass worker_stopped=True."
                )
            raise _changed(reservation)
        account_for(reservation, _Action.RELEASED, note, by, notes=notes)


def complete(
    reservation: Reservation,
    *,
    status: int | None = None,
    body: object = None,
    headers: Mapping[str, str] | None = None,
    content_type: str | None = None,
    object_hidden: bool | None = None,
    result: object = _NOT_GIVEN,
    note: str,
    by: object = None,
) -> None:
    """It happened: store what a retry will get. That is `result` for a function or a step."""
    if reservation.method and result is not _NOT_GIVEN:
        raise TypeError("This is a request's record. Give it status= and body=, and no result=.")
    if not reservation.method and (result is _NOT_GIVEN or body is not None):
        raise TypeError("This is a function's or a step's record. Give it result=, and no body=.")
    as_result = _encoder(reservation, status, headers, content_type)
    given = as_result(body if reservation.method else result)
    columns = completion(
        reservation, sealed(reservation, given), hidden=_is_hidden(reservation, object_hidden)
    )
    stored = _as_read(reservation)
    with transaction.atomic(stored.db):
        if not stored.stopped().update(**columns, attempt=reservation.attempt and new_id()):
            raise _changed(reservation)
        _require_no_new_step(reservation)
        if reservation.operation_id:
            expire_if_orphaned(stored_record(reservation), reservation.operation_id)
        _account_for_completion(reservation, note, by, given, reservation.notes)


def resume(
    reservation: Reservation,
    fn: Callable[[dict[str, Any]], object],
    *,
    reached: Collection[str] = (),
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
    content_type: str | None = None,
    object_hidden: bool | None = None,
    note: str,
    by: object = None,
) -> None:
    """Finish an interrupted operation. `fn` gets the finished steps' results, by name.

    What it returns is stored as the operation's result, or as the body of its response.
    """
    require_note(note)
    _require_steps(reservation, reached)
    as_result = _encoder(reservation, status, headers, content_type)
    as_result(None)  # A bad status or header fails before any step runs.
    if not _as_read(reservation).interrupted().exists():
        raise StateChanged(f"{reservation.command_id} is not interrupted, or has been tried again.")
    if not reservation.steps.filter(state__in=FINISHED).exists():
        raise StateChanged(f"{reservation.command_id} has no finished step to resume from.")
    try:
        resuming.resume(
            reservation,
            fn,
            reached=reached,
            as_result=as_result,
            hidden=_is_hidden(reservation, object_hidden),
            account_for=partial(_account_for_completion, reservation, note, by),
        )
    except resuming.NotTaken as error:
        raise StateChanged(f"{reservation.command_id} has been tried again.") from error.__cause__


def erase_response(record: Record | Reconciliation, *, note: str, by: object = None) -> None:
    """Drop the body, headers and notes of a completed record. Its key stays used.

    An audit entry stands for the record of its own attempt, which may be gone, and never for a
    newer one under the same key.
    """
    require_note(note)
    if getattr(record, "operation_id", None):
        raise StateChanged(f"{record.command_id} is a step, which is erased with its operation.")
    finished = stored_record(record).filter(state__in=FINISHED, operation_id=None)
    trail = Reconciliation.objects.using(finished.db)
    with transaction.atomic(finished.db):
        erased = erasing.erase_responses(finished, record)
        if isinstance(record, Record) and not finished.exists():
            raise StateChanged(f"{record.command_id} is not a completed record.")
        # The first is written even if it found nothing: it keeps a late result from being stored.
        if erased or not trail.filter(action=_Action.ERASED, command_id=record.command_id).exists():
            account_for(erasing.as_it_stands(finished, record), _Action.ERASED, note, by)


def erase_user(
    user: Any, *, note: str, names: Iterable[str] = (), by: object = None
) -> ErasureResult:
    """Erase every record and audit entry whose caller was this user. Their keys stay used.

    Rows from version 1.0 hold only a name, so they are erased only if it is among `names`.
    """
    require_note(note)
    if not (caller := caller_id(user)):
        raise ValueError("erase_user() needs a saved user. Call it before deleting the user.")
    if isinstance(names, str):
        raise ValueError("names= takes a list of usernames.")
    known_as = {storable(name) for name in names} - {"", "anonymous"}
    counts = [erasing.erase_caller(alias, caller, known_as) for alias in _settings.databases()]
    # People may erase themselves, and the entry is not to name them.
    is_self = caller_id(by) == caller or by in (*known_as, actor(user, None))
    account_for_erased_user(note, "" if is_self else by)
    erased, unresolved = map(sum, zip(*counts, strict=True))
    return ErasureResult(erased=erased, unresolved=unresolved)


def _changed(record: Record) -> StateChanged:
    return StateChanged(f"{record.command_id} is not indeterminate, or has been tried again.")


def _require_steps(operation: Record, reached: Collection[str]) -> None:
    names = operation.step_names or []
    if isinstance(reached, str) or not set(reached) <= set(names):
        raise ValueError(f"reached= takes a list of this operation's steps: {names}.")


def _require_no_new_step(record: Record) -> None:
    """A stalled attempt may have gone on, and stopped again, since its record was read."""
    names = stored_record(record).values_list("step_names", flat=True)
    if record.attempt and names.get() != record.step_names:
        raise StateChanged(f"{record.command_id} has begun another step since it was read.")


def _allow_resuming(operation: Reservation, reached: Collection[str]) -> None:
    stopped = _as_read(operation).stopped()
    if not stopped.update(
        state=State.RUNNING,
        attempt=new_id(),
        abandon_at=UtcNow(),
        resume_until=UtcNow() + operation.resume_within,
        waived_steps=sorted({*(operation.waived_steps or ()), *reached}),
    ):
        raise _changed(operation)
    if (
        step := operation.steps.filter(state__in=UNRESOLVED)
        .exclude(resume_until__gt=UtcNow())
        .first()
    ):
        raise StateChanged(f"Settle the step {step.step_name!r} of {operation.command_id} first.")


def _encoder(
    record: Record, status: int | None, headers: Mapping[str, str] | None, content_type: str | None
) -> Callable[[object], Result]:
    if not record.method:
        if (status, headers, content_type) != (None, None, None):
            raise TypeError("A function's or a step's result has no status, headers or type.")
        return values.given_result
    if status is None:
        raise TypeError("This is a request's record, so its response needs a status=.")
    return lambda body: given_response(status, body, headers or {}, content_type)


def _is_hidden(record: Record, object_hidden: bool | None) -> bool:
    return record.method == "DELETE" if object_hidden is None else object_hidden


def _account_for_completion(
    record: Record, note: str, by: object, result: Result, notes: dict[str, Any]
) -> None:
    account_for(record, _Action.COMPLETED, note, by, result, notes=notes)


def _as_read(record: Record) -> Any:
    """Its row, unless an attempt has begun since it was read."""
    return stored_record(record).filter(attempt=record.attempt)
