"""Runs a plain function as an attempt's handler."""

from collections.abc import Callable
from typing import Any

from .. import _settings
from ..exceptions import Refused
from .attempt import Attempt
from .rows import Result
from .values import decode, encode


def run(attempt: Attempt, function: Callable[[], Any]) -> Any:
    try:
        attempt.has_begun = True
        return function()
    except Refused as refusal:
        raise attempt.as_failure(refusal)  # noqa: B904 (it is the error itself, or chained to it)


def call(attempt: Attempt, function: Callable[[], Any]) -> Any:
    """Run a function as the attempt's handler. Gives just what a later call will get."""
    encoded = encode(run(attempt, function))
    attempt.result = Result(
        None, "", encoded if len(encoded) <= _settings.max_response_bytes() else None
    )
    return decode(encoded)
