"""Gives one policy to all the DRF views in a list of URL patterns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from typing import Any, TypeVar

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.urls import URLResolver
from django.views import View

from .._http.atomic_requests import take_request_blocks, with_request_blocks
from .._http.policy import Policy
from .classes import begin_dispatch, is_protected_class
from .drf.copies import Copier
from .marks import MARKS, ROUTE_POLICY, is_under_route_policy
from .routes import EXCLUDED, INNER_VIEW, ROOT, Route, routes_in

_DESCRIPTION = ("cls", "initkwargs", "actions")
# Unbound, since mypy takes a list of both views and includes for a list of objects.
_Pattern = TypeVar("_Pattern")


def protect(
    urlpatterns: Iterable[_Pattern], policy: Policy, *, exclude: Iterable[str] = ()
) -> list[_Pattern]:
    """A copy of the patterns, in which authenticated writes to DRF views have this policy.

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
        if hasattr(route.callback, INNER_VIEW) or hasattr(route.callback, EXCLUDED):
            return route.callback  # An inner `protect` has decided.
        if any(fnmatchcase(route.name, wanted) for wanted in exclude):
            return _Callback(route.callback, route.callback, {EXCLUDED: True})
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
    original = route.callback
    if hasattr(original, MARKS):  # A decorated function, whatever it calls.
        return original
    copier = Copier(lambda cls: cls if is_protected_class(cls) else partial(_instance, cls, policy))
    view = copier.copy(original)
    cls = getattr(original, "cls", None)
    if view is original:
        if isinstance(cls, type) and issubclass(cls, View) and not is_protected_class(cls):
            raise ImproperlyConfigured(
                f"protect() cannot get inside a wrapper of {cls.__name__}, at {route.path!r}. "
                "Put @idempotent on the view's class, or name the route and exclude it."
            )
        return original
    # A wrapper without `wraps` hides the view from schemas, and must go on doing so.
    described = _described(original if cls else copier.found[0], policy)
    attributes = {INNER_VIEW: _Callback(view, view, described), **(described if cls else {})}
    return _Callback(original, with_request_blocks(view), attributes)


def _described(view: Any, policy: Policy) -> dict[str, Any]:
    """Schema generators and our checks make their own instance, as `cls(**initkwargs)`."""
    described = {name: getattr(view, name) for name in _DESCRIPTION if hasattr(view, name)}
    cls = view.cls
    if cls.__init__ is View.__init__:
        return {**described, "initkwargs": {**view.initkwargs, ROUTE_POLICY: policy}}
    # Its __init__ may take no such keyword. This subclass never serves a request.
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    subclass = type(cls.__name__, (cls,), {**names, ROUTE_POLICY: policy})
    return {**described, "cls": subclass}


def _instance(cls: type, policy: Policy, /, **initkwargs: Any) -> Any:
    view = cls(**initkwargs)
    setattr(view, ROUTE_POLICY, policy)
    inherited = view.dispatch

    def dispatch(request: Any, *args: Any, **kwargs: Any) -> Any:
        if is_under_route_policy(view, request.method):
            begin_dispatch(view, request)
        else:
            take_request_blocks(request, lambda: None)  # They are not for a lone method to end.
        return inherited(request, *args, **kwargs)

    view.dispatch = dispatch
    return view


class _Callback:
    """Equal to the view that it replaces, so that `reverse(view)` still finds the route."""

    def __init__(self, original: Any, view: Any, attributes: dict[str, Any]) -> None:
        update_wrapper(self, view)
        vars(self).update(attributes)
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
