"""The functions that a worker may run, by their lasting names."""

from contextlib import suppress
from importlib import import_module

from django.conf import settings
from django.utils.module_loading import autodiscover_modules

from .._engine.functions import Function

# By lasting name, and then by module.
registry: dict[str, dict[str, Function]] = {}


def register(function: Function) -> None:
    if is_top_level(function):
        registry.setdefault(function.name, {})[function.body.__module__] = function


def is_top_level(function: Function) -> bool:
    """If so, importing its module defines it, and it has no closure and no `self`."""
    return "." not in getattr(function.body, "__qualname__", ".")


def namesake_of(function: Function) -> str | None:
    """A later function of its module that has the same lasting name."""
    found = registry.get(function.name, {}).get(function.body.__module__, function)
    if found.body.__qualname__ == function.body.__qualname__:
        return None
    return found.body.__qualname__


def find(name: str, module: str) -> Function | None:
    """`module` is where the function was when its call was queued. It may have moved since."""
    if module not in registry.get(name, ()):
        with suppress(Exception, SystemExit):  # If the module is broken, the call is tried again.
            import_module(module)
    by_module = registry.get(name, {})
    return by_module.get(module) or next(iter(by_module.values()), None)


def import_functions() -> None:
    if getattr(settings, "ROOT_URLCONF", None):
        import_module(settings.ROOT_URLCONF)
    autodiscover_modules("tasks")
