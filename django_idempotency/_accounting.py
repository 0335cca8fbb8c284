"""What follows each decision in `reconciliation`: its audit entry, its signal, and woken calls."""

from contextvars import ContextVar
from functools import partial
from typing import Any

from django.db import router

from . import _settings, signals
from ._calls import schedule
from ._engine import trail
from ._engine.rows import Result
from ._engine.trail import Subject
from ._engine.transactions import when_committed
from ._ids import new_id
from ._phases import Kind
from ._text import storable
from .models import QueuedCall, Reconciliation, Record

_Action = Reconciliation.Action
# Who is named for a decision that has no `by`.
default_operator = ContextVar("default_operator", default="")


def require_note(note: str) -> None:
    if not note.strip():
        raise ValueError("The audit trail needs a note that says why.")


def account_for(
    subject: Subject,
    action: str,
    note: str,
    by: object,
    result: Result | None = None,
    *,
    notes: dict[str, Any] | None = None,
) -> None:
    """Call it inside the decision's transaction. `notes` are those of the operation's own code."""
    require_note(note)
    alias = subject._state.db or router.db_for_write(Record)
    columns = trail.identity_of(subject) | {
        "mode": subject.mode,
        "failure": subject.failure,
        "notes": notes or {},
        "operator": _operator(by),
        "note": storable(note),
    }
    trail.audit(alias, action, result, columns)
    if isinstance(subject, Record) and action in (_Action.RELEASED, _Action.COMPLETED):
        _wake_calls(subject)
    announce = partial(
        signals._send,
        signals.reconciled,
        mode=subject.mode,
        key=subject.key,
        command_id=subject.command_id,
        request_id=subject.request_id,
        view_name=subject.view_name,
        database=alias,
        status=result.status if result else None,
        reason=str(action),
    )
    when_committed(alias, announce)


def account_for_erased_user(note: str, by: object) -> None:
    """The entry is about no record, and names nobody but the operator."""
    nobody = Reconciliation(digest=new_id(), command_id=new_id(), caller_id="")
    columns = trail.identity_of(nobody) | {"operator": _operator(by), "note": storable(note)}
    trail.audit(_settings.databases()[0], _Action.USER_ERASED, None, columns)


def as_entry(call: QueuedCall) -> Reconciliation:
    """A call in the shape of an audit entry. Its own id stands for a command id."""
    entry = Reconciliation(
        digest=call.digest,
        key=call.key,
        schema_name=call.schema_name,
        failure=call.failure,
        command_id=call.pk,
        view_name=call.name,
        caller_id="",
    )
    entry._state.db = call._state.db
    return entry


def _wake_calls(record: Record) -> None:
    """Those that waited for this decision. An inner call's record may be on another database."""
    operation = record.operation or record
    if operation.kind != Kind.FUNCTION:
        return
    for alias in _settings.databases():
        waiting = QueuedCall.objects.using(alias).filter(waits_for=operation.digest)
        waiting.exclude(due_at=None).filter(report_by=None).update(**schedule.afresh())


def _operator(by: Any) -> str:
    if hasattr(by, "get_username"):
        return storable(str(by.get_username()))
    return storable(str(by or default_operator.get()))
