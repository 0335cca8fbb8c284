"""One attempt at a queued call that a worker has taken.

running --its record is completed-------> deleted
   |------it fails or dies--------------> failing, and due again after a pause
   |------it meets a duplicate----------> waiting, likewise
   |------it raises RetryAfter----------> waiting for that delay
   |------it is indeterminate-----------> waiting for a person
   '------no retry can help-------------> given up
"""

from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from django.core.cache import caches
from django.db import connections
from django.db.models import Exists, Q
from django.db.transaction import TransactionManagementError
from django.utils import timezone, translation

from .. import _ids
from .._clock import UtcNow
from .._encryption import Seal
from .._engine import calling, tenants, values, watching
from .._engine.attempt import Attempt, find_cause
from .._engine.fingerprints import Fingerprint
from .._engine.functions import Function, Limits
from .._engine.operation import Operation
from .._engine.transactions import (
    leaving_no_block_open,
    leaving_nothing_open,
    reconnect_if_lost,
    with_retries,
)
from .._engine.watching import Watcher
from .._phases import Kind, Wait
from .._text import dotted_name
from ..exceptions import (
    Conflict,
    Discarded,
    GiveUp,
    Indeterminate,
    InProgress,
    ResultGone,
    RetryAfter,
)
from ..models import HAS_LOOKUP, Record
from . import past, registry, setbacks
from .registry import UnknownFunction
from .setbacks import Setback
from .taking import LOST, Call

# A record that expires within this time may be gone before a call that counts on it has run.
_EXPIRY_MARGIN = timedelta(minutes=1)
_TOO_OLD = "it waited for longer than its retention, so an earlier run may be forgotten"


class Outcome(NamedTuple):
    # Its record is completed, so the call is to be deleted.
    is_done: bool
    # What the function raised, unless the call only has to wait.
    error: BaseException | None = None


def find_function(call: Call) -> Function | UnknownFunction:
    try:
        return registry.find(call.lane.name, call.module)
    except UnknownFunction as unknown:
        return unknown


def run(call: Call, function: Function | UnknownFunction, watcher: Watcher) -> Outcome:
    """The connection must be in the schema that has the call's table."""
    if isinstance(function, UnknownFunction):
        # It is tried again like any failure, since a deploy may yet bring the function.
        return _set_back(call, Setback(failure=str(function), error=function), Limits())
    why_not = _why_not_to_run(call, function)
    if why_not:
        return _set_back(call, Setback(failure=why_not, is_final=True), function.limits)
    if call.follows_lost_attempt:
        setbacks.report_lost_attempt(call)
    attempt = _new_attempt()
    error = _error_of(partial(_call, call, function, attempt), watcher)
    for connection in connections.all(initialized_only=True):
        reconnect_if_lost(connection.alias)
    if _has_completed_record(attempt):
        if isinstance(error, TransactionManagementError):
            attempt.log(f"after it had completed: {error}")
        has_made_record = attempt.ending.is_stored and not attempt.hold.took_over
        if call.parent_id and not has_made_record:
            with_retries(call.lane.alias, partial(past.keep_duplicate, call))
        return Outcome(is_done=True, error=error)
    until = setbacks.keep_trying_until()
    setback = with_retries(call.lane.alias, partial(_setback_of, call, attempt, error), until=until)
    return _set_back(call, setback, function.limits)


def _set_back(call: Call, setback: Setback, limits: Limits) -> Outcome:
    # A receiver's open transaction must not take in the next call.
    with suppress(TransactionManagementError), leaving_nothing_open():
        setbacks.record(call, setback, limits.give_up_after)
    return Outcome(is_done=False, error=setback.error)


# Before the attempt


def _why_not_to_run(call: Call, function: Function) -> str:
    if call.follows_lost_attempt and _has_had_its_last_attempt(call, function.limits):
        return LOST
    retention = function.rules.retention
    if retention and _is_too_old(call, retention):
        return _TOO_OLD
    return ""


def _has_had_its_last_attempt(call: Call, limits: Limits) -> bool:
    assert call.tried_at
    was_out_of_time = call.row().filter(failing_since__lte=call.tried_at - limits.give_up_after)
    return was_out_of_time.exists() and setbacks.may_give_up_unseen(call)


def _is_too_old(call: Call, retention: timedelta) -> bool:
    """If its key has run before, that record may have expired while the call waited."""
    record = Record.objects.using(call.lane.alias).filter(digest=call.digest)
    remembered = record.exclude(expires_at__lte=UtcNow() + _EXPIRY_MARGIN)
    return call.row().filter(~Exists(remembered), waiting_since__lte=UtcNow() - retention).exists()


# The attempt


def _new_attempt() -> Attempt:
    return Attempt(_ids.new_id(), is_of_queued_call=True)


def _error_of(body: Callable[[], None], watcher: Watcher) -> BaseException | None:
    """It gets its own context, so what it activates or sets in a `ContextVar` ends with it."""
    caches.all()  # A back end that was made inside the context would connect again for each call.
    context = copy_context()
    context.run(translation.deactivate)
    context.run(timezone.deactivate)
    context.run(watching.watcher.set, watcher)
    try:
        # Commit hooks run after the function, and may leave a transaction open too.
        with leaving_nothing_open(), leaving_no_block_open():
            context.run(body)
    except (Exception, SystemExit, CancelledError) as error:
        return error
    return None


def _call(call: Call, function: Function, attempt: Attempt) -> None:
    stored = Seal(call.digest, call.id).open_arguments(call.arguments())
    with tenants.as_tenant(call.schema_name):
        fingerprint, (args, kwargs) = values.decode(stored)
        # A deploy may have changed the function's parameters. That must fail before the claim.
        function.require_fit(args, kwargs)
        args, kwargs = values.decode_arguments(function.body, args, kwargs)
        attempt.identify(_operation_of(call, function, Fingerprint(*fingerprint)))
        calling.run(attempt, partial(_run_body, function, args, kwargs), function.body)


def _run_body(function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
    # A receipt's mode looks only at its own database, but the next call shares them all.
    with leaving_nothing_open():
        return function.body(*args, **kwargs)


def _operation_of(call: Call, function: Function, fingerprint: Fingerprint) -> Operation:
    rules = function.rules
    if rules.wait:  # A worker does not wait for a duplicate, since other calls are due meanwhile.
        rules = replace(rules, wait=timedelta(0))
    return Operation(
        kind=Kind.FUNCTION,
        rules=rules,
        alias=call.lane.alias,
        schema_name=tenants.schema_of(call.lane.alias),
        digest=call.digest,
        fingerprint=fingerprint,
        key=call.key,
        view_name=call.lane.name,
        parent_id=call.parent_id,
    )


# After the attempt


def _has_completed_record(attempt: Attempt) -> bool:
    """From this attempt, or from an earlier one whose result may be gone by now."""
    ending = attempt.ending
    if ending.is_stored:
        return True
    return ending.row is not None and isinstance(ending.refusal, ResultGone | None)


def _setback_of(call: Call, attempt: Attempt, error: BaseException | None) -> Setback:
    final_error = find_cause(error, Conflict | Discarded | GiveUp)
    if final_error is not None:
        return Setback(failure=dotted_name(final_error), error=error, is_final=True)
    blocker = _blocker_of(attempt, call.lane.alias)
    if isinstance(error, RetryAfter) and not blocker:
        return Setback(waiting_for=Wait.RETRY_AFTER, delay=error.delay)
    has_met_another = find_cause(error, InProgress | Indeterminate) is not None
    if has_met_another and not attempt.ending.stopped_because and not _has_left_a_doubt(attempt):
        return Setback(waiting_for=Wait.PERSON if blocker else Wait.DUPLICATE, blocker=blocker)
    return Setback(
        failure=_describe(error, attempt),
        error=error,
        waiting_for=Wait.PERSON if blocker else None,
        blocker=blocker,
    )


def _has_left_a_doubt(attempt: Attempt) -> bool:
    """To a reservation, even an inner call's "try again later" is a failure."""
    return attempt.operation.rules.mode == "reservation" and bool(attempt.ending.error_name)


def _describe(error: BaseException | None, attempt: Attempt) -> str:
    if error is not None:
        return dotted_name(error)
    if attempt.work.no_effect:
        return "mark_no_effect()"
    return "its result was not stored"


def _blocker_of(attempt: Attempt, alias: str) -> UUID | str | None:
    """The digest of an indeterminate record that the call has to wait for."""
    if attempt.ending.blocked_by:
        return attempt.ending.blocked_by
    # This attempt may have left one itself. The next would find that, but there may be no next.
    in_doubt = Record.objects.using(alias).indeterminate().exclude(HAS_LOOKUP)
    command_id = attempt.command_id
    if in_doubt.filter(Q(command_id=command_id) | Q(operation_id=command_id)).exists():
        return attempt.operation.digest
    return in_doubt.filter(parent_id=command_id).values_list("digest", flat=True).first()
