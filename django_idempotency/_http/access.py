"""Whether a caller may still see a stored response, as the view itself would decide."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist
from django.db import Error, connections, router, transaction

from .._engine.attempt import Origin, OutOfReach
from .._engine.rows import Row
from .adapter import Adapter
from .threads import awaited

_FRAMEWORKS = ("rest_framework.", "adrf.", "django.views.")
_LOOK_UPS = ("get_object", "aget_object")
# DRF asserts when a view has no queryset.
_UNFINDABLE = (ObjectDoesNotExist, MultipleObjectsReturned, AssertionError)

_reading_own_writes = ContextVar("reading_own_writes", default=False)


def is_projects_own(method: Any) -> bool:
    return method is not None and not str(method.__module__).startswith(_FRAMEWORKS)


class ViewOrigin(Origin):
    """Answers the engine's questions about a request by asking its view."""

    def __init__(self, adapter: Adapter, alias: str) -> None:
        self._adapter = adapter
        self._alias = alias
        # A copy from before the handler, if a replay would look the view's object up.
        self._fresh_view: Any = None
        self._is_hidden: bool | None = None

    def authorise(self, row: Row) -> None:
        """Raise the view's own error if the caller may not have this record, or `OutOfReach`."""
        adapter = self._adapter
        view = adapter.view
        if hasattr(view, "authorize_replay"):
            with _fresh_reads(view, self._alias):
                awaited(view.authorize_replay(adapter.request))
        elif adapter.looks_up_object() and not row.object_hidden:
            try:
                _look_for_object(view, self._alias)
            except Exception as error:
                if adapter.is_not_found(error):
                    raise OutOfReach from error
                raise

    def before_handler(self) -> None:
        adapter = self._adapter
        if adapter.looks_up_object() and not hasattr(adapter.view, "authorize_replay"):
            self._fresh_view = adapter.copy_of_view()

    def after_handler(self) -> None:
        """Look now, before the view clears what its queryset needs, such as the current tenant."""
        with suppress(Error):  # The mode then asks again.
            self._is_hidden = self.is_object_hidden()

    def is_object_hidden(self) -> bool:
        if self._is_hidden is not None:
            return self._is_hidden
        if self._fresh_view is None:
            return False
        self._adapter.bring_up_to_date(self._fresh_view)
        try:
            _look_for_object(self._fresh_view, self._alias)
        except Error:
            raise
        except Exception as error:
            # Any other surprise keeps the check on.
            return self._adapter.is_client_error(error) or isinstance(error, _UNFINDABLE)
        return False

    def as_failure(self, error: Exception) -> Exception:
        return self._adapter.as_failure(error)


def _look_for_object(view: Any, alias: str) -> None:
    with _fresh_reads(view, alias) as aliases:
        for name in _look_ups_of(view):
            awaited(getattr(view, name)())
        for each in aliases:
            transaction.set_rollback(True, each)  # A get_object that creates would undo a DELETE.


def _look_ups_of(view: Any) -> list[str]:
    """An adrf view has two, and a project may have put its check in either."""
    overridden = [name for name in _LOOK_UPS if is_projects_own(getattr(view, name, None))]
    if overridden:
        return overridden
    handler = getattr(view, view.request.method.lower(), None)
    if iscoroutinefunction(handler) and hasattr(view, "aget_object"):
        return ["aget_object"]
    return ["get_object"]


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
