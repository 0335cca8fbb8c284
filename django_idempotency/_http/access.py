"""Whether a caller may still see a stored response, as the view itself would decide."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist
from django.db import Error, connections, router, transaction

from .threads import awaited

_FRAMEWORKS = ("rest_framework.", "adrf.", "django.views.")
# DRF asserts when a view has no queryset.
_UNFINDABLE = (ObjectDoesNotExist, MultipleObjectsReturned, AssertionError)

_reading_own_writes = ContextVar("reading_own_writes", default=False)


def is_projects_own(method: Any) -> bool:
    return method is not None and not str(method.__module__).startswith(_FRAMEWORKS)


def authorize_replay(view: Any, request: Any, alias: str) -> None:
    with _fresh_reads(view, alias):
        awaited(view.authorize_replay(request))


def look_for_object(view: Any, alias: str) -> None:
    # An adrf view has two look-ups, and a project may have put its check in either.
    is_async = iscoroutinefunction(getattr(view, view.request.method.lower(), None))
    usual = "aget_object" if is_async and hasattr(view, "aget_object") else "get_object"
    own = [n for n in ("get_object", "aget_object") if is_projects_own(getattr(view, n, None))]
    with _fresh_reads(view, alias) as aliases:
        for name in own or [usual]:
            awaited(getattr(view, name)())
        for each in aliases:
            transaction.set_rollback(True, each)  # A get_object that creates would undo a DELETE.


def is_object_hidden(view: Any, alias: str, denies_access: Callable[[Exception], bool]) -> bool:
    try:
        look_for_object(view, alias)
    except Error:
        raise
    except Exception as error:
        # Any other surprise keeps the check on.
        return denies_access(error) or isinstance(error, _UNFINDABLE)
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
