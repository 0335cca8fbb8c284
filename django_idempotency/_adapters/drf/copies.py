"""Copies a routed DRF view, with its decorators, so that the copy makes its instances our way.

Only an instance knows who has authenticated, and nothing public reaches one from outside: it is
made deep inside the function that `as_view()` returns. Calling `as_view()` again would lose the
decorators around that function. So each is copied to call the next copy, and the last gets a
factory for its class. The originals, which other routes may share, stay as they are.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

from .views import is_drf_view

# Their `as_view()` returns a function that uses its class only to call it.
_AS_VIEW_MODULES = ("django.views.generic.base", "rest_framework.viewsets", "adrf.viewsets")


class Copier:
    def __init__(self, factory_for: Callable[[type], Callable[..., Any]]) -> None:
        self._factory_for = factory_for
        # The results of `as_view()` that were given a factory.
        self.found: list[Any] = []
        self._copies: dict[int, Any] = {}

    def copy(self, layer: Any) -> Any:
        """`layer` itself, if it leads to no view that gets a factory."""
        if not callable(layer) or isinstance(layer, type):
            return layer
        if id(layer) not in self._copies:
            self._copies[id(layer)] = layer  # A function may refer to itself.
            # Not isinstance, which a proxy passes for what it wraps.
            copiers = {FunctionType: self._function, partial: self._partial}
            self._copies[id(layer)] = copiers.get(type(layer), self._instance)(layer)
        return self._copies[id(layer)]

    def _function(self, function: Any) -> Any:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        held = {}
        for name, cell in cells.items():
            with suppress(ValueError):  # A variable that was never assigned.
                held[name] = cell.cell_contents
        if function.__globals__.get("__name__") in _AS_VIEW_MODULES and "cls" in held:
            changes = self._new_factory(function, held["cls"])
        else:
            changes = self._changes(held)
        if not changes:
            return function
        cells.update({name: CellType(value) for name, value in changes.items()})
        made = FunctionType(
            function.__code__,
            function.__globals__,
            argdefs=function.__defaults__,
            closure=tuple(cells.values()),
        )
        for name in ("__module__", "__name__", "__qualname__", "__doc__", "__kwdefaults__"):
            setattr(made, name, getattr(function, name))
        vars(made).update(vars(function))
        return made

    def _new_factory(self, function: Any, cls: Any) -> dict[str, Any]:
        if not (isinstance(cls, type) and is_drf_view(cls)):
            return {}
        if (factory := self._factory_for(cls)) is cls:
            return {}
        self.found.append(function)
        return {"cls": factory}

    def _partial(self, bound: Any) -> Any:
        held = [bound.func, *bound.args, *bound.keywords.values()]
        if all(self.copy(value) is value for value in held):
            return bound
        keywords = {name: self.copy(value) for name, value in bound.keywords.items()}
        made = partial(self.copy(bound.func), *map(self.copy, bound.args), **keywords)
        vars(made).update(vars(bound))
        return made

    def _instance(self, wrapper: Any) -> Any:
        # `update_wrapper` leaves `__wrapped__` whether or not the wrapper calls through it.
        changes = self._changes(getattr(wrapper, "__dict__", {}))
        if not changes.keys() - {"__wrapped__"}:
            return wrapper
        made = copy.copy(wrapper)
        vars(made).update(changes)
        return made

    def _changes(self, held: dict[str, Any]) -> dict[str, Any]:
        copies = {name: self.copy(value) for name, value in held.items()}
        return {name: value for name, value in copies.items() if value is not held[name]}
