"""The project's views, as far as they can be known without a request."""

from collections.abc import Iterator
from typing import Any

from django.urls import URLResolver, get_resolver

from .classes import is_protected_class
from .marks import FunctionView, handler_marks, handler_names


def routed_views(resolver: URLResolver | None = None) -> Iterator[Any]:
    for pattern in (resolver or get_resolver()).url_patterns:
        if isinstance(pattern, URLResolver):
            yield from routed_views(pattern)
        elif callback := getattr(pattern, "callback", None):
            yield callback


def is_protected(view: Any, method: str) -> bool:
    """Whether the mixin or a decorator stands before this method's handler."""
    if isinstance(view, FunctionView):
        return bool(handler_marks(view, method))
    return (
        method.lower() in view.http_method_names
        and hasattr(view, handler_names(view, method)[0])
        and (is_protected_class(type(view)) or bool(handler_marks(view, method)))
    )


def view_class(callback: Any) -> type | None:
    """DRF's viewsets leave only `cls` on the routed function, and Django only `view_class`."""
    return getattr(callback, "cls", None) or getattr(callback, "view_class", None)


def stand_in(callback: Any) -> Any:
    """An instance of the view with its route's settings, made without running its __init__."""
    if (cls := view_class(callback)) is None:
        return FunctionView(callback)
    view: Any = object.__new__(cls)
    vars(view).update(getattr(callback, "initkwargs", getattr(callback, "view_initkwargs", {})))
    view.action_map = getattr(callback, "actions", {})
    return view
