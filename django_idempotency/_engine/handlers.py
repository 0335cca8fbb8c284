"""Runs a plain function as an attempt's handler."""

from collections.abc import Callable
from typing import Any

from .. import _settings
from ..exceptions import Refused, RetryAfter
from .attempt import Attempt
from .rows import Result
from .values import decode, encode


def run(attempt: Attempt, function: Callable[[], Any]) -> Any:
    attempt.work.begin()
    try:
        return function()
    except RetryAfter as wait:
        if attempt.is_first_to_raise(wait):
            attempt.work.mark_no_effect()
        raise
    except Refused as refusal:
        raise attempt.origin.as_failure(refusal)  # noqa: B904 (it is chained already)


def call(attempt: Attempt, function: Callable[[], Any]) -> Any:
    """Run it and leave its result to be stored. Gives just what a later call will get."""
    encoded = encode(run(attempt, function))
    fits = len(encoded) <= _settings.max_response_bytes()
    attempt.work.returned(Result(None, "", encoded if fits else None))
    return decode(encoded)
