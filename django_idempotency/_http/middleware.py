"""A second instance of the project's middleware, since Django's own are out of a view's reach."""

from collections.abc import Callable
from functools import cache
from typing import Any

from django.conf import settings
from django.utils.module_loading import import_string


def hooks_named(name: str) -> list[Callable[..., Any]]:
    """In the order in which Django calls them for a response."""
    return _hooks(name, *settings.MIDDLEWARE)


@cache
def _hooks(name: str, *paths: str) -> list[Callable[..., Any]]:
    factories = map(import_string, reversed(paths))
    # A class shows its hooks, but a function has to be called.
    likely = [each for each in factories if hasattr(each, name) or not isinstance(each, type)]
    instances = map(_instance, likely)
    return [getattr(instance, name) for instance in instances if hasattr(instance, name)]


@cache
def _instance(factory: Callable[..., Any]) -> object:
    try:
        return factory(lambda request: None)
    except Exception:  # Such as MiddlewareNotUsed, or a metric that cannot be registered twice.
        return None
