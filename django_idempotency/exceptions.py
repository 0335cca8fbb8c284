"""Why a call of a `once` function, or a step, was turned away."""

from . import _codes

__all__ = [
    "Conflict",
    "InProgress",
    "Indeterminate",
    "Refused",
    "ResultGone",
    "Retryable",
    "Unavailable",
]


class Refused(Exception):
    """The function did not run, or nothing of its run was kept."""

    code: str


class Retryable(Refused):
    """The same call may succeed later."""


class InProgress(Retryable):
    """Another attempt has the key."""

    code = _codes.IN_PROGRESS


class Unavailable(Retryable):
    """The database met a transient error."""

    code = _codes.UNAVAILABLE


class Conflict(Refused):
    """The key was used with other arguments."""

    code = _codes.CONFLICT


class Indeterminate(Refused):
    """An earlier attempt may have had its effect, and waits to be reconciled."""

    code = _codes.INDETERMINATE


class ResultGone(Refused):
    """It completed, but its result was erased or was too large to store."""

    code = _codes.RESPONSE_GONE
