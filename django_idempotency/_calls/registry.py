"""The functions that a worker may run, by their lasting names."""

import sys
from collections.abc import Callable
from importlib import import_module

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import autodiscover_modules

from .._engine.functions import Function
from .._text import dotted_name

# By lasting name, and then by where each is defined: its module and its name there.
registry: dict[str, dict[str, Function]] = {}


class UnknownFunction(Exception):
    """No module that this process can import defines a `once` function of that name."""


def register(function: Function) -> None:
    if is_top_level(function):
        registry.setdefault(function.name, {})[dotted_name(function.body)] = function


def all_functions() -> list[Function]:
    return [function for by_path in registry.values() for function in by_path.values()]


def is_top_level(function: Function) -> bool:
    """If so, importing its module defines it, and it has no closure and no `self`."""
    return "." not in getattr(function.body, "__qualname__", ".")


def namesakes_of(function: Function) -> list[Function]:
    """The other functions that have its lasting name."""
    others = [each for each in registry.get(function.name, {}).values() if each is not function]
    return [other for other in others if _source_of(other) != _source_of(function)]


def _source_of(function: Function) -> tuple[str, str]:
    """A script may be imported both as `__main__` and by its name."""
    module = function.body.__module__
    return getattr(sys.modules.get(module), "__file__", module), function.body.__qualname__


def require_no_decorator_above(function: Function, protected: Callable[..., object]) -> None:
    """`functools.wraps` copies `later` to the decorator's wrapper, which a worker never calls."""
    module = sys.modules.get(function.body.__module__)
    outermost = getattr(module, getattr(function.body, "__qualname__", ""), protected)
    if outermost is not protected and getattr(outermost, "later", None) is vars(protected)["later"]:
        raise ImproperlyConfigured(
            f"{dotted_name(function.body)} cannot be queued, since a worker would skip the "
            "decorator above its @once. Move that decorator below @once."
        )


def find(name: str, module: str) -> Function:
    """`module` is where the function was when its call was queued. It may have moved since."""
    function = _in_module(name, module)
    if function:
        return function
    import_error = _try_to_import(module)
    function = _in_module(name, module) or next(iter(registry.get(name, {}).values()), None)
    if function:
        return function
    if import_error:
        why = f"its module, {module}, raised {dotted_name(import_error)} when it was imported"
        raise UnknownFunction(why) from import_error
    raise UnknownFunction("the worker knows no function of this name")


def _in_module(name: str, module: str) -> Function | None:
    for function in reversed(registry.get(name, {}).values()):
        if function.body.__module__ == module:
            return function
    return None


def _try_to_import(module: str) -> BaseException | None:
    """Gives the error of a module that is there, but is broken."""
    try:
        import_module(module)
    except (Exception, SystemExit) as error:
        is_gone = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(
            f"{error.name}."
        )
        return None if is_gone else error
    return None


def import_functions() -> None:
    if getattr(settings, "ROOT_URLCONF", None):
        import_module(settings.ROOT_URLCONF)
    autodiscover_modules("tasks")
