"""Recognises the calls of Django's own views."""

from collections.abc import Callable
from functools import partial
from typing import Any

from django.http import HttpRequest
from django.views import View

from ..drf.views import is_drf_view
from ..marks import FunctionView
from ..wrappers import layers
from .placement import require_checks_outside


def view_and_request(handler: Callable[..., Any], *candidates: object) -> tuple[Any, Any] | None:
    request = next((each for each in candidates if isinstance(each, HttpRequest)), None)
    if request is None:
        return None
    view = _instance(handler, candidates[0])
    # Before `dispatch` has run, neither have the view's own checks.
    if view is not None and (is_drf_view(type(view)) or handler.__name__ in ("setup", "dispatch")):
        return None
    require_checks_outside(handler)
    return view or FunctionView(handler), request


def _instance(handler: Callable[..., Any], first_argument: object) -> View | None:
    """`method_decorator` passes no `self`: it decorates a partial of the bound method."""
    methods = (layer.func if isinstance(layer, partial) else layer for layer in layers(handler))
    owners = (first_argument, *(getattr(method, "__self__", None) for method in methods))
    return next((owner for owner in owners if isinstance(owner, View)), None)
