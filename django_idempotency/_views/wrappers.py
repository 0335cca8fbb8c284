"""Reads a decorated function. Many decorators keep what they wrap only in a closure."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from .._http.pages import ALL_FIELDS

# The attribute that holds the marks of a decorated class or function. `functools.wraps` copies it.
MARKS = "_idempotency_marks"


def is_function_view(cls: type) -> bool:
    """Whether `@api_view` built the class. It renames it, but leaves its qualified name."""
    return cls.__qualname__ == "WrappedAPIView"


def written_handler(cls: type, handler: Any) -> Any:
    """The handler as the project wrote it, with its marks. `@api_view` wraps it in a method."""
    if is_function_view(cls):
        return closure(inspect.unwrap(handler)).get("func", handler)
    return handler


def secret_names(handlers: Iterable[object]) -> list[str]:
    """The names given to `sensitive_post_parameters`, which runs only after the key is claimed."""
    wrappers = [layer for handler in handlers for layer in layers(handler)]
    decorators = [each for layer in wrappers for each in method_decorators(layer)]
    names: list[str] = []
    for function in (*wrappers, *decorators):
        module = getattr(function, "__globals__", {}).get("__name__")
        variables = closure(function)
        if module == "django.views.decorators.debug" and "parameters" in variables:
            # Without arguments, the decorator marks every field.
            parameters = variables["parameters"] or [ALL_FIELDS]
            names += [name for name in parameters if name]
    return names


def method_decorators(function: object) -> Sequence[Any]:
    """The decorators that `method_decorator` will apply each time that this method is called."""
    return closure(function).get("decorators", ())


def layers(function: Any) -> Iterator[Any]:
    """A function and all that its decorators wrapped, outermost first."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def closure(function: object) -> dict[str, Any]:
    """The variables that a function has from the functions around it, by name."""
    # `isinstance` would also accept a proxy of a function.
    if type(function) is not FunctionType:
        return {}
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned yet.
            variables[name] = cell.cell_contents
    return variables
