"""Settling a reservation whose outcome is unknown, and erasing a stored response."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.db import transaction

from . import signals
from ._core.events import announce
from ._db.hooks import when_committed
from ._db.writes import audit, completion, delete_rows
from ._http.given_response import given_response
from ._text import storable
from .models import FINISHED, Reconciliation, Record, Reservation

__all__ = ["StateChanged", "WorkerMayBeRunning", "complete", "erase_response", "release"]

_Action = Reconciliation.Action
_BLANK: dict[str, Any] = {"response_body": None, "response_headers": "", "notes": {}}
_default_operator = ContextVar("default_operator", default="")


class StateChanged(Exception):
    """The record is not, or is no longer, in the state that the call needs."""


class WorkerMayBeRunning(Exception):
    """The reservation is only abandoned: its handler may still have its effect."""


def release(
    reservation: Reservation, *, note: str, by: object = None, worker_stopped: bool = False
) -> None:
    """It did not happen: free the key, so that a retry runs the handler."""
    stored = _stored(reservation)
    notes = reservation.notes  # If they were deferred, they cannot be read after the DELETE.
    with transaction.atomic(stored.db):
        if not delete_rows(stored.indeterminate() if worker_stopped else stored.failed()):
            if stored.abandoned().exists():
                raise WorkerMayBeRunning(
                    f"The worker of {reservation.command_id} never reported back. "
                    "Make sure that it has stopped, then pass worker_stopped=True."
                )
            raise StateChanged(f"{reservation.command_id} is not indeterminate.")
        _account_for(reservation, _Action.RELEASED, note, by, notes=notes)


def complete(
    reservation: Reservation,
    *,
    status: int,
    body: object = None,
    headers: Mapping[str, str] | None = None,
    content_type: str | None = None,
    object_hidden: bool | None = None,
    note: str,
    by: object = None,
) -> None:
    """It happened: store the response that a retry will get."""
    response = given_response(status, body, headers or {}, content_type)
    hidden = reservation.method == "DELETE" if object_hidden is None else object_hidden
    columns = completion(reservation, response, hidden=hidden)
    stored = _stored(reservation)
    with transaction.atomic(stored.db):
        if not stored.indeterminate().update(**columns):
            raise StateChanged(f"{reservation.command_id} is not indeterminate.")
        evidence = {"notes": reservation.notes, **response.columns()}
        _account_for(reservation, _Action.COMPLETED, note, by, **evidence)


def erase_response(record: Record | Reconciliation, *, note: str, by: object = None) -> None:
    """Drop the body, headers and notes of a completed record. Its key stays used.

    An audit entry stands for the record of its own attempt, which may be gone, and never for a
    newer one under the same key.
    """
    _require(note)
    finished = _stored(record).filter(state__in=FINISHED)
    trail = Reconciliation.objects.using(finished.db).filter(digest=record.digest)
    with transaction.atomic(finished.db):
        erased = finished.exclude(**_BLANK).update(**_BLANK)
        if isinstance(record, Record) and not erased and not finished.exists():
            raise StateChanged(f"{record.command_id} is not a completed record.")
        erased += trail.exclude(**_BLANK).update(**_BLANK)
        # The first is written even if it found nothing: it keeps a late result from being stored.
        if erased or not trail.filter(action=_Action.ERASED, command_id=record.command_id).exists():
            _account_for(record, _Action.ERASED, note, by)


@contextmanager
def _acting_as(operator: str) -> Iterator[None]:
    """Name the operator of the entries whose call has no `by`."""
    token = _default_operator.set(operator)
    try:
        yield
    finally:
        _default_operator.reset(token)


def _require(note: str) -> None:
    if not note.strip():
        raise ValueError("The audit trail needs a note that says why.")


def _stored(record: Record | Reconciliation) -> Any:
    # By command id too: the key may have been freed and claimed again since it was read.
    records = Record.objects.db_manager(record._state.db)
    return records.filter(digest=record.digest, command_id=record.command_id)


def _account_for(
    record: Record | Reconciliation, action: str, note: str, by: Any, **evidence: Any
) -> None:
    _require(note)
    alias = _stored(record).db
    operator = by.get_username() if hasattr(by, "get_username") else by or _default_operator.get()
    audit(
        alias,
        record,
        action,
        operator=storable(str(operator)),
        note=storable(note),
        failure=record.failure,
        **evidence,
    )
    status = evidence.get("response_status")
    when_committed(alias, partial(announce, signals.reconciled, record, alias, status, str(action)))
