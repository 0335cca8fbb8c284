"""The project's URL patterns: which write methods they have, and `protect`."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import update_wrapper
from inspect import isfunction, unwrap
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.urls import URLPattern, URLResolver, get_resolver
from django.views import View

from .._http.policy import WRITE_METHODS, Policy
from . import classes, tables
from .copies import Copier
from .tables import Table
from .wrappers import MARKS, closure, layers

if TYPE_CHECKING:
    from ninja.operation import Operation

# It has no bound, since mypy takes a list of both views and includes for a list of objects.
_Pattern = TypeVar("_Pattern")


@dataclass(frozen=True)
class Route:
    """A URL pattern, with what the `include()`s above it add to its path and its name."""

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

    def below(self, pattern: URLPattern | URLResolver) -> Route:
        """The route of a pattern that this one includes."""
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
    # The routed function, or under ninja the operation's function.
    callback: Any
    operation: Operation | None = None

    @property
    def source(self) -> Any:
        """The function or class that the project wrote."""
        return self.table.cls or unwrap(self.callback)


def operations(callback: object) -> list[Operation]:
    """The operations of a ninja route. Any other route has none."""
    if not tables.is_ninja_route(callback):
        return []
    # Ninja's view is a closure over the `PathView` that has the operations.
    view = list(layers(callback))[-1]
    path_view = closure(view).get("self")
    return getattr(path_view, "operations", [])


def writes(callback: object) -> Iterator[Write]:
    """Each write method that a routed function serves."""
    if tables.is_ninja_route(callback):
        for operation in operations(callback):
            function = operation.view_func
            for method in sorted(WRITE_METHODS.intersection(operation.methods)):
                yield Write(method, tables.table_of(function), function, operation)
        return
    table = tables.table_of(callback)
    for method in sorted(WRITE_METHODS):
        if table.cls:
            is_served = _class_serves(table, method)
        else:
            is_served = _function_serves(callback, method)
        if is_served:
            yield Write(method, table, callback)


def project_writes() -> Iterator[tuple[Route, Write]]:
    """The project's writes, apart from Django's admin and ninja's own documentation."""
    seen: Counter[str] = Counter()
    for route in routes_in(get_resolver().url_patterns):
        if "admin" in route.app_names or _is_ninjas_page(route.callback):
            continue
        found = list(writes(route.callback))
        if found and found[0].operation:
            # Ninja routes a path once for each of its operations, in their order.
            path_operations = operations(route.callback)
            operation = path_operations[seen[route.path] % len(path_operations)]
            seen[route.path] += 1
            found = [write for write in found if write.operation is operation]
        for write in found:
            yield route, write


def _class_serves(table: Table, method: str) -> bool:
    allowed = table.initkwargs.get("http_method_names", table.cls.http_method_names)
    # A property would need a request, and may allow any.
    is_allowed = isinstance(allowed, property) or method.lower() in allowed
    return is_allowed and hasattr(table.cls, table.handler_names(method)[0])


def _function_serves(function: object, method: str) -> bool:
    """A function takes every method, unless `require_http_methods` holds a list of them."""
    for layer in layers(function):
        if isfunction(layer) and layer.__globals__["__name__"] == "django.views.decorators.http":
            allowed = closure(layer).get("request_method_list")
            if allowed is not None and method not in allowed:
                return False
    return True


def _is_ninjas_page(callback: object) -> bool:
    functions = (getattr(layer, "func", layer) for layer in layers(callback))
    return any(getattr(each, "__module__", "") == "ninja.openapi.views" for each in functions)


def protect(
    urlpatterns: Iterable[_Pattern], policy: Policy, *, exclude: Iterable[str] = ()
) -> list[_Pattern]:
    """Give a policy to the writes of every DRF view in these URL patterns.

    A view's own policy or exemption stands. Django's views and ninja's are left alone.

    Args:
        urlpatterns: The patterns. Their `include()`s and routers are followed.
        policy: The policy of each write that has none.
        exclude: The routes to exempt, as `namespace:name` with `fnmatch` wildcards. Namespaces
            count from these patterns.

    Returns:
        New patterns, to use in place of the given ones. No pattern or view class is changed.

    Raises:
        TypeError: `policy` is not a `Policy`, or `exclude` is a single string.
        ImproperlyConfigured: An entry of `exclude` matches no route, or a decorator keeps its view
            out of reach.
    """
    if not isinstance(policy, Policy):
        raise TypeError(f"protect() takes a Policy, not {policy!r}.")
    if isinstance(exclude, str):
        raise TypeError(f"exclude takes a list of names: exclude=[{exclude!r}].")
    urlpatterns = list(urlpatterns)
    exclude = list(exclude)
    names = [route.name for route in routes_in(urlpatterns)]
    for excluded in exclude:
        if not any(fnmatchcase(name, excluded) for name in names):
            raise ImproperlyConfigured(
                f"exclude has {excluded!r}, which matches no route in these patterns. Write it as "
                "namespace:name, with only the namespaces that are inside the patterns."
            )

    def callback_for(route: Route) -> Any:
        if isinstance(route.callback, _Callback):
            return route.callback  # An inner `protect` has decided.
        if any(fnmatchcase(route.name, excluded) for excluded in exclude):
            return _Callback(original=route.callback, view=route.callback)
        return _protected(route, policy)

    return _rerouted(urlpatterns, callback_for, ROOT)


def _rerouted(
    patterns: Iterable[Any], callback_for: Callable[[Route], Any], parent: Route
) -> list[Any]:
    """The patterns with new callbacks. A pattern is replaced by a copy only if it changes."""
    result = []
    for pattern in patterns:
        route = parent.below(pattern)
        clone = copy.copy(pattern)
        if isinstance(pattern, URLResolver):
            # Initialise the copy again, so that it shares no cache with the original.
            URLResolver.__init__(
                clone,
                pattern.pattern,
                pattern.urlconf_name,
                pattern.default_kwargs,
                pattern.app_name,
                pattern.namespace,
            )
            clone.url_patterns = _rerouted(pattern.url_patterns, callback_for, route)
            is_changed = clone.url_patterns != list(pattern.url_patterns)
        else:
            clone.callback = callback_for(route)
            is_changed = clone.callback is not pattern.callback
        result.append(clone if is_changed else pattern)
    return result


def _protected(route: Route, policy: Policy) -> Any:
    """The route's callback with this policy, or as it is if `protect` does not apply to it."""

    def table_for(
        cls: type, actions: Mapping[str, str] | None, initkwargs: Mapping[str, Any]
    ) -> Table | None:
        if hasattr(cls, MARKS):  # The class has its own policy, or is exempt.
            return None
        return tables.class_table(cls, actions, initkwargs, route_policy=policy)

    original = route.callback
    if hasattr(original, MARKS):  # A decorated function keeps its policy, whatever it calls.
        return original
    cls = getattr(original, "cls", None)
    copier = Copier(table_for)
    view = copier.copy(original)
    if view is original:
        if isinstance(cls, type) and issubclass(cls, View) and not hasattr(cls, MARKS):
            raise ImproperlyConfigured(
                f"protect() cannot get inside a wrapper of {cls.__name__}, at {route.path!r}. "
                "Put @idempotent on the view's class, or name the route and exclude it."
            )
        return original
    table = copier.tables[0]
    callback = classes.with_table(_Callback(original, view), table)
    if not cls:  # A wrapper without `wraps` hides the view from schemas, and must go on doing so.
        return callback
    return classes.describe(callback, table)


class _Callback:
    """Equal to the view that it replaces, so that `reverse(view)` still finds the route."""

    def __init__(self, original: Callable[..., Any], view: Callable[..., Any]) -> None:
        update_wrapper(self, view)
        self.is_excluded = view is original
        self._original = original
        self._view = view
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
