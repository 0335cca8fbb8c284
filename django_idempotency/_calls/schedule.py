"""When a queued call is next to run."""

from datetime import timedelta
from typing import Any

from .._clock import UtcNow

_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(seconds=5), timedelta(hours=1)


def pause_after(tries: int) -> timedelta:
    return min(_FIRST_PAUSE * 2 ** min(tries - 1, 10), _LONGEST_PAUSE)


def due(when: Any) -> dict[str, Any]:
    """The columns that say when a call is next to run. None gives it up."""
    return {"due_at": when, "hand_over_at": when, "handovers": 0}


def afresh() -> dict[str, Any]:
    """The columns of a call that a person has let go on."""
    cleared = {"failure": "", "failing_since": None, "waits_for": None}
    return {**due(UtcNow()), **cleared, "waiting_since": UtcNow()}
