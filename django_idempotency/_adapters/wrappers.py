"""Looks beneath decorators that keep what they wrap only in a closure."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from django.db import transaction


def is_function_view(view_class: type) -> bool:
    """`@api_view` renames the class that it builds, but leaves its qualified name."""
    return view_class.__qualname__ == "WrappedAPIView"


def written_handler(view_class: type, handler: Any) -> Any:
    """`@api_view` keeps the user's function, and its attributes, only in a closure."""
    if is_function_view(view_class):
        return _closure(inspect.unwrap(handler)).get("func", handler)
    return handler


def layers(function: Any) -> Iterator[Any]:
    """A function and all that its decorators wrapped, outermost first."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def is_atomic_wrapper(function: Any) -> bool:
    """`@atomic` leaves no mark but its closure, also when `method_decorator` applies it."""
    return any(
        decorator is transaction.atomic or isinstance(decorator, transaction.Atomic)
        for decorator in (_closure(function).get("self"), *method_decorators(function))
    )


def method_decorators(function: Any) -> Sequence[Any]:
    """What `method_decorator` will apply at each call of this wrapper, innermost first."""
    return _closure(function).get("decorators", ())


def _closure(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
