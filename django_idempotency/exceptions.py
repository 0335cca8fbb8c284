"""Why a call of a `once` function, or a step, was refused, and how a queued one gives up."""

__all__ = [
    "Conflict",
    "GiveUp",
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
    """Another attempt has the key. Try again later."""

    code = "idempotency_in_progress"


class Unavailable(Retryable):
    """The database met a transient error. Try again."""

    code = "idempotency_unavailable"


class Conflict(Refused):
    """The key was used with other arguments."""

    code = "idempotency_conflict"


class Indeterminate(Refused):
    """An earlier attempt may have had its effect, and waits to be reconciled."""

    code = "idempotency_indeterminate"


class ResultGone(Refused):
    """It completed, but its result was erased or was too large to store."""

    code = "idempotency_response_gone"


class GiveUp(Exception):
    """Raise it from a queued call that no retry can mend. The call is kept for a person."""
