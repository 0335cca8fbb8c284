"""Checks that the decorator stands where it can protect. A request fails for the same faults."""

from collections.abc import Iterator
from functools import reduce
from types import FunctionType
from typing import Any

from django.core.checks import CheckMessage
from django.views import View

from .._adapters.django import placement
from .._adapters.drf.views import is_drf_view
from .._adapters.marks import MARKS, FunctionView
from .._adapters.wrappers import layers, method_decorators
from .messages import error


def check_on_handlers(view: Any) -> Iterator[CheckMessage]:
    """Django's own methods, the handlers aside, come too early or are not given the request."""
    ancestors = [base for base in type(view).__mro__ if base.__module__.startswith("django.")]
    for name, _ in _decorated_methods(view):
        if name not in View.http_method_names and any(name in vars(base) for base in ancestors):
            yield error(
                "E007",
                f"The decorator is on {name}, where it cannot come between the view's checks and "
                "its handler.",
                "Put it on the class, or on a handler such as post or create.",
            )


def check_access_outside(view: Any, method: str) -> Iterator[CheckMessage]:
    if is_drf_view(type(view)):
        return
    functions = [function for _, function in _decorated_methods(view)]
    try:
        placement.require_class_checks_outside(view, method)
        for function in [view.function] if isinstance(view, FunctionView) else functions:
            for layer in layers(function):
                placement.require_checks_outside(_as_called(layer))
    except placement.AccessCheckInside as fault:
        yield error("E018", fault.problem, fault.fix)


def _decorated_methods(view: Any) -> list[tuple[str, Any]]:
    """With their names. Overridden ones too, which `super()` reaches."""
    members = (each for base in type(view).__mro__ for each in vars(base).items())
    # Not isinstance, which would evaluate a lazy attribute.
    functions = ((name, each) for name, each in members if type(each) is FunctionType)
    return [(name, each) for name, each in functions if hasattr(each, MARKS)]


def _as_called(function: Any) -> Any:
    """`method_decorator` stacks a list of decorators only when the method is called."""
    if len(decorators := method_decorators(function)) < 2:
        return function
    return reduce(lambda inner, decorate: decorate(inner), decorators, lambda request: None)
