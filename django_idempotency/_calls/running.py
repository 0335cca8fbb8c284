"""One attempt at a queued call. It holds no lock: if two workers run one call, `once` decides.

due --an attempt is counted, and the next one set--> run --its record is completed--> deleted
                                                      |--it fails or dies-----------> due again
                                                      |--it is indeterminate--------> waits
                                                      '--no retry can help----------> given up
"""

from collections.abc import Callable, Iterator
from contextvars import copy_context
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any
from uuid import UUID

from django.core.cache import caches
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.models import Case, Exists, Q, When
from django.db.models.functions import Coalesce
from django.utils import timezone, translation

from .. import _ids, signals
from .._clock import UtcNow
from .._encryption import Seal
from .._engine import calling, tenants, values
from .._engine.attempt import Attempt
from .._engine.fingerprints import Fingerprint
from .._engine.functions import GIVE_UP_AFTER, Function
from .._engine.operation import Operation
from .._engine.queries import delete_rows
from .._engine.transactions import (
    aliases_in_transaction,
    leaving_nothing_open,
    reconnect_if_lost,
    with_retries,
)
from .._phases import CallPhase, Kind, in_call_phase
from .._text import dotted_name
from ..exceptions import Conflict, GiveUp, Indeterminate, InProgress, ResultGone
from ..models import QueuedCall, QueuedCallQuerySet, Record
from . import registry, schedule
from .registry import UnknownFunction
from .reporting import report_failure, report_waiting

# A record that expires within this time may be gone before a call that counts on it has run.
_EXPIRY_MARGIN = timedelta(minutes=1)


class CallError(Exception):
    """Carries a function's error past the code that would take it for an outage."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def run(call: QueuedCall, *, raise_errors: bool = False) -> bool:
    """Make one attempt, unless another worker was quicker. True if the call is done with."""
    open_on = aliases_in_transaction()
    if open_on:
        raise ImproperlyConfigured(
            f"Each queued call must commit by itself, but a transaction is open on {open_on[0]!r}."
        )
    function = None
    error: Exception | None = None
    try:
        function = registry.find(call.name, call.module)
    except UnknownFunction as unknown:
        error = unknown  # It counts as an attempt. A deploy may yet bring the function.
    if not _take(call, function):
        return False
    attempt = _new_attempt()
    if function:
        error = _error_of(partial(_call, call, function, attempt))
    for connection in connections.all(initialized_only=True):
        reconnect_if_lost(connection.alias)
    is_done = _has_completed_record(attempt)
    if is_done:
        with_retries(_alias_of(call), partial(delete_rows, row_of(call)))
    else:
        with_retries(_alias_of(call), partial(_record_failure, call, function, attempt, error))
        with_retries(_alias_of(call), partial(_report, call, attempt, error))
    signals._raise_if_time_limit(error)
    if error and raise_errors and not is_done:
        raise CallError(error)
    return is_done


def row_of(call: QueuedCall) -> QueuedCallQuerySet:
    return QueuedCallQuerySet(QueuedCall, using=_alias_of(call)).filter(pk=call.pk)


def _alias_of(call: QueuedCall) -> str:
    return str(call._state.db)


# Before the attempt


def _take(call: QueuedCall, function: Function | None) -> bool:
    """Count the attempt as failed before it runs, since it may kill this process."""
    as_read = row_of(call).due().filter(attempts=call.attempts)
    retention = function.rules.retention if function else None
    if retention and _give_up_if_too_old(call, as_read, retention):
        return False
    call.attempts += 1
    is_taken = as_read.update(
        **_due_again(call, function),
        failing_since=Coalesce("failing_since", UtcNow()),
        waits_for=call.digest,
        attempts=call.attempts,
    )
    return bool(is_taken)


def _give_up_if_too_old(
    call: QueuedCall, as_read: QueuedCallQuerySet, retention: timedelta
) -> bool:
    """If its key has run before, that record may have expired while the call waited."""
    record = Record.objects.using(as_read.db).filter(digest=call.digest)
    remembered = record.exclude(expires_at__lte=UtcNow() + _EXPIRY_MARGIN)
    too_old = as_read.filter(~Exists(remembered), waiting_since__lte=UtcNow() - retention)
    why = "it waited for longer than its retention, so an earlier run may be forgotten"
    is_given_up = too_old.update(
        **schedule.due(None), failing_since=Coalesce("failing_since", UtcNow()), failure=why
    )
    if is_given_up:
        _report(call, _new_attempt(), None)
    return bool(is_given_up)


def _due_again(call: QueuedCall, function: Function | None) -> dict[str, Any]:
    """The columns of its next attempt, or of its giving up if it has been failing for too long."""
    give_up_after = function.give_up_after if function else GIVE_UP_AFTER
    never = When(failing_since__lte=UtcNow() - give_up_after, then=None)
    return schedule.due(Case(never, default=UtcNow() + schedule.pause_after(call.attempts)))


# The attempt


def _new_attempt() -> Attempt:
    return Attempt(_ids.new_id())


def _error_of(body: Callable[[], None]) -> Exception | None:
    """It gets its own context, so what it activates or sets in a `ContextVar` ends with it."""
    caches.all()  # A back end that was made inside the context would connect again for each call.
    context = copy_context()
    context.run(translation.deactivate)
    context.run(timezone.deactivate)
    try:
        context.run(body)
    except Exception as error:
        return error
    return None


def _call(call: QueuedCall, function: Function, attempt: Attempt) -> None:
    with tenants.as_tenant(call.schema_name):
        stored = Seal(call.digest, call.pk).open_arguments(call.arguments)
        fingerprint, (args, kwargs) = values.decode(stored.encode())
        # A deploy may have changed the function's parameters. That must fail before the claim.
        function.require_fit(args, kwargs)
        attempt.identify(_operation_of(call, function, Fingerprint(*fingerprint)))
        calling.run(attempt, partial(_leaving_nothing_open, function, args, kwargs))


def _leaving_nothing_open(function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A receipt's mode looks only at its own database, but the next call shares them all."""
    with leaving_nothing_open():
        return function.body(*args, **kwargs)


def _operation_of(call: QueuedCall, function: Function, fingerprint: Fingerprint) -> Operation:
    return Operation(
        kind=Kind.FUNCTION,
        # A worker does not wait for a duplicate, since other calls are due meanwhile.
        rules=replace(function.rules, wait=timedelta(0)),
        alias=_alias_of(call),
        schema_name=tenants.schema_of(_alias_of(call)),
        digest=str(call.digest),
        fingerprint=fingerprint,
        key=call.key,
        view_name=call.name,
        parent_id=str(call.parent_id) if call.parent_id else None,
    )


# After the attempt


def _has_completed_record(attempt: Attempt) -> bool:
    """From this attempt, or from an earlier one whose result may be gone by now."""
    ending = attempt.ending
    if ending.is_stored:
        return True
    return ending.row is not None and isinstance(ending.refusal, ResultGone | None)


def _record_failure(
    call: QueuedCall, function: Function | None, attempt: Attempt, error: Exception | None
) -> None:
    row = row_of(call)
    final_error = next(
        (each for each in _causes(error) if isinstance(each, Conflict | GiveUp)), None
    )
    cause = final_error or error
    failure = _describe(cause, attempt)
    if call.failure and not final_error and _is_only_waiting(attempt, error):
        failure = call.failure  # That is still why it has not finished.
    blocker = None if final_error else _blocker_of(attempt, _alias_of(call))
    if final_error:
        row.update(**schedule.due(None), failure=failure)
    elif blocker:
        # Reconciling wakes it. It is still tried, in case that happened a moment ago.
        next_try = schedule.due(UtcNow() + schedule.pause_after(call.attempts))
        row.update(**schedule.afresh() | next_try | {"failure": failure, "waits_for": blocker})
    else:
        # Taking it may have given it up already, and then it stays so.
        not_given_up = row.exclude(in_call_phase(CallPhase.GIVEN_UP))
        if not not_given_up.update(**_due_again(call, function), failure=failure):
            row.update(failure=failure)


def _report(call: QueuedCall, attempt: Attempt, error: Exception | None) -> None:
    stored = row_of(call).first()
    if stored is None:
        return  # Another worker has finished it.
    if stored.due_at and _is_only_waiting(attempt, error):
        report_waiting(stored)
    else:
        report_failure(stored, error)


def _is_only_waiting(attempt: Attempt, error: Exception | None) -> bool:
    """For a duplicate, or for a person who has been told already."""
    if attempt.ending.stopped_because:
        return False
    return any(isinstance(each, InProgress | Indeterminate) for each in _causes(error))


def _describe(cause: BaseException | None, attempt: Attempt) -> str:
    if isinstance(cause, UnknownFunction):
        return str(cause)
    if cause:
        return dotted_name(cause)
    if attempt.work.no_effect:
        return "mark_no_effect()"
    return "its result was not stored"


def _blocker_of(attempt: Attempt, alias: str) -> UUID | str | None:
    """The digest of an indeterminate record that the call has to wait for."""
    if attempt.ending.blocked_by:
        return attempt.ending.blocked_by
    # This attempt may have left one itself. The next would find that, but there may be no next.
    in_doubt = Record.objects.using(alias).indeterminate()
    command_id = attempt.command_id
    if in_doubt.filter(Q(command_id=command_id) | Q(operation_id=command_id)).exists():
        return attempt.operation.digest
    return in_doubt.filter(parent_id=command_id).values_list("digest", flat=True).first()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An inner call's refusal arrives wrapped in another error."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__
