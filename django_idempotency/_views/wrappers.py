"""Reads a decorated function. Many decorators keep what they wrap only in a closure."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from .._http.pages import ALL_FIELDS

# On a decorated class or function, and on whatever `functools.wraps` has copied that to.
MARKS = "_idempotency_marks"


def is_function_view(cls: type) -> bool:
    """`@api_view` renames the class that it builds, but leaves its qualified name."""
    return cls.__qualname__ == "WrappedAPIView"


def written_handler(cls: type, handler: Any) -> Any:
    """The function below `@api_view`, which has the marks."""
    if is_function_view(cls):
        return closure(inspect.unwrap(handler)).get("func", handler)
    return handler


def secret_names(handlers: list[Any]) -> list[str]:
    """What `sensitive_post_parameters` was given. On a handler, it runs only after the claim."""
    wrappers = [layer for handler in handlers for layer in layers(handler)]
    wrappers += [each for layer in wrappers for each in closure(layer).get("decorators", ())]
    return [
        name
        for each in wrappers
        if getattr(each, "__globals__", {}).get("__name__") == "django.views.decorators.debug"
        for name in closure(each).get("parameters", [None]) or [ALL_FIELDS]
        if name
    ]


def layers(function: Any) -> Iterator[Any]:
    """A function and all that its decorators wrapped, outermost first."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def closure(function: Any) -> dict[str, Any]:
    held = {}
    if type(function) is FunctionType:  # Not isinstance, which a proxy passes for what it wraps.
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with suppress(ValueError):  # A variable that is yet to be assigned.
                held[name] = cell.cell_contents
    return held
