"""Gets between an operation's own checks and its handler, through ninja's private hooks.

A decorated function cannot tell that it is to be an operation. So each leaves a callback, which
only ninja calls, and importing this does not import ninja.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from ..._text import dotted_name
from ..wrappers import layers

_CALLBACKS = "_ninja_contribute_to_operation"
_HOOKED = "_idempotency_hooked_into_ninja"
_WRAPPER = "_idempotency_wrapper"
_OPERATION_STEPS = ("_run_checks", "_get_values", "_result_to_response")

PLACEMENT = (
    "Put @idempotent on the operation's own function, below @api.post or its like, and use "
    "functools.wraps in any decorator between them."
)


def require_below_ninja(target: Any) -> None:
    """Ninja keeps the function that it was given, and authenticates inside an operation's `run`."""
    owners = (getattr(layer, "__self__", None) for layer in layers(target))
    if hasattr(target, "_ninja_operation") or any(map(_is_operation, owners)):
        raise ImproperlyConfigured(
            f"{dotted_name(target)} is already a django-ninja operation. {PLACEMENT}"
        )


def _is_operation(candidate: object) -> bool:
    return type(candidate).__module__ == "ninja.operation"


def offer_to_ninja(protected: Any) -> None:
    # First, so that `decorate_view` stays outside, wherever it is written.
    others = [each for each in getattr(protected, _CALLBACKS, ()) if each is not _hook_into]
    setattr(protected, _CALLBACKS, [_hook_into, *others])
    setattr(protected, _WRAPPER, protected)
    if "ninja" in sys.modules:
        _evaluate_annotations(protected)


def is_our_wrapper(function: Any) -> bool:
    """A decorator above ours may copy every attribute, but not this identity."""
    return getattr(function, _WRAPPER, None) is function


def is_hooked(operation: Any) -> bool:
    return hasattr(operation.view_func, _HOOKED)


def missing_hooks() -> list[str]:
    from ninja import decorators
    from ninja.operation import Operation

    needed = [(decorators, "_apply_decorators"), *((Operation, name) for name in _OPERATION_STEPS)]
    return [name for owner, name in needed if not hasattr(owner, name)]


def _hook_into(operation: Any) -> None:
    from ninja import decorators

    from . import openapi, running

    if missing_hooks():
        return  # A system check fails, and so does the request.
    function = operation.view_func
    running.require_ordinary(operation)
    # Unlike an assignment to `run`, this carries over to the copy that each router's mount makes.
    decorators._apply_decorators((partial(running.protected_run, function),), operation)
    openapi.describe(operation)
    setattr(function, _HOOKED, True)


def _evaluate_annotations(protected: Any) -> None:
    """Ninja looks up postponed annotations in the outermost function's module, which is ours."""
    written: Callable[..., Any] = inspect.unwrap(protected)
    if not any(isinstance(each, str) for each in getattr(written, "__annotations__", {}).values()):
        return

    def evaluated(parameter: inspect.Parameter) -> inspect.Parameter:
        if isinstance(text := parameter.annotation, str):
            with suppress(Exception):  # It may name what only a type checker imports.
                return parameter.replace(annotation=eval(text, written.__globals__))
        return parameter

    signature = inspect.signature(protected)
    parameters = [*map(evaluated, signature.parameters.values())]
    protected.__signature__ = signature.replace(parameters=parameters)
