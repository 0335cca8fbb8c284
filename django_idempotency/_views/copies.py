"""Protects a DRF view whose `as_view()` has been called already, without changing its class."""

import copy
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

from .classes import Factory
from .tables import Table, is_drf_view
from .wrappers import closure

# Their `as_view()` returns a function that uses its class only to call it.
_AS_VIEW_MODULES = ("django.views.generic.base", "rest_framework.viewsets", "adrf.viewsets")


class Copier:
    """Copies a routed DRF view, so that the copy gets its instances from a `Factory`.

    Calling `as_view()` again would lose the decorators around its result. So each of them is copied
    to call the next copy. The originals, which other routes may share, stay as they are.
    """

    def __init__(self, table_for: Callable[..., Table | None]) -> None:
        self._table_for = table_for
        self._copies: dict[int, Any] = {}
        self.tables: list[Table] = []

    def copy(self, layer: Any) -> Any:
        """`layer` itself, if it leads to no view that gets a table."""
        if not callable(layer) or isinstance(layer, type):
            return layer
        if id(layer) not in self._copies:
            self._copies[id(layer)] = layer  # A function may refer to itself.
            # Not isinstance, which a proxy passes for what it wraps.
            copiers = {FunctionType: self._function, partial: self._partial}
            self._copies[id(layer)] = copiers.get(type(layer), self._instance)(layer)
        return self._copies[id(layer)]

    def _function(self, function: Any) -> Any:
        held = closure(function)
        if function.__globals__.get("__name__") in _AS_VIEW_MODULES and "cls" in held:
            changes = self._new_factory(held["cls"], held.get("actions"), held["initkwargs"])
        else:
            changes = self._changes(held)
        if not changes:
            return function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells.update({name: CellType(value) for name, value in changes.items()})
        code, defaults = function.__code__, function.__defaults__
        made = FunctionType(code, function.__globals__, None, defaults, tuple(cells.values()))
        for name in ("__module__", "__name__", "__qualname__", "__doc__", "__kwdefaults__"):
            setattr(made, name, getattr(function, name))
        vars(made).update(vars(function))
        return made

    def _new_factory(self, cls: Any, actions: Any, initkwargs: Any) -> dict[str, Any]:
        written = cls.table.cls if isinstance(cls, Factory) else cls
        table = self._table_for(written, actions, initkwargs) if is_drf_view(written) else None
        if table is None:
            return {}
        self.tables.append(table)
        return {"cls": Factory(table)}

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
