"""Keeps the tasks that an async handler left running away from the database.

Their queries would arrive after the handler's transaction had ended, and commit one by one.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Event
from typing import Any

from django.db import connections
from django.db.backends.signals import connection_created
from django.db.transaction import TransactionManagementError

# A task inherits it from the handler that started it.
_handler_ended: ContextVar[Event | None] = ContextVar("handler_ended", default=None)


@contextmanager
def no_strays_after(handler: Callable[[], Awaitable[Any]]) -> Iterator[Callable[[], Any]]:
    """Gives the handler in a form whose tasks can query only until the block ends."""
    ended = Event()

    async def fenced() -> Any:
        token = _handler_ended.set(ended)
        try:
            return await handler()
        finally:
            _handler_ended.reset(token)

    _require_handler_running()
    _fence_new_connections()
    for connection in connections.all(initialized_only=True):
        _fence(connection)
    try:
        yield fenced
    finally:
        ended.set()


@cache
def _fence_new_connections() -> None:
    """Not at start-up, so that a project without async handlers pays nothing."""
    connection_created.connect(_fence)


def _fence(connection: Any, **kwargs: Any) -> None:
    if _execute not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _execute)  # `execute_wrapper()` pops the last.


def _execute(execute: Callable[..., Any], *args: Any) -> Any:
    _require_handler_running()
    return execute(*args)


def _require_handler_running() -> None:
    if (ended := _handler_ended.get()) and ended.is_set():
        raise TransactionManagementError(
            "This task outlived the idempotent handler that started it, so it may not use the "
            "database. Await it before the handler ends, as asyncio.TaskGroup does."
        )
