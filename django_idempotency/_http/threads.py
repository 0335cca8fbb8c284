"""Runs the synchronous engine between an async view and its async handler.

    the async view -> `in_own_thread` -> the engine -> `run_handler` -> the async handler

While the engine's thread waits for the handler, asgiref sends it the handler's `sync_to_async`
calls, those of the async ORM among them. So they share its connection, and its transaction.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from inspect import isawaitable
from threading import Event
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync, async_to_sync, sync_to_async
from django.core.handlers.wsgi import WSGIRequest
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.transaction import TransactionManagementError
from django.http import HttpRequest

_Result = TypeVar("_Result")

_has_thread = ContextVar("has_thread", default=False)
# It is set when the async handler ends. A task inherits it from the handler that started it.
_handler_ended: ContextVar[Event | None] = ContextVar("handler_ended", default=None)


async def in_own_thread(request: HttpRequest, call: Callable[[], _Result]) -> _Result:
    """Run `call` to its end, on a thread that serves no other request meanwhile."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        token = _has_thread.set(True)
        try:
            outcome.set_result(call())
        except BaseException as error:  # A SystemExit that left a task would stop the loop.
            outcome.set_exception(error)
        finally:
            _has_thread.reset(token)

    await _uninterrupted(_hand_over(request, run))
    return outcome.result()


def run_handler(handler: Callable[[], Awaitable[_Result]]) -> _Result:
    """From that thread, run an async handler on the loop."""
    ended = Event()

    async def run_and_mark_tasks() -> _Result:
        token = _handler_ended.set(ended)
        try:
            return await handler()
        finally:
            _handler_ended.reset(token)

    _require_handler_running()
    # This is not done at start-up, so that a project without async handlers pays nothing.
    connection_created.connect(_guard_queries)
    for connection in connections.all(initialized_only=True):
        _guard_queries(connection)
    try:
        return async_to_sync(run_and_mark_tasks)()
    finally:
        ended.set()


def awaited(value: Any) -> Any:
    """What a project's hook returned, whether it was written with `def` or `async def`."""
    return run_handler(lambda: value) if isawaitable(value) else value


def load_user(request: Any) -> None:
    """Scopes read `request.user`, but an async view's middleware may have given only `auser`."""
    if not isinstance(request, HttpRequest) or not hasattr(request, "auser"):
        return
    if not getattr(getattr(request, "user", None), "is_authenticated", False):
        user = run_handler(request.auser)
        if getattr(user, "is_authenticated", False):
            request.user = user


async def _hand_over(request: HttpRequest, run: Callable[[], None]) -> None:
    if await _can_use_usual_thread(request):
        await sync_to_async(run)()
        return
    executor = ThreadPoolExecutor(max_workers=1)
    try:
        await sync_to_async(_then_close, thread_sensitive=False, executor=executor)(run)
    finally:
        executor.shutdown(wait=False)


async def _can_use_usual_thread(request: HttpRequest) -> bool:
    """Whether to run on the thread that `sync_to_async` picks, and not on a new one."""
    # A server gives each request its own thread. Middleware may have prepared that thread's
    # connection, as for a tenant.
    if _has_thread.get() or isinstance(request, WSGIRequest):
        return True
    if SyncToAsync.thread_sensitive_context.get(None) is not None:
        return True
    # Async test clients share one thread, which they cannot leave inside a TestCase's transaction.
    return await sync_to_async(_in_transaction)()


def _in_transaction() -> bool:
    return any(each.in_atomic_block for each in connections.all(initialized_only=True))


def _then_close(run: Callable[[], None]) -> None:
    run()
    connections.close_all()


async def _uninterrupted(coroutine: Coroutine[Any, Any, None]) -> None:
    """Hold a cancellation back until the end, as it is for a view written with `def`.

    Django cancels a view whose client hangs up. That client will retry, and is better served by a
    stored result than by a reservation that an operator must settle.
    """
    context = copy_context()
    task = asyncio.create_task(coroutine, context=context)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    for variable, value in context.items():
        variable.set(value)  # This keeps, for example, the language that the handler activated.
    task.result()
    if cancellation:
        raise cancellation


# A task that outlives its handler would query after the transaction, and commit on its own.


def _guard_queries(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    if _guarded_execute not in connection.execute_wrappers:
        # Ours goes first, because Django's `execute_wrapper()` pops the last when it exits.
        connection.execute_wrappers.insert(0, _guarded_execute)


def _guarded_execute(execute: Callable[..., Any], *args: Any) -> Any:
    _require_handler_running()
    return execute(*args)


def _require_handler_running() -> None:
    ended = _handler_ended.get()
    if ended and ended.is_set():
        raise TransactionManagementError(
            "This task outlived the idempotent handler that started it, so it may not use the "
            "database. Await it before the handler ends, as asyncio.TaskGroup does."
        )
