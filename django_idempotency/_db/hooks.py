"""`on_commit` hooks, which Django offers no public way to reach or to recognise."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

_HOOK_RUNNERS = (
    BaseDatabaseWrapper.on_commit.__code__,
    BaseDatabaseWrapper.run_and_clear_commit_hooks.__code__,
)


def when_committed(connection: Any, callback: Callable[[], object]) -> None:
    """Like `on_commit`, but ahead of hooks that may raise, and at once inside a TestCase."""
    if not connection.atomic_blocks or connection.atomic_blocks[0]._from_testcase:
        callback()
    else:
        connection.run_on_commit.insert(0, (set(connection.savepoint_ids), callback, False))


def commit_hooks(connection: Any) -> Iterator[Any]:
    return (hook for _, hook, _ in connection.run_on_commit)


def wrap_commit_hooks(connection: Any, wrap: Callable[[Any, bool], Callable[[], None]]) -> None:
    """Replace each pending hook by `wrap(hook, robust)`. Django offers no way to reach them."""
    connection.run_on_commit[:] = [
        (savepoints, wrap(hook, robust), robust)
        for savepoints, hook, robust in connection.run_on_commit
    ]


def raised_by_commit_hook(error: BaseException) -> bool:
    """Only the traceback tells a hook's error from that of the block or of its COMMIT."""
    return any(frame.f_code in _HOOK_RUNNERS for frame, _ in traceback.walk_tb(error.__traceback__))
