"""For whom a `RetryAfter` vouches: the step or the function that raised it, and nothing more.

A reservation around it may have paid already, and would pay again if its key were freed.
"""

import time

from ..exceptions import RetryAfter
from .commit_hooks import raised_by_commit_hook


def mark_as_spent(wait: RetryAfter) -> None:
    """It has left the code that it vouches for."""
    wait._spent_at = time.perf_counter()


def vouches_for(wait: RetryAfter, began: float) -> bool:
    """For an attempt that began then, by `time.perf_counter()`.

    The time serves where a flag would not: one instance may be raised again and again, and an inner
    call may run on another thread.
    """
    if raised_by_commit_hook(wait):
        return False
    # One that was raised in answer to an inner call's knows no more than that did.
    seen: set[int] = set()
    error: BaseException | None = wait
    while error is not None and id(error) not in seen:
        if isinstance(error, RetryAfter) and error._spent_at >= began:
            return False
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return True
