"""One call of a `once` function, in its mode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from .. import _ids, _settings, signals
from .._phases import Kind
from .._text import storable
from ..exceptions import Indeterminate, Refused
from ..models import Reservation
from . import duplicates, format_1, handlers, modes, tenants, values
from .attempt import Attempt, Completed
from .backends import store_for
from .context import IdempotencyContext, call_with, callers, calling_attempt, running
from .fingerprints import of_arguments
from .functions import Function
from .operation import Operation
from .transactions import aliases_in_transaction


def call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    operation = operation_of(function, args, kwargs)
    attempt = Attempt.at(operation, _ids.new_id(), outer=calling_attempt())
    return run(attempt, partial(function.body, *args, **kwargs), function.body)


def operation_of(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Operation:
    parts = function.key_parts(args, kwargs)
    fingerprint = of_arguments(function.compared(args, kwargs))
    alias = _settings.database(function.rules.using, *args, **kwargs)
    return Operation(
        kind=Kind.FUNCTION,
        rules=function.rules,
        alias=alias,
        schema_name=tenants.schema_of(alias),
        digest=_ids.function_digest(function.name, parts),
        fingerprint=fingerprint,
        key=shown_key(parts),
        view_name=function.name,
        parent_id=_id_of_parent(),
    )


def shown_key(parts: list[str]) -> str:
    return storable(", ".join(parts))[: _ids.MAX_KEY_LENGTH]


def record_of(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> Reservation | None:
    digest = _ids.function_digest(function.name, function.key_parts(args, kwargs))
    alias = _settings.database(function.rules.using, *args, **kwargs)
    records = Reservation.objects.using(alias).filter(tenants.of_this_tenant(alias))
    return records.filter(digest=digest).first()


def _id_of_parent() -> str | None:
    """The command id of the nearest calling operation that has a record."""
    for caller in callers():
        if caller.operation.has_key and not caller.operation.is_step:
            return caller.command_id
    return None


def run(attempt: Attempt, body: Callable[[], Any], annotated: Callable[..., Any]) -> Any:
    """The body's result, or the one that was stored for this key.

    `annotated` is the function whose annotation gives that result its type.
    """
    return call_with(running, IdempotencyContext(attempt), partial(_run, attempt, body, annotated))


def _run(attempt: Attempt, body: Callable[[], Any], annotated: Callable[..., Any]) -> Any:
    _require_callers_database(attempt.operation)
    try:
        return _run_or_replay(attempt, body, annotated)
    except Refused as refusal:
        if refusal is attempt.ending.refusal:
            _report(attempt, refusal)
        raise


def _run_or_replay(attempt: Attempt, body: Callable[[], Any], annotated: Callable[..., Any]) -> Any:
    with attempt.unavailable_if_transient():
        attempt.identify(format_1.as_stored(attempt.operation))
    try:
        with modes.claim(store_for(attempt)):
            return handlers.call(attempt, body, annotated)
    except Completed:
        row = duplicates.replay(attempt)
        return values.decode_result(row.result, annotated)


def _report(attempt: Attempt, refusal: Refused) -> None:
    attempt.announce(signals.refused, reason=refusal.code)
    if isinstance(refusal, Indeterminate):
        # A queued call further out is to wait until somebody settles this key.
        for caller in attempt.with_outer():
            caller.ending.met_indeterminate(attempt.operation.digest)


def _require_callers_database(operation: Operation) -> None:
    open_on = aliases_in_transaction()
    if operation.is_receipt and open_on and operation.alias not in open_on:
        raise ImproperlyConfigured(
            f"{operation.view_name} keeps its receipt in {operation.alias!r}, but was called "
            f"inside a transaction on {open_on[0]!r}, which could roll its writes back. Give it "
            f"using={open_on[0]!r}, or call it outside that transaction."
        )
