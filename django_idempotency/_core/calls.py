"""A call of the user's function as work: that of `once`, of a step, or of `resume`."""

from collections.abc import Callable
from typing import Any

from .. import _codes, _settings, exceptions
from .._db.rows import Result
from .._keyring import CannotDecrypt
from . import values
from .operation import TurnedAway
from .work import Ending, Work

_EXCEPTIONS: dict[str, tuple[type[exceptions.Refused], str]] = {
    _codes.IN_PROGRESS: (exceptions.InProgress, "is held by another attempt. Try again later"),
    _codes.UNAVAILABLE: (exceptions.Unavailable, "met a transient database error. Try again"),
    _codes.CONFLICT: (exceptions.Conflict, "was called with this key and other arguments"),
    _codes.INDETERMINATE: (exceptions.Indeterminate, "has an unknown outcome until reconciled"),
    _codes.RESPONSE_GONE: (exceptions.ResultGone, "completed, but its result is not stored"),
}


class Call(Work):
    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def run(self) -> Ending:
        try:
            returned = self._function()
        except exceptions.Refused as refusal:
            raise self.as_failure(refusal)  # noqa: B904 (it is the error itself, or chained to it)
        self.keep(returned)
        return Ending.SUCCESS

    def keep(self, returned: Any) -> None:
        encoded = values.encode(returned)
        self.value = values.decode(encoded)  # Just what a later call will get.
        fits = len(encoded) <= _settings.max_response_bytes()
        self._result = Result(None, "", encoded if fits else None)

    def result(self) -> Result:
        return self._result

    def as_failure(self, error: Exception) -> Exception:
        if not isinstance(error, exceptions.Refused) or isinstance(error, exceptions.Retryable):
            return error
        # Our caller would take it for this operation's, which has run.
        failure = RuntimeError(f"An operation inside this one was refused: {error}")
        failure.__cause__ = error
        return failure


def as_exception(refusal: TurnedAway, name: str) -> exceptions.Refused:
    """Without the key, since task queues log what a task raises."""
    exception, why = _EXCEPTIONS[refusal.code]
    if isinstance(refusal.__cause__, CannotDecrypt):
        return exception(f"{name} cannot open its record. {refusal.__cause__}")
    return exception(f"{name} {why}.")
