"""When a queued call is next to run."""

from datetime import timedelta
from typing import Any

from .._clock import UtcNow

_FIRST_PAUSE = timedelta(seconds=5)
_LONGEST_PAUSE = timedelta(hours=1)
# More would overflow a timedelta in the end, and these are past the longest pause already.
_MOST_DOUBLINGS = 10


def pause_after(tries: int) -> timedelta:
    doublings = min(tries - 1, _MOST_DOUBLINGS)
    return min(_FIRST_PAUSE * 2**doublings, _LONGEST_PAUSE)


def due(when: Any) -> dict[str, Any]:
    """The columns that say when a call is next to run. None gives it up."""
    return {"due_at": when, "hand_over_at": when, "handovers": 0}


def no_longer_failing() -> dict[str, Any]:
    """Its `give_up_after` and its function's retention are counted anew."""
    return {
        "failing_since": None,
        "retrying_since": None,
        "give_up_at": None,
        "waiting_since": UtcNow(),
    }


def afresh() -> dict[str, Any]:
    """The columns of a call that a person has let go on."""
    return {
        **due(UtcNow()),
        **no_longer_failing(),
        "failure": "",
        "failure_details": None,
        "waiting_for": "",
        "waits_for": None,
    }
