"""What stands before each write method of a route, in any framework."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from inspect import getclosurevars, isfunction, unwrap
from typing import Any, NamedTuple

from django.urls import get_resolver

from .._http.policy import WRITE_METHODS, Policy
from .drf.callers import admits_anonymous
from .marks import MARKS, FunctionView, is_under_route_policy, policy_for
from .ninja import routes as ninja
from .routes import (
    EXCLUDED,
    Route,
    is_protected,
    routes_in,
    runs_outside_protection,
    serves,
    stand_in,
)
from .wrappers import layers


class Write(NamedTuple):
    method: str
    # The function or class that the project wrote.
    source: Any
    policy: Policy | None
    # Somebody chose how it treats keys, if only to ignore them.
    is_decided: bool
    # Its policy is from `protect`, which lets anonymous callers pass.
    by_route: bool = False


def writes(route: Route) -> Iterator[Write]:
    if ninja.is_ninja_route(route.callback):
        for each in ninja.write_methods(route.callback):
            function = each.operation.view_func
            yield Write(each.method, function, each.policy, hasattr(function, MARKS))
        return
    for method in sorted(WRITE_METHODS):
        view = stand_in(route.view)
        is_function = isinstance(view, FunctionView)
        if not (_may_serve(view.function, method) if is_function else serves(view, method)):
            continue
        is_decided = is_protected(view, method)
        policy = policy_for(view, method) if is_decided else None
        by_route = policy is not None and is_under_route_policy(view, method)
        source = unwrap(view.function) if is_function else type(view)
        yield Write(method, source, policy, is_decided, by_route)


def project_writes() -> Iterator[tuple[Route, Write]]:
    """All but those of Django's admin and of ninja's own documentation."""
    seen: Counter[str] = Counter()
    for route in routes_in(get_resolver().url_patterns):
        if "admin" in route.app_names or _is_ninjas_page(route.callback):
            continue
        found = list(writes(route))
        if operations := ninja.operations(route.callback):
            # A path has one route for each of its operations, in their order and with their names.
            named = operations[seen[route.path] % len(operations)]
            seen[route.path] += 1
            found = [write for write in found if write.source is named.view_func]
        yield from ((route, write) for write in found)


def status(route: Route, write: Write) -> str:
    if write.policy:
        view = stand_in(route.view)
        has_gap = admits_anonymous if write.by_route else runs_outside_protection
        return "unprotected" if has_gap(view, write.method) else "protected"
    return "exempt" if write.is_decided or hasattr(route.callback, EXCLUDED) else "unprotected"


def _may_serve(function: Any, method: str) -> bool:
    """A function takes every method, unless `require_http_methods` holds a list of them."""
    return all(
        method in getclosurevars(layer).nonlocals.get("request_method_list", [method])
        for layer in layers(function)
        if isfunction(layer) and layer.__globals__["__name__"] == "django.views.decorators.http"
    )


def _is_ninjas_page(callback: Any) -> bool:
    functions = (getattr(layer, "func", layer) for layer in layers(callback))
    return any(getattr(each, "__module__", "") == "ninja.openapi.views" for each in functions)
