"""Protects a DRF view whose `as_view()` has been called already, without changing its class."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, FunctionType
from typing import Any

from .classes import Factory
from .tables import Table, is_drf_view
from .wrappers import closure

# In these modules, the function from `as_view()` uses its class only to make an instance.
_AS_VIEW_MODULES = ("django.views.generic.base", "rest_framework.viewsets", "adrf.viewsets")


# It gets a class, and the actions and keywords of `as_view()`. None leaves the view alone.
_TableFor = Callable[[type, Mapping[str, str] | None, Mapping[str, Any]], Table | None]


class Copier:
    """Copies a routed DRF view, so that the copy gets its instances from a `Factory`.

    Calling `as_view()` again would lose the decorators around its result. So each of them is copied
    to call the next copy. The originals, which other routes may share, stay as they are.
    """

    def __init__(self, table_for: _TableFor) -> None:
        self._table_for = table_for
        self._copies: dict[int, Any] = {}
        self.tables: list[Table] = []

    def copy(self, layer: Any) -> Any:
        """A copy of `layer` that leads to the protected view, or `layer` if it leads to none."""
        if not callable(layer) or isinstance(layer, type):
            return layer
        if id(layer) not in self._copies:
            self._copies[id(layer)] = layer  # This ends the recursion if it refers to itself.
            self._copies[id(layer)] = self._copy_callable(layer)
        return self._copies[id(layer)]

    def _copy_callable(self, layer: object) -> object:
        # `isinstance` would also accept a proxy of a function.
        if type(layer) is FunctionType:
            return self._copy_function(layer)
        if type(layer) is partial:
            return self._copy_partial(layer)
        return self._copy_instance(layer)

    def _copy_function(self, function: FunctionType) -> FunctionType:
        variables = closure(function)
        if function.__globals__.get("__name__") in _AS_VIEW_MODULES and "cls" in variables:
            changes = self._factory_for_class(variables)
        else:
            changes = self._changed_values(variables)
        if not changes:
            return function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, value in changes.items():
            cells[name] = CellType(value)
        clone = FunctionType(
            function.__code__,
            function.__globals__,
            argdefs=function.__defaults__,
            closure=tuple(cells.values()),
        )
        for name in ("__module__", "__name__", "__qualname__", "__doc__", "__kwdefaults__"):
            setattr(clone, name, getattr(function, name))
        vars(clone).update(vars(function))
        return clone

    def _factory_for_class(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """What to change in the closure of the function that `as_view()` returned."""
        cls = variables["cls"]
        if isinstance(cls, Factory):  # The function is itself a copy.
            cls = cls.table.cls
        if not is_drf_view(cls):
            return {}
        table = self._table_for(cls, variables.get("actions"), variables["initkwargs"])
        if table is None:
            return {}
        self.tables.append(table)
        return {"cls": Factory(table)}

    def _copy_partial(self, bound: partial[Any]) -> partial[Any]:
        values = [bound.func, *bound.args, *bound.keywords.values()]
        if all(self.copy(value) is value for value in values):
            return bound
        keywords = {name: self.copy(value) for name, value in bound.keywords.items()}
        clone = partial(self.copy(bound.func), *map(self.copy, bound.args), **keywords)
        vars(clone).update(vars(bound))
        return clone

    def _copy_instance(self, wrapper: object) -> object:
        changes = self._changed_values(getattr(wrapper, "__dict__", {}))
        # `update_wrapper` sets `__wrapped__` whether or not the wrapper calls through it.
        if all(name == "__wrapped__" for name in changes):
            return wrapper
        clone = copy.copy(wrapper)
        vars(clone).update(changes)
        return clone

    def _changed_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The copies of those values that lead to the view."""
        copies = {name: self.copy(value) for name, value in values.items()}
        return {name: value for name, value in copies.items() if value is not values[name]}
