"""The project's URL patterns: which write methods they have, and `protect`."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import update_wrapper
from inspect import isfunction, unwrap
from typing import Any, NamedTuple, TypeVar

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.urls import URLResolver, get_resolver
from django.views import View

from .._http.policy import WRITE_METHODS, Policy
from . import classes, tables
from .copies import Copier
from .tables import Table
from .wrappers import MARKS, closure, layers

# Unbound, since mypy takes a list of both views and includes for a list of objects.
_Pattern = TypeVar("_Pattern")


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
    def is_excluded(self) -> bool:
        return isinstance(self.callback, _Callback) and self.callback.is_excluded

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


class Write(NamedTuple):
    """One write method of a route, in any framework."""

    method: str
    table: Table
    # What is routed, or a ninja operation's function.
    callback: Any
    operation: Any = None

    @property
    def source(self) -> Any:
        """The function or class that the project wrote."""
        return self.table.cls or unwrap(self.callback)


def operations(callback: Any) -> list[Any]:
    """Those of a ninja route, whose view is a closure over the object that has them."""
    *_, view = layers(callback)
    owner = closure(view).get("self") if tables.is_ninja_route(callback) else None
    return getattr(owner, "operations", [])


def writes(callback: Any) -> Iterator[Write]:
    if tables.is_ninja_route(callback):
        for operation in operations(callback):
            function = operation.view_func
            for method in sorted(WRITE_METHODS.intersection(operation.methods)):
                yield Write(method, tables.table_of(function), function, operation)
        return
    table = tables.table_of(callback)
    for method in sorted(WRITE_METHODS):
        if _serves(table, method) if table.cls else _may_serve(callback, method):
            yield Write(method, table, callback)


def project_writes() -> Iterator[tuple[Route, Write]]:
    """All but those of Django's admin and of ninja's own documentation."""
    seen: Counter[str] = Counter()
    for route in routes_in(get_resolver().url_patterns):
        if "admin" in route.app_names or _is_ninjas_page(route.callback):
            continue
        found = list(writes(route.callback))
        if found and found[0].operation:
            # A path has one route for each of its operations, in their order and with their names.
            of_path = operations(route.callback)
            named = of_path[seen[route.path] % len(of_path)]
            seen[route.path] += 1
            found = [write for write in found if write.operation is named]
        yield from ((route, write) for write in found)


def _serves(table: Table, method: str) -> bool:
    allowed = table.initkwargs.get("http_method_names", table.cls.http_method_names)
    # A property would need a request, and may allow any.
    is_allowed = isinstance(allowed, property) or method.lower() in allowed
    return is_allowed and hasattr(table.cls, table.handler_names(method)[0])


def _may_serve(function: Any, method: str) -> bool:
    """A function takes every method, unless `require_http_methods` holds a list of them."""
    return all(
        method in closure(layer).get("request_method_list", [method])
        for layer in layers(function)
        if isfunction(layer) and layer.__globals__["__name__"] == "django.views.decorators.http"
    )


def _is_ninjas_page(callback: Any) -> bool:
    functions = (getattr(layer, "func", layer) for layer in layers(callback))
    return any(getattr(each, "__module__", "") == "ninja.openapi.views" for each in functions)


def protect(
    urlpatterns: Iterable[_Pattern], policy: Policy, *, exclude: Iterable[str] = ()
) -> list[_Pattern]:
    """A copy of the patterns, in which writes to DRF views have this policy.

    A view's own policy or exemption stands. `exclude` holds `namespace:name`s, with wildcards.
    """
    if not isinstance(policy, Policy):
        raise TypeError(f"protect() takes a Policy, not {policy!r}.")
    if isinstance(exclude, str):
        raise TypeError(f"exclude takes a list of names: exclude=[{exclude!r}].")
    urlpatterns, exclude = list(urlpatterns), list(exclude)
    names = [route.name for route in routes_in(urlpatterns)]
    for wanted in exclude:
        if not any(fnmatchcase(name, wanted) for name in names):
            raise ImproperlyConfigured(
                f"exclude has {wanted!r}, which matches no route in these patterns. Write it as "
                "namespace:name, with only the namespaces that are inside the patterns."
            )

    def callback_for(route: Route) -> Any:
        if isinstance(route.callback, _Callback):
            return route.callback  # An inner `protect` has decided.
        if any(fnmatchcase(route.name, wanted) for wanted in exclude):
            return _Callback(route.callback, route.callback)
        return _protected(route, policy)

    return _rerouted(urlpatterns, callback_for, ROOT)


def _rerouted(patterns: Iterable[Any], callback_for: Callable[[Route], Any], parent: Route) -> Any:
    result = []
    for pattern in patterns:
        route, made = parent.below(pattern), copy.copy(pattern)
        if isinstance(pattern, URLResolver):
            # Anew, so that it shares no cache with the original.
            arguments = (made.default_kwargs, made.app_name, made.namespace)
            URLResolver.__init__(made, made.pattern, made.urlconf_name, *arguments)
            made.url_patterns = _rerouted(pattern.url_patterns, callback_for, route)
            is_changed = made.url_patterns != list(pattern.url_patterns)
        else:
            made.callback = callback_for(route)
            is_changed = made.callback is not pattern.callback
        result.append(made if is_changed else pattern)
    return result


def _protected(route: Route, policy: Policy) -> Any:
    def table_for(cls: type, *arguments: Any) -> Table | None:
        is_decided = hasattr(cls, MARKS)
        return None if is_decided else tables.class_table(cls, *arguments, route_policy=policy)

    original, copier = route.callback, Copier(table_for)
    if hasattr(original, MARKS):  # A decorated function, whatever it calls.
        return original
    view, cls = copier.copy(original), getattr(original, "cls", None)
    if view is original:
        if isinstance(cls, type) and issubclass(cls, View) and not hasattr(cls, MARKS):
            raise ImproperlyConfigured(
                f"protect() cannot get inside a wrapper of {cls.__name__}, at {route.path!r}. "
                "Put @idempotent on the view's class, or name the route and exclude it."
            )
        return original
    callback = classes.with_table(_Callback(original, view), copier.tables[0])
    # A wrapper without `wraps` hides the view from schemas, and must go on doing so.
    return classes.describe(callback, copier.tables[0]) if cls else callback


class _Callback:
    """Equal to the view that it replaces, so that `reverse(view)` still finds the route."""

    def __init__(self, original: Any, view: Any) -> None:
        update_wrapper(self, view)
        self.is_excluded = view is original
        self._original, self._view = original, view
        if iscoroutinefunction(original):
            markcoroutinefunction(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._view(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # A view that is an object may have `csrf_exempt` and the like on its class.
        return getattr(vars(self).get("_original"), name)

    def __eq__(self, other: object) -> bool:
        return self._original == other

    def __hash__(self) -> int:
        return hash(self._original)
