"""Runs a plain function as an attempt's handler."""

from collections.abc import Callable
from typing import Any

from django.dispatch import Signal

from .. import _settings, signals
from .._text import dotted_name
from ..exceptions import Refused, RetryAfter
from . import values
from .attempt import Attempt
from .rows import Result
from .transactions import leaving_no_block_open

# For `assert_idempotent`.
result_not_storable = Signal()


def run(attempt: Attempt, function: Callable[[], Any]) -> Any:
    attempt.work.begin()
    try:
        with leaving_no_block_open():
            return function()
    except RetryAfter as wait:
        if attempt.is_vouched_for_by(wait):
            attempt.work.mark_no_effect()
        raise
    except Refused as refusal:
        raise attempt.origin.as_failure(refusal)  # noqa: B904 (it is chained already)


def call(attempt: Attempt, function: Callable[[], Any], annotated: Callable[..., Any]) -> Any:
    """Run it and leave its result to be stored. Gives just what a later call will get."""
    value = run(attempt, function)
    try:
        encoded = values.encode_result(value, annotated)
    except Exception as error:
        if attempt.operation.is_receipt or isinstance(error, values.NotDone):
            raise
        signals._raise_if_time_limit(error)
        # Its effect has happened, and a failure would repeat that.
        _report_unstorable(attempt, error)
        attempt.work.returned(Result(None, "", None))
        return value
    result = Result(None, "", encoded)
    fits = len(encoded) <= _settings.max_response_bytes()
    attempt.work.returned(result if fits else result.without_body())
    return values.decode_result(result, annotated)


def _report_unstorable(attempt: Attempt, error: Exception) -> None:
    why = str(error) if isinstance(error, TypeError) else dotted_name(error)
    attempt.log(f"it has run, but no later call can have its result ({why})")
    result_not_storable.send(Attempt, name=attempt.operation.view_name, why=why)
