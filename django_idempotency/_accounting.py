"""What follows each decision in `reconciliation`: its audit entry, its signal, and woken calls."""

from contextvars import ContextVar
from typing import Any

from django.db import router
from django.db.models import Q

from . import _settings
from ._calls import schedule
from ._engine import trail
from ._engine.rows import Result
from ._engine.trail import Subject
from ._ids import new_id
from ._phases import Kind, Wait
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
    trail.account_for(
        alias, subject, action, storable(note), operator_name(by), result, notes or {}
    )
    if isinstance(subject, Record) and action in (_Action.RELEASED, _Action.COMPLETED):
        wake_calls(subject)


def account_for_erased_user(note: str, by: object) -> None:
    """The entry is about no record, and names nobody but the operator."""
    nobody = Reconciliation(digest=new_id(), command_id=new_id(), caller_id="")
    columns = trail.identity_of(nobody) | {"operator": operator_name(by), "note": storable(note)}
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


def wake_calls(record: Record) -> None:
    """Those that waited for this decision. An inner call's record may be on another database."""
    operation = record.operation or record
    if operation.kind != Kind.FUNCTION:
        return
    paused = Q(due_at__isnull=False, report_by=None) & ~Q(waiting_for=Wait.TURN)
    for alias in _settings.databases():
        calls = QueuedCall.objects.using(alias).filter(paused)
        calls.filter(waits_for=operation.digest).update(**schedule.afresh())
    own = QueuedCall.objects.using(operation._state.db).filter(paused, attempts__gt=0)
    own.filter(key=operation.key, digest=operation.digest).update(**schedule.afresh())


def operator_name(by: Any) -> str:
    if hasattr(by, "get_username"):
        return storable(str(by.get_username()))
    return storable(str(by or default_operator.get()))
