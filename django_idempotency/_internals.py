"""Every use of a private part of Django or DRF, each with its reason."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from django.db import connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.http import HttpRequest

# Requests


def http_request(request: Any) -> HttpRequest:
    """DRF's request reads through to Django's, but does not write through."""
    return request._request


def translator(language: str) -> Callable[[str], str]:
    """`translation.override` does nothing when USE_I18N is off, yet a contract still holds."""
    from django.utils.translation import trans_real

    return trans_real.translation(language).gettext


# Views


def is_function_view(view_class: type) -> bool:
    """`@api_view` renames the class that it builds, but leaves its qualified name."""
    return view_class.__qualname__ == "WrappedAPIView"


def written_handler(view_class: type, handler: Any) -> Any:
    """`@api_view` keeps the user's function, and its attributes, only in a closure."""
    if is_function_view(view_class):
        return _closure(inspect.unwrap(handler)).get("func", handler)
    return handler


def layers(function: Any) -> Iterator[Any]:
    """A function and all that its decorators wrapped, outermost first."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def is_atomic_wrapper(function: Any) -> bool:
    """`@atomic` leaves no mark but its closure, also when `method_decorator` applies it."""
    closure = _closure(function)
    return any(
        decorator is transaction.atomic or isinstance(decorator, transaction.Atomic)
        for decorator in (closure.get("self"), *closure.get("decorators", ()))
    )


def _closure(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


class _EveryAlias(set[str]):
    """Tells Django to skip every alias, and still collects the user's own exemptions."""

    def __contains__(self, alias: object) -> bool:
        return True


def take_over_atomic_requests(view: Any) -> None:
    view._non_atomic_requests = _EveryAlias(getattr(view, "_non_atomic_requests", ()))


def atomic_request_aliases(view: Any) -> list[str]:
    """The aliases on which the project wants a transaction around this view."""
    exempt = tuple(getattr(view, "_non_atomic_requests", ()))
    return [
        alias
        for alias, options in connections.settings.items()
        if options["ATOMIC_REQUESTS"] and alias not in exempt
    ]


# Transactions


def open_blocks(connection: Any) -> list[transaction.Atomic]:
    """The open `atomic()` blocks, less those that a TestCase wraps around a whole test."""
    return [block for block in connection.atomic_blocks if not block._from_testcase]


def when_committed(alias: str, callback: Callable[[], object]) -> None:
    """Like `on_commit`, but ahead of hooks that may raise, and at once inside a TestCase."""
    connection: Any = connections[alias]
    if not connection.atomic_blocks or connection.atomic_blocks[0]._from_testcase:
        callback()
    else:
        connection.run_on_commit.insert(0, (set(connection.savepoint_ids), callback, False))


def wrap_commit_hooks(connection: Any, wrap: Callable[[Any, bool], Callable[[], None]]) -> None:
    """Replace each pending hook by `wrap(hook, robust)`. Django offers no way to reach them."""
    connection.run_on_commit[:] = [
        (savepoints, wrap(hook, robust), robust)
        for savepoints, hook, robust in connection.run_on_commit
    ]


_HOOK_RUNNERS = (
    BaseDatabaseWrapper.on_commit.__code__,
    BaseDatabaseWrapper.run_and_clear_commit_hooks.__code__,
)


def raised_by_commit_hook(error: BaseException) -> bool:
    """Only the traceback tells a hook's error from that of the block or of its COMMIT."""
    return any(frame.f_code in _HOOK_RUNNERS for frame, _ in traceback.walk_tb(error.__traceback__))


class RollbackWatch:
    """Tells a deliberate `set_rollback(True)` from a transaction doomed by a swallowed error.

    Both set one flag. `rollback_exc` cannot decide: it outlives errors that were handled, and
    `atomic(savepoint=False)`, which the ORM uses for deletes and bulk writes, does not set it.
    """

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.deliberate = False

    def __enter__(self) -> Self:
        self._depth = self._savepoints()
        self._set_rollback = self.connection.set_rollback
        self.connection.set_rollback = self._record
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.connection.set_rollback = self._set_rollback

    def _record(self, rollback: bool) -> None:
        # DRF's exception handler calls it too, for an error in a view that the handler called.
        by_drf = (
            sys.exception() and sys._getframe(1).f_globals["__name__"] == "rest_framework.views"
        )
        if self._savepoints() == self._depth and not by_drf:
            self.deliberate = rollback and (self.deliberate or not is_doomed(self.connection))
        self._set_rollback(rollback)

    def _savepoints(self) -> int:
        return sum(name is not None for name in self.connection.savepoint_ids)


_PQTRANS_INTRANS = 2


def is_doomed(connection: Any) -> bool:
    """An error in raw SQL sets no flag, yet PostgreSQL answers the COMMIT with a rollback."""
    return connection.needs_rollback or (
        connection.vendor == "postgresql"
        and connection.connection.info.transaction_status > _PQTRANS_INTRANS
    )


# Queries


def delete_rows(queryset: Any) -> int:
    """One DELETE with the queryset's conditions.

    If anything listens to the deletion signals, `delete()` selects first and then deletes by
    primary key, which would take a record that had changed in between.
    """
    return queryset._raw_delete(queryset.db)


_reading_own_writes = ContextVar("reading_own_writes", default=False)


class _OwnWritesRouter:
    @staticmethod
    def db_for_read(model: Any, **hints: Any) -> str | None:
        return router.db_for_write(model, **hints) if _reading_own_writes.get() else None


@contextmanager
def reading_own_writes() -> Iterator[None]:
    """Send this context's reads to the write database, whatever code makes them."""
    if router.routers and _OwnWritesRouter not in router.routers:
        router.routers = [_OwnWritesRouter, *router.routers]
    token = _reading_own_writes.set(True)
    try:
        yield
    finally:
        _reading_own_writes.reset(token)
