"""What a person or a reconciler decides: about a reservation, a queued call, or an erasure."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import UUID

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Q
from django.http import HttpResponse

from . import _settings, signals
from ._calls import schedule
from ._clock import UtcNow
from ._engine import handlers, modes, store, trail, values
from ._engine.attempt import Attempt, Completed
from ._engine.context import IdempotencyContext, running
from ._engine.fingerprints import Fingerprint
from ._engine.rows import Result, Row
from ._engine.rules import Rules
from ._engine.transactions import when_committed
from ._http.given_response import given_response
from ._ids import new_id
from ._phases import FINISHED, STOPPED, UNRESOLVED, Kind, Phase, State, in_phase
from ._text import storable
from .exceptions import Refused, Unavailable
from .models import QueuedCall, Reconciliation, Record, Reservation
from .scopes import _actor, _caller_id

__all__ = [
    "ErasureResult",
    "StateChanged",
    "WorkerMayBeRunning",
    "acknowledge",
    "complete",
    "discard",
    "erase_response",
    "erase_user",
    "release",
    "resume",
    "retry",
]

_Action = Reconciliation.Action
_NOT_GIVEN = object()
# For the entries of calls that have no `by`.
_default_operator = ContextVar("default_operator", default="")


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
    stopped = _stopped_as_read(reservation)
    # A worker that failed since the record was read may have had its effect since then, too.
    surely_ended = _stopped_as_read(reservation, state=reservation.state).exclude(
        in_phase(Phase.ABANDONED)
    )
    notes = reservation.notes  # If they were deferred, they cannot be read after the DELETE.
    with transaction.atomic(stopped.db):
        if reservation.resume_within:
            _allow_resuming(reservation, reached)
        elif not store.delete_rows(stopped if worker_stopped else surely_ended):
            if stopped.abandoned().exists():
                raise WorkerMayBeRunning(
                    f"The worker of {reservation.command_id} never reported back. "
                    "Make sure that it has stopped, then pass worker_stopped=True."
                )
            raise _changed(reservation)
        _account_for(reservation, _Action.RELEASED, note, by, notes=notes)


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
    is_request = reservation.kind == Kind.REQUEST
    if is_request and result is not _NOT_GIVEN:
        raise TypeError("This is a request's record. Give it status= and body=, and no result=.")
    if not is_request and (result is _NOT_GIVEN or body is not None):
        raise TypeError("This is a function's or a step's record. Give it result=, and no body=.")
    as_result = _encoder(reservation, status, headers, content_type)
    given = as_result(body if is_request else result)
    sealed, hidden = store.sealed(reservation, given), _is_hidden(reservation, object_hidden)
    columns = store.completion(sealed, reservation.retention, hidden=hidden)
    stopped = _stopped_as_read(reservation)
    with transaction.atomic(stopped.db):
        if not stopped.update(**columns, lease=reservation.lease and new_id()):
            raise _changed(reservation)
        _require_no_new_step(reservation)
        if reservation.store_response is False:
            steps = store.finished_steps(_stored(reservation))
            steps.update(response_headers="", response_body=None)
        if reservation.operation_id:
            store.expire_if_orphaned(_stored(reservation), reservation.operation_id)
        _account_for(reservation, _Action.COMPLETED, note, by, given, notes=reservation.notes)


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

    What it returns is stored as the operation's result. For a request, that is a response, or else
    the body of one with `status`.
    """
    _require_note(note)
    as_result = _encoder(reservation, status, headers, content_type)
    # So that a bad status or header fails before any step runs.
    as_result(HttpResponse() if status is None and reservation.kind == Kind.REQUEST else None)
    if not _stopped_as_read(reservation).interrupted().exists():
        raise StateChanged(f"{reservation.command_id} is not interrupted, or has been tried again.")
    if not reservation.steps.filter(state__in=FINISHED).exists():
        raise StateChanged(f"{reservation.command_id} has no finished step to resume from.")
    _require_steps(reservation, reached)
    account_for = partial(_account_for, reservation, _Action.COMPLETED, note, by)
    resumption = _Resumption(reservation, _is_hidden(reservation, object_hidden), account_for)
    attempt = resumption.attempt
    token = running.set(IdempotencyContext(attempt))
    try:
        with modes.resumable(resumption, reached):
            results = attempt.steps.earlier_results()
            result = as_result(handlers.run(attempt, partial(fn, results)))
            kept = attempt.rules.store_response
            attempt.result = result if kept else Result(result.status, "", None)
    except (Completed, Refused) as error:
        if resumption.took_over or isinstance(error, Unavailable):
            raise
        raise StateChanged(f"{reservation.command_id} has been tried again.") from error.__cause__
    finally:
        running.reset(token)


def retry(call: QueuedCall, *, note: str, by: object = None) -> None:
    """Make a given-up or failing call due now, with all of `give_up_after` before it."""
    as_read = _call_as_read(call)
    with transaction.atomic(as_read.db):
        if not (as_read.given_up() | as_read.failing()).update(**schedule.afresh()):
            raise StateChanged(f"The call {call.pk} has not failed, or has been tried again.")
        _account_for(_as_entry(call), _Action.RETRIED, note, by)


def discard(call: QueuedCall, *, note: str, by: object = None) -> None:
    """Delete a given-up call, which will then never run."""
    as_read = _call_as_read(call)
    records = Record.objects.using(as_read.db).filter(digest=call.digest)
    with transaction.atomic(as_read.db):
        if not store.delete_rows(as_read.given_up()):
            raise StateChanged(f"The call {call.pk} is not given up, or has been tried again.")
        if records.filter(state__in=UNRESOLVED).exists():
            raise StateChanged(f"The call {call.pk} has begun. Settle its record, or retry it.")
        _account_for(_as_entry(call), _Action.DISCARDED, note, by)


def acknowledge(entry: Reconciliation, *, note: str, by: object = None) -> None:
    """Say that someone has dealt with a success that came after its key's release."""
    stored = Reconciliation.objects.using(entry._state.db).filter(pk=entry.pk)
    with transaction.atomic(stored.db):
        if not stored.filter(needs_attention=True).update(needs_attention=None):
            raise StateChanged(f"The entry {entry.pk} needs no attention, or has been noted.")
        _account_for(stored.get(), _Action.NOTED, note, by)  # Its caller may have been erased.


def erase_response(record: Record | Reconciliation, *, note: str, by: object = None) -> None:
    """Drop the body, headers and notes of a completed record. Its key stays used.

    An audit entry stands for the record of its own attempt, which may be gone, and never for a
    newer one under the same key.
    """
    _require_note(note)
    if getattr(record, "operation_id", None):
        raise StateChanged(f"{record.command_id} is a step, which is erased with its operation.")
    finished = _stored(record, state__in=FINISHED, operation_id=None)
    entries = Reconciliation.objects.using(finished.db)
    with transaction.atomic(finished.db):
        erased = trail.erase_responses(finished, record)
        if isinstance(record, Record) and not finished.exists():
            raise StateChanged(f"{record.command_id} is not a completed record.")
        # The first is written even if it found nothing: it keeps a late result from being stored.
        if (
            erased
            or not entries.filter(action=_Action.ERASED, command_id=record.command_id).exists()
        ):
            _account_for(trail.as_it_stands(finished, record), _Action.ERASED, note, by)


def erase_user(
    user: Any, *, note: str, names: Iterable[str] = (), by: object = None
) -> ErasureResult:
    """Erase every record and audit entry whose caller was this user. Their keys stay used.

    `user` may be a primary key. Rows from version 1.0 hold only a name, so they are erased only if
    it is among `names`.
    """
    _require_note(note)
    if type(user) in (int, str, UUID):
        model = get_user_model()
        with suppress(ValidationError):
            user = model(pk=model._meta.pk.to_python(user))
    if not (caller := _caller_id(user)):
        raise ValueError("erase_user() needs a saved user, or the primary key of a deleted one.")
    if isinstance(names, str):
        raise ValueError("names= takes a list of usernames.")
    known_as = {storable(name) for name in names} - {"", "anonymous"}
    counts = [trail.erase_caller(alias, caller, known_as) for alias in _settings.databases()]
    # People may erase themselves, and the entry is not to name them.
    is_self = _caller_id(by) == caller or by in (*known_as, _actor(user, None))
    nobody = Reconciliation(digest=new_id(), command_id=new_id(), caller_id="")
    facts: Any = {"operator": _operator("" if is_self else by), "note": storable(note)}
    trail.audit(_settings.databases()[0], nobody, _Action.USER_ERASED, **facts)
    erased, unresolved = map(sum, zip(*counts, strict=True))
    return ErasureResult(erased=erased, unresolved=unresolved)


def _changed(record: Record) -> StateChanged:
    return StateChanged(f"{record.command_id} is not indeterminate, or has been tried again.")


def _require_steps(operation: Record, reached: Collection[str]) -> None:
    stored = operation.steps.values_list("step_name", flat=True) if reached else ()
    names = list(dict.fromkeys([*(operation.step_names or ()), *stored]))
    if isinstance(reached, str) or not set(reached) <= set(names):
        raise ValueError(f"reached= takes a list of this operation's steps: {names}.")


def _require_no_new_step(record: Record) -> None:
    """A stalled attempt may have gone on, and stopped again, since its record was read."""
    names = _stored(record).values_list("step_names", flat=True)
    if record.lease and names.get() != record.step_names:
        raise StateChanged(f"{record.command_id} has begun another step since it was read.")


def _allow_resuming(operation: Reservation, reached: Collection[str]) -> None:
    if not _stopped_as_read(operation).update(
        state=State.RUNNING,
        lease=new_id(),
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
    if record.kind != Kind.REQUEST:
        if (status, headers, content_type) != (None, None, None):
            raise TypeError("A function's or a step's result has no status, headers or type.")
        return values.given_result
    return lambda body: given_response(status, body, headers or {}, content_type)


def _is_hidden(record: Record, object_hidden: bool | None) -> bool:
    usual = record.object_hidden or record.method == "DELETE"
    return usual if object_hidden is None else object_hidden


def _stopped_as_read(record: Record, **lookups: Any) -> Any:
    """Its row, unless an attempt is running it or has begun since it was read."""
    return _stored(record, in_phase(*STOPPED), lease=record.lease, **lookups)


def _stored(record: Record | Reconciliation, *conditions: Q, **lookups: Any) -> Any:
    # By command id too: the key may have been freed and claimed again since it was read.
    holds = Q(*conditions, command_id=record.command_id, **lookups)
    return store.by_key(record._state.db, record.digest, holds)


def _call_as_read(call: QueuedCall) -> Any:
    return QueuedCall.objects.using(call._state.db).filter(pk=call.pk, attempts=call.attempts)


def _as_entry(call: QueuedCall) -> Reconciliation:
    same = {name: getattr(call, name) for name in ("digest", "key", "schema_name", "failure")}
    entry = Reconciliation(**same, command_id=call.pk, view_name=call.name, caller_id="")
    entry._state.db = call._state.db
    return entry


def _wake_calls(record: Record) -> None:
    """Those that waited for this decision. An inner call's record may be on another database."""
    operation = record.operation or record
    for alias in _settings.databases() if operation.kind == Kind.FUNCTION else ():
        waiting = QueuedCall.objects.using(alias).filter(waits_for=operation.digest)
        waiting.exclude(due_at=None).update(**schedule.afresh())


def _require_note(note: str) -> None:
    if not note.strip():
        raise ValueError("The audit trail needs a note that says why.")


def _account_for(
    record: Any, action: str, note: str, by: object, result: Result | None = None, **evidence: Any
) -> None:
    _require_note(note)
    alias, status = _stored(record).db, result and result.status
    evidence |= {"operator": _operator(by), "note": storable(note), "failure": record.failure}
    trail.audit(alias, record, action, result, mode=record.mode, **evidence)
    if action in (_Action.RELEASED, _Action.COMPLETED):
        _wake_calls(record)
    names = ("mode", "key", "command_id", "request_id", "view_name")
    facts = {name: getattr(record, name) for name in names}
    facts |= {"database": alias, "status": status, "reason": str(action)}
    when_committed(alias, partial(signals._send, signals.reconciled, **facts))


def _operator(by: Any) -> str:
    name = by.get_username() if hasattr(by, "get_username") else by or _default_operator.get()
    return storable(str(name))


class _Resumption(store.Store):
    """A reconciler's attempt. It only takes over, and only from the attempt that was read."""

    def __init__(self, record: Any, hidden: bool, account_for: Callable[..., None]) -> None:
        rules = {"retention": record.retention, "abandon_after": record.abandon_after}
        rules["store_response"] = record.store_response is not False
        given: Any = {name: str(getattr(record, name) or "") for name in (*store.IDENTITY, "kind")}
        given |= {"request_id": new_id(), "alias": record._state.db}
        attempt = Attempt(**given, rules=Rules(mode="resumable", **rules))
        super().__init__(attempt)
        attempt.schema_name = given["schema_name"]
        self._seen, self._hidden, self._account_for = record.lease, hidden, account_for

    def claim(self) -> Row:
        row = self.find() or store.UNCOMMITTED
        self.attempt.fingerprint = Fingerprint(raw=row.fingerprint)  # There is none to compare.
        return row

    def complete(self, result: Result, *, hidden: bool) -> bool:
        with transaction.atomic(self.alias):
            if completed := super().complete(result, hidden=self._hidden):
                self._account_for(result, notes=self.attempt.notes)
        return completed

    def _open_to_takeover(self) -> Q:
        return super()._open_to_takeover() & Q(lease=self._seen)
