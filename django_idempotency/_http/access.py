"""Whether a caller may still see a stored response, as the view itself would decide."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist
from django.db import Error, connections, router, transaction

from .._engine.attempt import OutOfReach
from .._engine.rows import Row
from .adapter import Adapter
from .threads import awaited

_FRAMEWORKS = ("rest_framework.", "adrf.", "django.views.")
# DRF asserts when a view has no queryset.
_UNFINDABLE = (ObjectDoesNotExist, MultipleObjectsReturned, AssertionError)

_reading_own_writes = ContextVar("reading_own_writes", default=False)


def is_projects_own(method: Any) -> bool:
    return method is not None and not str(method.__module__).startswith(_FRAMEWORKS)


def authorise(adapter: Adapter, alias: str, row: Row) -> None:
    """Raise the view's own error if the caller may not have this record, or `OutOfReach`."""
    view = adapter.view
    if hasattr(view, "authorize_replay"):
        with _fresh_reads(view, alias):
            awaited(view.authorize_replay(adapter.request))
    elif adapter.looks_up_object() and not row.object_hidden:
        try:
            _look_for_object(view, alias)
        except Exception as error:
            if adapter.is_not_found(error):
                raise OutOfReach from error
            raise


def hidden_object_test(adapter: Adapter, alias: str) -> Callable[[], bool]:
    """Made before the handler, to tell afterwards whether that has put its object out of reach."""
    if hasattr(adapter.view, "authorize_replay") or not adapter.looks_up_object():
        return lambda: False
    return partial(_is_object_hidden, adapter, adapter.copy_of_view(), alias)


def _look_for_object(view: Any, alias: str) -> None:
    # An adrf view has two look-ups, and a project may have put its check in either.
    is_async = iscoroutinefunction(getattr(view, view.request.method.lower(), None))
    usual = "aget_object" if is_async and hasattr(view, "aget_object") else "get_object"
    own = [n for n in ("get_object", "aget_object") if is_projects_own(getattr(view, n, None))]
    with _fresh_reads(view, alias) as aliases:
        for name in own or [usual]:
            awaited(getattr(view, name)())
        for each in aliases:
            transaction.set_rollback(True, each)  # A get_object that creates would undo a DELETE.


def _is_object_hidden(adapter: Adapter, fresh_view: Any, alias: str) -> bool:
    adapter.bring_up_to_date(fresh_view)
    try:
        _look_for_object(fresh_view, alias)
    except Error:
        raise
    except Exception as error:
        # Any other surprise keeps the check on.
        return adapter.is_client_error(error) or isinstance(error, _UNFINDABLE)
    return False


@contextmanager
def _fresh_reads(view: Any, alias: str) -> Iterator[set[str]]:
    """On the write database, and in a transaction, since the view may `select_for_update`."""
    with ExitStack() as stack:
        stack.callback(_reading_own_writes.reset, _reading_own_writes.set(True))
        aliases = {alias}
        if len(connections.settings) > 1:
            # Only a hint: `get_object` meets the same error, if it matters.
            with suppress(Exception):
                aliases.add(view.get_queryset().db)
        for each in aliases:
            stack.enter_context(transaction.atomic(each))
        yield aliases


class _OwnWritesRouter:
    """Keeps a check from asking a replica, which may not have the operation's writes yet."""

    @staticmethod
    def db_for_read(model: Any, **hints: Any) -> str | None:
        return router.db_for_write(model, **hints) if _reading_own_writes.get() else None


def install_router(*, setting: str = "DATABASE_ROUTERS", **kwargs: Any) -> None:
    """At start-up, and when a test changes the routers. A project without any needs none.

    Only a router reaches the reads that a project's own permissions make.
    """
    if setting == "DATABASE_ROUTERS" and router.routers:
        router.routers = [_OwnWritesRouter, *router.routers]
