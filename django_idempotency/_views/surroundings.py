"""Finds out what stands between Django's handler and a protected view's edge."""

from types import FunctionType
from typing import Any

from .._http.adapter import Surroundings
from .tables import TABLE, layers

# `as_view()` itself, and decorators that use no transaction and leave a response's data alone.
_HARMLESS_MODULES = (
    "django.views.generic.base",
    "rest_framework.viewsets",
    "adrf.viewsets",
    "django.contrib.auth.decorators",
    "django.views.decorators.",
)
_AS_VIEW_MODULES = _HARMLESS_MODULES[:3]


def of_class(view: Any, routed: Any) -> Surroundings:
    """For a class whose `dispatch` is the edge."""
    if not _is_routed_class(view, routed):
        return Surroundings.CALLER
    for layer in layers(routed):
        if _module_of(layer) in _AS_VIEW_MODULES:
            return Surroundings.ONLY_DJANGO
        if not _is_harmless(layer):
            break
    return Surroundings.DECORATORS


def of_method(view: Any, routed: Any) -> Surroundings:
    """For a decorated method that is the edge itself. The rest of its view is around it."""
    return Surroundings.DECORATORS if _is_routed_class(view, routed) else Surroundings.CALLER


def of_function(decorated: Any, routed: Any) -> Surroundings:
    outside: list[Any] = []
    for layer in layers(routed):
        if layer is decorated:
            is_bare = all(map(_is_harmless, outside))
            return Surroundings.ONLY_DJANGO if is_bare else Surroundings.DECORATORS
        outside.append(layer)
    return Surroundings.CALLER


def _is_routed_class(view: Any, routed: Any) -> bool:
    if hasattr(routed, TABLE):
        return type(view) is getattr(routed, TABLE).cls
    # DRF's viewsets leave only `cls` on it, and Django only `view_class`.
    return type(view) in (getattr(routed, "cls", None), getattr(routed, "view_class", None))


def _is_harmless(layer: Any) -> bool:
    is_ours = type(layer).__module__.startswith("django_idempotency.")
    return is_ours or _module_of(layer).startswith(_HARMLESS_MODULES)


def _module_of(layer: Any) -> str:
    """Where its code is. `functools.wraps` has given it the `__module__` of what it wraps."""
    return layer.__globals__["__name__"] if type(layer) is FunctionType else ""
