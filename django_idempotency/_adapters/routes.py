"""The project's views, as far as they can be known without a request."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from django.urls import URLResolver, get_resolver

from .classes import is_protected_class
from .marks import MARKS, ROUTE_POLICY, FunctionView, handler_marks, handler_names, is_users_own
from .wrappers import written_handler

# What `protect` leaves on a route's callback: that it was excluded, or the DRF view inside it.
EXCLUDED = "_idempotency_excluded"
INNER_VIEW = "_idempotency_inner_view"


@dataclass(frozen=True)
class Route:
    path: str = ""
    namespaces: tuple[str, ...] = ()
    app_names: tuple[str, ...] = ()
    url_name: str = ""
    callback: Any = None

    @property
    def name(self) -> str:
        return ":".join((*self.namespaces, self.url_name))

    @property
    def view(self) -> Any:
        """The callback, or the view that `protect` found in a wrapper that hides it."""
        callback = self.callback
        return callback if view_class(callback) else getattr(callback, INNER_VIEW, callback)

    def below(self, pattern: Any) -> Route:
        path = self.path + str(pattern.pattern).removeprefix("^")
        if not isinstance(pattern, URLResolver):
            name = pattern.name or ""
            return Route(path, self.namespaces, self.app_names, name, pattern.callback)
        if not pattern.namespace:
            return Route(path, self.namespaces, self.app_names)
        app_names = (*self.app_names, pattern.app_name or "")
        return Route(path, (*self.namespaces, pattern.namespace), app_names)


ROOT = Route()


def routes_in(patterns: Iterable[Any], parent: Route = ROOT) -> Iterator[Route]:
    for pattern in patterns:
        if isinstance(pattern, URLResolver):
            yield from routes_in(pattern.url_patterns, parent.below(pattern))
        elif getattr(pattern, "callback", None):
            yield parent.below(pattern)


def routed_views() -> Iterator[Any]:
    return (route.view for route in routes_in(get_resolver().url_patterns))


def is_protected(view: Any, method: str) -> bool:
    """Whether the mixin, a decorator or `protect` stands before this method's handler."""
    if isinstance(view, FunctionView):
        return bool(handler_marks(view, method))
    is_whole = is_protected_class(type(view)) or hasattr(view, ROUTE_POLICY)
    return (is_whole or bool(handler_marks(view, method))) and serves(view, method)


def lone_handlers(view: Any, method: str) -> list[Any]:
    """The methods that a request passes through, if only a decorator on one of them protects it."""
    cls = type(view)
    if isinstance(view, FunctionView) or is_protected_class(cls) or not handler_marks(view, method):
        return []
    return [written_handler(cls, getattr(cls, name, None)) for name in handler_names(view, method)]


def runs_outside_protection(view: Any, method: str) -> bool:
    """Whether a method of the project's comes before the decorated one, which it may never call."""
    unmarked = takewhile(lambda handler: not hasattr(handler, MARKS), lone_handlers(view, method))
    return any(map(is_users_own, unmarked))


def serves(view: Any, method: str) -> bool:
    """For an instance of a view class."""
    handler = handler_names(view, method)[0]
    return method.lower() in view.http_method_names and hasattr(view, handler)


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
