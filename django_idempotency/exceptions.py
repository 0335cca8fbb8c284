"""Why a call of a `once` function, or a step, was refused, and how one waits or gives up."""

from datetime import timedelta

__all__ = [
    "Conflict",
    "Discarded",
    "GiveUp",
    "InProgress",
    "Indeterminate",
    "Refused",
    "ResultGone",
    "RetryAfter",
    "Retryable",
    "Unavailable",
]

# A longer one could overflow a database's timestamp.
_LONGEST_DELAY = timedelta(days=3650)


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


class RetryAfter(Retryable):
    """Raise it from a step or a function to say that this try did nothing, and when to try again.

    It vouches for the innermost step or function only. To a reservation around that, it is a
    failure like any other.

    Args:
        delay: How long to wait, as a timedelta or in seconds. One that has passed counts as zero.
    """

    code = Unavailable.code
    # When it last left the code that it vouches for.
    _spent_at = float("-inf")

    def __init__(self, delay: timedelta | float) -> None:
        super().__init__(delay)
        if not isinstance(delay, timedelta):
            delay = timedelta(seconds=delay)
        self.delay = min(max(delay, timedelta(0)), _LONGEST_DELAY)


class Conflict(Refused):
    """The key was already used with other arguments. No retry can change that."""

    code = "idempotency_conflict"


class Indeterminate(Refused):
    """An earlier attempt may have had its effect. The key is refused until it is reconciled."""

    code = "idempotency_indeterminate"


class ResultGone(Refused):
    """An earlier attempt completed, but its result was erased or was too large to store."""

    code = "idempotency_response_gone"


class Discarded(Refused):
    """A person has ended this operation before it finished. It will never run again."""

    code = "idempotency_discarded"


class GiveUp(Exception):
    """Raise it from a queued call that no retry can mend.

    The call is kept, and fails the alert, until a person retries or discards it.
    """
