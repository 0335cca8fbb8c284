"""Settling a reservation whose outcome is unknown, and erasing a stored response."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from django.db import transaction

from ._core import resuming, values
from ._core.accounting import account_for, require_note, stored_record
from ._db.rows import Result
from ._db.writes import completion, delete_rows, finished_steps, sealed
from ._http.given_response import given_response
from ._ids import new_id, step_digests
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

__all__ = ["StateChanged", "WorkerMayBeRunning", "complete", "erase_response", "release", "resume"]

_Action = Reconciliation.Action
_NOT_GIVEN = object()
_BLANK: dict[str, Any] = {"response_body": None, "response_headers": "", "notes": {}}


class StateChanged(Exception):
    """The record is not, or is no longer, in the state that the call needs."""


class WorkerMayBeRunning(Exception):
    """The reservation is only abandoned: its handler may still have its effect."""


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
    failed = stopped.exclude(ABANDONED).filter(state=reservation.state)
    notes = reservation.notes  # If they were deferred, they cannot be read after the DELETE.
    with transaction.atomic(stored.db):
        if reservation.resume_within:
            _allow_resuming(reservation, reached)
        elif not delete_rows(stopped if worker_stopped else failed):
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
    names = finished.values_list("step_names", flat=True).first() or ()
    digests = [record.digest, *step_digests(record.command_id, names)]
    trail = Reconciliation.objects.using(finished.db).filter(digest__in=digests)
    with transaction.atomic(finished.db):
        erased = finished.exclude(**_BLANK).update(**_BLANK)
        if isinstance(record, Record) and not erased and not finished.exists():
            raise StateChanged(f"{record.command_id} is not a completed record.")
        for steps in finished_steps(finished):
            erased += steps.exclude(**_BLANK).update(**_BLANK)
        erased += trail.exclude(**_BLANK).update(**_BLANK)
        # The first is written even if it found nothing: it keeps a late result from being stored.
        if erased or not trail.filter(action=_Action.ERASED, command_id=record.command_id).exists():
            account_for(record, _Action.ERASED, note, by)


def _changed(record: Record) -> StateChanged:
    return StateChanged(f"{record.command_id} is not indeterminate, or has been tried again.")


def _require_steps(operation: Record, reached: Collection[str]) -> None:
    names = operation.step_names or []
    if isinstance(reached, str) or not set(reached) <= set(names):
        raise ValueError(f"reached= takes a list of this operation's steps: {names}.")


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
