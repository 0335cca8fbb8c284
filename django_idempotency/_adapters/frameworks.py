"""Picks the adapter for a handler's call. Each framework has a line in both functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured

from .._text import dotted_name
from .django import views as django
from .drf import views as drf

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


def work_class(view: Any) -> type[ViewWork]:
    # These import the models, so they wait for a request.
    if drf.is_drf_view(type(view)):
        from .drf.work import DrfWork

        return DrfWork
    from .django.work import DjangoWork

    return DjangoWork
