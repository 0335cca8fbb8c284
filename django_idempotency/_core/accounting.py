"""Who did what to a record by hand, and why: the audit trail's entries for operators."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.db import connections

from .. import _settings, signals
from .._db.hooks import when_committed
from .._db.rows import Result
from .._db.writes import audit
from .._ids import new_id
from .._text import storable
from ..models import Reconciliation, Record
from .events import announce

_default_operator = ContextVar("default_operator", default="")


@contextmanager
def acting_as(operator: str) -> Iterator[None]:
    """Name the operator of the entries whose call has no `by`."""
    token = _default_operator.set(operator)
    try:
        yield
    finally:
        _default_operator.reset(token)


def require_note(note: str) -> None:
    if not note.strip():
        raise ValueError("The audit trail needs a note that says why.")


def stored_record(record: Record | Reconciliation) -> Any:
    # By command id too: the key may have been freed and claimed again since it was read.
    records = Record.objects.db_manager(record._state.db)
    return records.filter(digest=record.digest, command_id=record.command_id)


def account_for(
    record: Record | Reconciliation,
    action: str,
    note: str,
    by: Any,
    result: Result | None = None,
    **evidence: Any,
) -> None:
    require_note(note)
    alias = stored_record(record).db
    audit(
        alias,
        record,
        action,
        result,
        operator=_operator(by),
        note=storable(note),
        failure=record.failure,
        **evidence,
    )
    status = result.status if result else None
    reconciled = partial(announce, signals.reconciled, record, alias, status, str(action))
    when_committed(connections[alias], reconciled)


def account_for_erased_user(note: str, by: object) -> None:
    nobody = Reconciliation(digest=new_id(), command_id=new_id(), caller_id="")
    action = Reconciliation.Action.USER_ERASED
    audit(_settings.databases()[0], nobody, action, operator=_operator(by), note=storable(note))


def _operator(by: Any) -> str:
    name = by.get_username() if hasattr(by, "get_username") else by or _default_operator.get()
    return storable(str(name))
