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
    """The base of every refusal. The function did not run, or nothing of its run was kept.

    Attributes:
        code: The reason, as a refused request's body and `signals.refused` name it.
    """

    code: str


class Retryable(Refused):
    """The base of the refusals after which the same call, with the same key, may succeed."""


class InProgress(Retryable):
    """Another attempt with this key is still running. Try again later."""

    code = "idempotency_in_progress"


class Unavailable(Retryable):
    """The database had a transient error, such as a deadlock in a receipt. Try again."""

    code = "idempotency_unavailable"


class Conflict(Refused):
    """The key was already used with other arguments. No retry can change that."""

    code = "idempotency_conflict"


class Indeterminate(Refused):
    """An earlier attempt may have had its effect. The key is refused until it is reconciled."""

    code = "idempotency_indeterminate"


class ResultGone(Refused):
    """An earlier attempt completed, but its result was erased or was too large to store."""

    code = "idempotency_response_gone"


class GiveUp(Exception):
    """Raise it from a queued call that no retry can mend.

    The call is kept, and fails the alert, until a person retries or discards it.
    """
