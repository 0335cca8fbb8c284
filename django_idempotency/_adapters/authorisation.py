"""Whether the caller may still see a stored response, for views that look up an object."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist, PermissionDenied
from django.db import Error, connections
from django.http import Http404, HttpResponseBase

from .._db.routing import reading_own_writes
from .._db.rows import Row
from .._db.transactions import Block
from .._http.threads import awaited
from .._http.work import ViewWork
from .marks import is_users_own

_LOOK_UPS = ("get_object", "aget_object")
# DRF asserts when a view has no queryset.
_UNFINDABLE = (ObjectDoesNotExist, MultipleObjectsReturned, AssertionError)


class AuthorisingWork(ViewWork):
    """A replay calls the view's `authorize_replay`, or else a detail view's `get_object`."""

    # A copy to ask after the handler, as fresh as a replay's view. None if not needed.
    unused_view: Any = None

    @abstractmethod
    def is_detail_route(self) -> bool: ...

    def copy_view(self) -> Any:
        fresh = copy.copy(self.view)
        fresh.kwargs = dict(self.view.kwargs)
        return fresh

    def call_handler(self) -> HttpResponseBase:
        if not hasattr(self.view, "authorize_replay") and self.is_detail_route():
            self.unused_view = self.copy_view()
        return super().call_handler()

    def authorise(self, row: Row) -> None:
        if hasattr(self.view, "authorize_replay"):
            with _fresh_reads(self.view, self.alias):
                awaited(self.view.authorize_replay(self.request))
        elif self.is_detail_route() and not row.object_hidden:
            _look_for_object(self.view, self.alias)

    def object_is_hidden(self) -> bool:
        if self.unused_view is None:
            return False
        try:
            _look_for_object(self.unused_view, self.alias)
        except Error:
            raise
        except Exception as error:
            # Any other surprise keeps the check on.
            return self.denies_access(error) or isinstance(error, _UNFINDABLE)
        return False

    def denies_access(self, error: Exception) -> bool:
        return isinstance(error, (Http404, PermissionDenied, *self.policy.client_errors))


def _look_for_object(view: Any, alias: str) -> None:
    with _fresh_reads(view, alias) as blocks:
        for look_up in _look_ups(view):
            awaited(look_up())
        for block in blocks:
            block.rollback()  # A get_object that creates would undo a DELETE.


def _look_ups(view: Any) -> list[Callable[[], Any]]:
    """An adrf view has two, and a project may have put its check in either."""
    is_async = iscoroutinefunction(getattr(view, view.request.method.lower(), None))
    usual = "aget_object" if is_async and hasattr(view, "aget_object") else "get_object"
    own = [name for name in _LOOK_UPS if is_users_own(getattr(view, name, None))]
    return [getattr(view, name) for name in own or [usual]]


@contextmanager
def _fresh_reads(view: Any, alias: str) -> Iterator[list[Block]]:
    """On the write database, and in a transaction, since the view may `select_for_update`."""
    with reading_own_writes(), ExitStack() as stack:
        aliases = {alias}
        if len(connections.settings) > 1:
            # Only a hint: `get_object` meets the same error, if it matters.
            with suppress(Exception):
                aliases.add(view.get_queryset().db)
        yield [stack.enter_context(Block(each)) for each in aliases]
