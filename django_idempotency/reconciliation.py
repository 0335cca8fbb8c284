"""What a person or a reconciler decides: about a reservation, a queued call, or an erasure.

Each function commits its change together with an entry in the audit trail.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Q
from django.http import HttpResponse

from . import _accounting, _callers, _settings
from ._accounting import account_for, require_note
from ._calls import lines, past, schedule
from ._calls.ownership import is_record_of
from ._clock import UtcNow
from ._encryption import Seal
from ._engine import erasing, handlers, modes, queries, values
from ._engine.attempt import Completed
from ._engine.context import IdempotencyContext, running
from ._engine.findings import DidNotHappen, Happened
from ._engine.queries import Records
from ._engine.resuming import ResumingStore
from ._engine.rows import Result
from ._http.given_response import given_response
from ._ids import new_id
from ._phases import (
    FINISHED,
    STOPPED,
    UNRESOLVED,
    CallPhase,
    Kind,
    Mode,
    Phase,
    State,
    has_phase,
    in_call_phase,
)
from ._text import storable
from .exceptions import Refused, Unavailable
from .models import IS_STEP, QueuedCall, QueuedCallQuerySet, Reconciliation, Record, Reservation

__all__ = [
    "DidNotHappen",
    "ErasureResult",
    "Happened",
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


class StateChanged(Exception):
    """The record is not, or is no longer, in the state that the call needs. Nothing was changed."""


class WorkerMayBeRunning(Exception):
    """The reservation is only abandoned: its handler may still have its effect."""


@dataclass(frozen=True, kw_only=True)
class ErasureResult:
    """What `erase_user` gives.

    Attributes:
        erased: How many records it erased.
        unresolved: How many it left as they are. Reconcile those, and call it again.
    """

    erased: int
    unresolved: int


# Reservations


def release(
    reservation: Reservation,
    *,
    note: str,
    by: object = None,
    worker_stopped: bool = False,
    reached: Collection[str] = (),
) -> None:
    """Say that it did not happen, so that a retry runs it.

    A resumable operation keeps its finished steps, and gets a new `resume_within`.

    Args:
        reservation: The record of an operation or a step that is indeterminate or abandoned.
        note: Why, for the audit trail.
        by: Who decided: a user or a name.
        worker_stopped: Vouches that the worker of an abandoned reservation has ended.
        reached: The steps of a resumable operation that its code no longer calls.

    Raises:
        StateChanged: It has been tried again, or settled, since it was read.
        WorkerMayBeRunning: It is only abandoned, and `worker_stopped` is false.
    """
    _require_own_steps(reservation, reached)
    notes = reservation.notes  # If they were deferred, they cannot be read after the DELETE.
    with transaction.atomic(_stored(reservation).db):
        if reservation.resume_within:
            _allow_resuming(reservation, reached)
        else:
            _free_key(reservation, worker_stopped=worker_stopped)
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
    """Say that it happened, and store what a retry is to get. Its retention starts now.

    Args:
        reservation: The record of an operation or a step that no attempt is running.
        status: For a request: the response's, from 200 to 499.
        body: For a request: bytes, text, JSON data or a whole response. No renderer runs.
        headers: For a request: the response's, without cookies.
        content_type: For a request: that of the body. It is JSON's by default.
        object_hidden: For a request: whether a replay is to skip `get_object()`. It does by
            default after a DELETE.
        result: For a function or a step: what it returned.
        note: Why, for the audit trail.
        by: Who decided: a user or a name.

    Raises:
        StateChanged: It has been tried again, or settled, since it was read.
        ValueError: A client could not read this response.
    """
    is_request = reservation.kind == Kind.REQUEST
    if is_request and result is not _NOT_GIVEN:
        raise TypeError("This is a request's record. Give it status= and body=, and no result=.")
    if not is_request and (result is _NOT_GIVEN or body is not None):
        raise TypeError("This is a function's or a step's record. Give it result=, and no body=.")
    as_result = _encoder(reservation, status, headers, content_type)
    given = as_result(body if is_request else result)
    sealed = queries.sealed(Seal.of(reservation), given)
    hidden = _is_hidden(reservation, object_hidden)
    columns = queries.completion(sealed, reservation.retention, hidden=hidden)
    if reservation.lease:
        columns["lease"] = new_id()  # A stalled attempt must no longer find the record as its own.
    stopped = _stopped_as_read(reservation)
    with transaction.atomic(stopped.db):
        if not stopped.update(**columns):
            raise _changed(reservation)
        _require_no_new_step(reservation)
        if reservation.resume_within:
            queries.close_steps(stopped.db, reservation.command_id)
        if reservation.store_response is False:
            queries.drop_results_of_steps(_stored(reservation))
        if reservation.operation_id:
            queries.expire_if_orphaned(_stored(reservation), reservation.operation_id)
        account_for(reservation, _Action.COMPLETED, note, by, given, notes=reservation.notes)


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
    """Finish an interrupted operation whose caller has not come back.

    Args:
        reservation: The operation's record. At least one of its steps must have finished.
        fn: Gets the finished steps' results by name, takes the remaining steps, and returns the
            operation's result. For a request that is a response, or else the body of one.
        reached: The earlier steps that `fn` does not call again.
        status: As for `complete`, if `fn` returns only a body.
        headers: As for `complete`.
        content_type: As for `complete`.
        object_hidden: As for `complete`.
        note: Why, for the audit trail.
        by: Who decided: a user or a name.

    Raises:
        StateChanged: It is not interrupted, has no finished step, or has been tried again.
    """
    require_note(note)
    as_result = _encoder(reservation, status, headers, content_type)
    # A bad status or header must fail before any step runs.
    needs_response = reservation.kind == Kind.REQUEST and status is None
    as_result(HttpResponse() if needs_response else None)
    _require_resumable(reservation)
    _require_own_steps(reservation, reached)

    def on_completion(result: Result, notes: dict[str, Any]) -> None:
        account_for(reservation, _Action.COMPLETED, note, by, result, notes=notes)

    hidden = _is_hidden(reservation, object_hidden)
    store = ResumingStore(reservation, hidden=hidden, on_completion=on_completion)
    try:
        _run_resumed(store, lambda results: as_result(fn(results)), reached)
    except (Completed, Refused) as error:
        if store.attempt.hold.took_over or isinstance(error, Unavailable):
            raise
        raise StateChanged(f"{reservation.command_id} has been tried again.") from error.__cause__


# Queued calls


def retry(call: QueuedCall, *, note: str, by: object = None) -> None:
    """Make a call due now, with all of its `give_up_after` before it.

    Args:
        call: One that is failing or given up.
        note: Why, for the audit trail.
        by: Who decided: a user or a name.

    Raises:
        StateChanged: It has not failed, or has been tried again since it was read.
    """
    failed = _call_as_read(call).filter(in_call_phase(CallPhase.GIVEN_UP, CallPhase.FAILING))
    with transaction.atomic(failed.db):
        if not failed.update(**schedule.afresh()):
            raise StateChanged(f"The call {call.pk} has not failed, or has been tried again.")
        account_for(_accounting.as_entry(call), _Action.RETRIED, note, by)


def discard(call: QueuedCall, *, note: str, by: object = None) -> None:
    """Delete a call, which will then never run. An operation that it has begun ends for good.

    That operation's finished steps stand, and later calls with its key get `Discarded`.

    Args:
        call: One that is given up. An indeterminate reservation must have been settled.
        note: Why, for the audit trail.
        by: Who decided: a user or a name.

    Raises:
        StateChanged: It is not given up, has been tried again, or has a record to be settled.
    """
    given_up = _call_as_read(call).given_up()
    call = given_up.first() or call  # Its arguments may have been deferred.
    with transaction.atomic(given_up.db):
        if not queries.delete_rows(given_up):
            raise StateChanged(f"The call {call.pk} is not given up, or has been tried again.")
        past.keep_discarded(call)
        if call.line:
            lines.pass_turn(given_up.db, call.line)
        unresolved = Record.objects.using(given_up.db).filter(state__in=UNRESOLVED)
        record = unresolved.filter(digest=call.digest).first()
        steps_in_doubt = _end_for_good(record) if record and is_record_of(call, record) else []
        notes = {"steps_in_doubt": steps_in_doubt} if steps_in_doubt else {}
        account_for(_accounting.as_entry(call), _Action.DISCARDED, note, by, notes=notes)


def _end_for_good(operation: Record) -> list[str | None]:
    """Gives the names of its steps that may or may not have had their effect."""
    is_ended = operation.resume_within and _stopped_as_read(operation).update(
        state=State.DISCARDED,
        lease=new_id(),
        completed_at=UtcNow(),
        expires_at=queries.from_now(operation.retention),
    )
    unfinished = operation.steps.filter(state__in=UNRESOLVED)
    if not is_ended or unfinished.exclude(mode=Mode.RESUMABLE).exists():
        raise StateChanged(f"{operation.view_name} has begun. Settle its record, or retry it.")
    names = list(unfinished.values_list("step_name", flat=True))
    queries.close_steps(operation._state.db, operation.command_id)
    _accounting.wake_calls(operation)
    return names


# Late results


def acknowledge(entry: Reconciliation, *, note: str, by: object = None) -> None:
    """Say that someone has dealt with a success that came after its key's release.

    Args:
        entry: The late result's entry in the audit trail.
        note: What was done about it, for the audit trail.
        by: Who did that: a user or a name.

    Raises:
        StateChanged: The entry needs no attention, or has been noted already.
    """
    stored = Reconciliation.objects.using(entry._state.db).filter(pk=entry.pk)
    with transaction.atomic(stored.db):
        if not stored.filter(needs_attention=True).update(needs_attention=None):
            raise StateChanged(f"The entry {entry.pk} needs no attention, or has been noted.")
        # It is read again, since its caller may have been erased meanwhile.
        account_for(stored.get(), _Action.NOTED, note, by)


# Erasure


def erase_response(record: Record | Reconciliation, *, note: str, by: object = None) -> None:
    """Drop the body, headers and notes of a record, its steps and its key's audit entries.

    The key stays used, and a retry is told that the response is gone.

    Args:
        record: A completed operation's record or, if that is gone, one of its audit entries. An
            entry never stands for a newer record under the same key.
        note: Why, for the audit trail.
        by: Who decided: a user or a name.

    Raises:
        StateChanged: The record is not completed, or is a step's.
    """
    require_note(note)
    if isinstance(record, Record) and record.is_step:
        raise StateChanged(f"{record.command_id} is a step, which is erased with its operation.")
    finished = _stored(record, ~IS_STEP, state__in=FINISHED)
    entries = Reconciliation.objects.using(finished.db)
    earlier_erasures = entries.filter(action=_Action.ERASED, command_id=record.command_id)
    with transaction.atomic(finished.db):
        erased = erasing.erase_responses(finished, record)
        if isinstance(record, Record) and not finished.exists():
            raise StateChanged(f"{record.command_id} is not a completed record.")
        # The first is written even if it found nothing: it keeps a late result from being stored.
        if erased or not earlier_erasures.exists():
            account_for(erasing.as_it_stands(finished, record), _Action.ERASED, note, by)


def erase_user(
    user: Any, *, note: str, names: Iterable[str] = (), by: object = None
) -> ErasureResult:
    """Erase every finished record and audit entry whose caller was this user. Keys stay used.

    It reads the tables whole, in every database and within the current tenant.

    Args:
        user: The user, or the primary key of one who has been deleted.
        note: Why, for the audit trail. Keep the person out of it.
        names: The user's usernames. The oldest rows hold only a name, and are found by these.
        by: Who decided: a user or a name.
    """
    require_note(note)
    user = _as_user(user)
    caller_id = _callers.caller_id(user)
    if not caller_id:
        raise ValueError("erase_user() needs a saved user, or the primary key of a deleted one.")
    if isinstance(names, str):
        raise ValueError("names= takes a list of usernames.")
    known_as = {storable(name) for name in names} - {"", "anonymous"}
    counts = [erasing.erase_caller(alias, caller_id, known_as) for alias in _settings.databases()]
    # People may erase themselves, and the entry is not to name them.
    is_self = _callers.caller_id(by) == caller_id or by in (*known_as, _callers.actor(user, None))
    _accounting.account_for_erased_user(note, by=None if is_self else by)
    return ErasureResult(
        erased=sum(each.erased for each in counts),
        unresolved=sum(each.unresolved for each in counts),
    )


def _as_user(user_or_pk: Any) -> Any:
    if type(user_or_pk) in (int, str, UUID):
        model = get_user_model()
        with suppress(ValidationError):
            return model(pk=model._meta.pk.to_python(user_or_pk))
    return user_or_pk


# Changing a record only if it is as it was read


def _free_key(reservation: Reservation, *, worker_stopped: bool) -> None:
    if worker_stopped:
        releasable = _stopped_as_read(reservation)
    else:
        # A worker that has failed since the record was read may have had its effect since, too.
        is_not_abandoned = ~has_phase(Phase.ABANDONED)
        releasable = _stopped_as_read(reservation, is_not_abandoned, state=reservation.state)
    if queries.delete_rows(releasable):
        return
    if _stopped_as_read(reservation, has_phase(Phase.ABANDONED)).exists():
        raise WorkerMayBeRunning(
            f"The worker of {reservation.command_id} never reported back. "
            "Make sure that it has stopped, then pass worker_stopped=True."
        )
    raise _changed(reservation)


def _allow_resuming(operation: Reservation, reached: Collection[str]) -> None:
    is_changed = _stopped_as_read(operation).update(
        state=State.RUNNING,
        lease=new_id(),
        abandon_at=UtcNow(),
        waits_until=None,
        resume_until=queries.from_now(operation.resume_within),
        waived_steps=sorted({*(operation.waived_steps or ()), *reached}),
    )
    if not is_changed:
        raise _changed(operation)
    step = operation.steps.in_the_way().first()
    if step:
        raise StateChanged(f"Settle the step {step.step_name!r} of {operation.command_id} first.")


def _run_resumed(
    store: ResumingStore, finish: Callable[[dict[str, Any]], Result], reached: Collection[str]
) -> None:
    attempt = store.attempt
    token = running.set(IdempotencyContext(attempt))
    try:
        with modes.resumable(store, reached):
            assert attempt.services.steps
            earlier_results = attempt.services.steps.earlier_results()
            result = handlers.run(attempt, lambda: finish(earlier_results))
            is_kept = attempt.operation.rules.store_response
            attempt.work.returned(result if is_kept else result.without_body())
    finally:
        running.reset(token)


def _require_resumable(operation: Reservation) -> None:
    if not _stopped_as_read(operation).interrupted().exists():
        raise StateChanged(f"{operation.command_id} is not interrupted, or has been tried again.")
    if not operation.steps.filter(state__in=FINISHED).exists():
        raise StateChanged(f"{operation.command_id} has no finished step to resume from.")


def _require_own_steps(operation: Record, reached: Collection[str]) -> None:
    if not reached:
        return
    stored = operation.steps.values_list("step_name", flat=True)
    names = list(dict.fromkeys([*(operation.step_names or ()), *stored]))
    if isinstance(reached, str) or not set(reached) <= set(names):
        raise ValueError(f"reached= takes a list of this operation's steps: {names}.")


def _require_no_new_step(record: Record) -> None:
    """A stalled attempt may have gone on, and stopped again, since its record was read."""
    names = _stored(record).values_list("step_names", flat=True)
    if record.lease and names.get() != record.step_names:
        raise StateChanged(f"{record.command_id} has begun another step since it was read.")


def _encoder(
    record: Record, status: int | None, headers: Mapping[str, str] | None, content_type: str | None
) -> Callable[[object], Result]:
    if record.kind == Kind.REQUEST:
        return lambda body: given_response(status, body, headers or {}, content_type)
    if status is not None or headers is not None or content_type is not None:
        raise TypeError("A function's or a step's result has no status, headers or type.")
    return values.given_result


def _is_hidden(record: Record, object_hidden: bool | None) -> bool:
    if object_hidden is not None:
        return object_hidden
    return record.object_hidden or record.method == "DELETE"


def _changed(record: Record) -> StateChanged:
    return StateChanged(f"{record.command_id} is not indeterminate, or has been tried again.")


def _stopped_as_read(record: Record, *conditions: Q, **lookups: Any) -> Records:
    """Its row, unless an attempt is running it or has begun since it was read."""
    return _stored(record, has_phase(*STOPPED), *conditions, lease=record.lease, **lookups)


def _stored(record: Record | Reconciliation, *conditions: Q, **lookups: Any) -> Records:
    # The command id counts too: the key may have been freed and claimed again since it was read.
    condition = Q(*conditions, command_id=record.command_id, **lookups)
    return queries.by_key(record._state.db, record.digest, condition)


def _call_as_read(call: QueuedCall) -> QueuedCallQuerySet:
    calls = QueuedCallQuerySet(QueuedCall, using=call._state.db)
    return calls.filter(pk=call.pk, attempts=call.attempts)
