"""The functions that a worker may run, by their lasting names."""

from importlib import import_module

from django.conf import settings
from django.utils.module_loading import autodiscover_modules

from .._engine.functions import Function
from .._text import dotted_name

# By lasting name, and then by module.
registry: dict[str, dict[str, Function]] = {}


class UnknownFunction(Exception):
    """No module that this process can import defines a `once` function of that name."""


def register(function: Function) -> None:
    if is_top_level(function):
        registry.setdefault(function.name, {})[function.body.__module__] = function


def all_functions() -> list[Function]:
    return [function for by_module in registry.values() for function in by_module.values()]


def is_top_level(function: Function) -> bool:
    """If so, importing its module defines it, and it has no closure and no `self`."""
    return "." not in getattr(function.body, "__qualname__", ".")


def namesake_of(function: Function) -> str | None:
    """A later function of its module that has the same lasting name."""
    found = registry.get(function.name, {}).get(function.body.__module__, function)
    if found.body.__qualname__ == function.body.__qualname__:
        return None
    return found.body.__qualname__


def find(name: str, module: str) -> Function:
    """`module` is where the function was when its call was queued. It may have moved since."""
    import_error = None
    if module not in registry.get(name, ()):
        import_error = _try_to_import(module)
    by_module = registry.get(name, {})
    if by_module:
        return by_module.get(module) or next(iter(by_module.values()))
    if import_error:
        why = f"its module, {module}, raised {dotted_name(import_error)} when it was imported"
        raise UnknownFunction(why) from import_error
    raise UnknownFunction("the worker knows no function of this name")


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
