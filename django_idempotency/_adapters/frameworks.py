"""Picks the adapter for a handler's call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured

from .._http.atomic_requests import adopted_request_blocks, request_blocks
from .._text import dotted_name
from .django import views as django
from .drf import views as drf
from .marks import FunctionView
from .ninja.routes import is_routed_to_ninja
from .ninja.views import OperationView

if TYPE_CHECKING:
    from .._http.work import ViewWork


def view_and_request(handler: Callable[..., Any], *candidates: object) -> tuple[Any, Any]:
    """The view that a decorated handler serves, from the arguments that may be its request."""
    found = drf.view_and_request(*candidates) or django.view_and_request(handler, *candidates)
    if found is None:
        raise ImproperlyConfigured(
            f"{dotted_name(handler)} is not called with a request that has passed its view's "
            "checks, so it cannot be made idempotent. Decorate the view's class, or a handler "
            "such as post or create."
        )
    return found


def opens_own_blocks(request: Any) -> bool:
    """Ninja routes a view of its own making, which cannot take ATOMIC_REQUESTS over from Django."""
    return not is_routed_to_ninja(request)


def function_blocks(view: FunctionView, request: Any) -> AbstractContextManager[None]:
    """The transactions of ATOMIC_REQUESTS, for a decorated function."""
    if isinstance(view, OperationView):
        return adopted_request_blocks(request, view.is_served_by)
    return request_blocks(view.function, request) if opens_own_blocks(request) else nullcontext()


def work_class(view: Any, request: Any) -> type[ViewWork]:
    # These import the models, so they wait for a request.
    if drf.is_drf_view(type(view)):
        from .drf.work import DrfWork

        return DrfWork
    if isinstance(view, OperationView):
        from .ninja.work import NinjaWork

        return NinjaWork
    if isinstance(view, FunctionView) and is_routed_to_ninja(request):
        from .ninja.work import CalledWork

        return CalledWork
    from .django.work import DjangoWork

    return DjangoWork
