"""Whether the caller may still see a stored response."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from django.core.exceptions import MultipleObjectsReturned, ObjectDoesNotExist, PermissionDenied
from django.db import Error, connections
from django.http import Http404
from rest_framework.exceptions import APIException
from rest_framework.generics import GenericAPIView

from ..._db.routing import reading_own_writes
from ..._db.transactions import Block


def authorise_replay(view: Any, alias: str, *, hidden: bool) -> None:
    if hasattr(view, "authorize_replay"):
        with _fresh_reads(view, alias):
            view.authorize_replay(view.request)
    elif _is_detail_route(view) and not hidden:
        _look_for_object(view, alias)


def object_view(view: Any) -> Any:
    """A copy to ask after the handler, as fresh as a replay's view. None if not needed."""
    if hasattr(view, "authorize_replay") or not _is_detail_route(view):
        return None
    fresh = copy.copy(view)
    fresh.request, fresh.kwargs = copy.copy(view.request), dict(view.kwargs)
    return fresh


def object_is_hidden(
    view: Any, request: Any, alias: str, client_errors: tuple[type[Exception], ...]
) -> bool:
    # The body can be parsed only once. Take that from the handler, but nothing that it added.
    own = vars(view.request)
    own.update({name: value for name, value in vars(request).items() if name in own})
    try:
        _look_for_object(view, alias)
    except Error:
        raise
    except Exception as error:
        # DRF asserts when a view has no queryset. Any other surprise keeps the check on.
        unfindable = (ObjectDoesNotExist, MultipleObjectsReturned, AssertionError)
        return is_4xx(error) or isinstance(error, unfindable + client_errors)
    return False


def _look_for_object(view: Any, alias: str) -> None:
    with _fresh_reads(view, alias) as blocks:
        view.get_object()
        for block in blocks:
            block.rollback()  # A get_object that creates would undo a DELETE.


def is_4xx(error: Exception) -> bool:
    if isinstance(error, APIException):
        return 400 <= error.status_code < 500
    return isinstance(error, Http404 | PermissionDenied)


def _is_detail_route(view: Any) -> bool:
    return isinstance(view, GenericAPIView) and (
        (view.lookup_url_kwarg or view.lookup_field) in view.kwargs
        or getattr(view, "detail", None) is True
    )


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
