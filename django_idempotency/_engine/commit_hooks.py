"""Django's `on_commit` hooks. It has no public way to reach them, or to recognise their errors."""

import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

# It is told of a hook's error, and gives the error to raise.
Watcher = Callable[[BaseException], BaseException]

_HOOK_RUNNERS = (
    BaseDatabaseWrapper.on_commit.__code__,
    BaseDatabaseWrapper.run_and_clear_commit_hooks.__code__,
)
_WATCHERS = "_idempotency_watchers"


def raised_by_commit_hook(error: BaseException) -> bool:
    """Only the traceback tells a hook's error from that of the block or of its COMMIT."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code in _HOOK_RUNNERS for frame, _line in frames)


def watch(alias: str, watcher: Watcher) -> None:
    """Tell the watcher if a hook that is pending now raises.

    The commit may be that of a caller's transaction, long after we have returned. All its watchers
    share one list and one wrapper for each hook, so a batch takes linear time.
    """
    # Each is a tuple of the savepoints around it, the function, and whether it is robust.
    hooks: list[Any] = connections[alias].run_on_commit
    if not hooks:
        return
    first_new = len(hooks)
    while first_new > 0 and not _is_watched(hooks[first_new - 1][1]):
        first_new -= 1
    watchers = getattr(hooks[first_new - 1][1], _WATCHERS) if first_new > 0 else []
    hooks[first_new:] = [
        (savepoints, _watched(hook, robust, watchers), robust)
        for savepoints, hook, robust in hooks[first_new:]
    ]
    watchers.append(watcher)


def _is_watched(hook: object) -> bool:
    # `hasattr` would not do, since a mock or a proxy has any attribute.
    return _WATCHERS in getattr(hook, "__dict__", ())


def _watched(hook: Any, robust: bool, watchers: list[Watcher]) -> Callable[[], None]:
    # The receipts of the watchers so far had ended before this hook was added.
    first_concerned = len(watchers)

    @wraps(hook)
    def run_hook() -> None:
        try:
            hook()
        except BaseException as error:  # Also CancelledError, when an ASGI client hangs up.
            if robust and isinstance(error, Exception):
                raise  # Django logs it and goes on to the next hook.
            failures = [watcher(error) for watcher in watchers[first_concerned:]]
            replacements = [failure for failure in failures if failure is not error]
            if replacements:
                raise replacements[0]  # noqa: B904 (it is chained already)
            raise

    setattr(run_hook, _WATCHERS, watchers)
    return run_hook
