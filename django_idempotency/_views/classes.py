"""Makes the routed function of a protected class, from a subclass that has our two points."""

import copy
import dis
from collections.abc import Callable
from functools import partial
from inspect import getmembers_static, unwrap
from itertools import pairwise
from types import CellType, FunctionType
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.views import View

from .._http.atomic_requests import take_over
from .tables import TABLE, Table, class_table, closure, is_drf_view, written_handler

_PROTECTS = "_idempotency_as_view"
_ENTRY_POINTS = {"post", "put", "patch", "delete", "create", "update", "partial_update", "destroy"}
# Their `as_view()` returns a function that uses its class only to call it.
_AS_VIEW_MODULES = ("django.views.generic.base", "rest_framework.viewsets", "adrf.viewsets")


def protect_as_view(cls: Any) -> None:
    """In place, since returning a subclass would send `super(TheClass, self)` into a loop."""
    if hasattr(cls, _PROTECTS):
        return
    own = vars(cls).get("as_view")

    def inherited(view_class: type) -> Callable[..., Any]:
        return own.__get__(None, view_class) if own else super(cls, view_class).as_view

    def as_view(view_class: type, /, *args: Any, **initkwargs: Any) -> Any:
        plain = inherited(view_class)(*args, **initkwargs)
        if TABLE in vars(view_class):  # A class may have several protected bases.
            return plain
        given = {name: value for name, value in initkwargs.items() if name != "actions"}
        table = class_table(view_class, getattr(plain, "actions", None), given)
        callback = inherited(protected_subclass(table))(*args, **initkwargs)
        vars(callback).update(vars(plain))
        return with_table(callback, table)

    cls.as_view = classmethod(as_view)
    setattr(cls, _PROTECTS, True)
    if not hasattr(cls, "idempotency_policy"):
        cls.idempotency_policy = None  # `as_view()` takes only keywords that the class has.


def protected_subclass(table: Table) -> type:
    """The decorator, the mixin and `protect` all end here."""
    # These import the models, and the package's root must not.
    from . import django, drf

    cls = table.cls
    require_awaited(cls)
    _require_subclassable(cls)
    is_async = iscoroutinefunction(cls.dispatch) or bool(cls.view_is_async)
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    names |= {TABLE: table, "_idempotency_is_async": is_async}
    if is_drf_view(cls):
        return type(cls)(cls.__name__, (drf.Protection, cls), names)
    return type(cls)(cls.__name__, (django.Protection, cls), names | django.handlers(table))


def with_table(callback: Any, table: Table) -> Any:
    setattr(callback, TABLE, table)
    take_over(callback)
    table.callback = callback
    return callback


def describe(callback: Any, table: Table) -> Any:
    """Schema generators make their own instance, as `cls(**initkwargs)`. It needs the table."""
    if table.cls.__init__ is View.__init__:
        callback.initkwargs = {**table.initkwargs, TABLE: table}
    else:  # Its own may take no such keyword.
        callback.cls = protected_subclass(table)
    return callback


def require_awaited(cls: Any) -> None:
    """DRF's own dispatch would drop an async handler's coroutine without running it."""
    if not is_drf_view(cls):
        return
    awaits = hasattr(cls, "async_dispatch") or iscoroutinefunction(cls.dispatch)
    for name, member in getmembers_static(cls):
        is_entry_point = name in _ENTRY_POINTS or (callable(member) and hasattr(member, "mapping"))
        must_be_sync = name == "initial" or (is_entry_point and not awaits)
        if must_be_sync and iscoroutinefunction(written_handler(cls, member)):
            raise ImproperlyConfigured(
                f"{cls.__name__}.{name} is async, and DRF does not await its handlers. "
                "Write it with def, or use one of adrf's views."
            )


def _require_subclassable(cls: type) -> None:
    for name, member in vars(cls).items():
        if callable(member) and isinstance(function := unwrap(member), FunctionType):
            loaded = (
                op.argval for op in dis.get_instructions(function) if op.opcode in dis.hasname
            )
            if {("super", "type"), ("super", "__class__")} & set(pairwise(loaded)):
                raise ImproperlyConfigured(
                    f"{cls.__name__}.{name} gives super() the instance's class, so in the subclass "
                    "that protects the view it would call itself for ever. Write super()."
                )


def require_listed_first(cls: type, protected: type) -> None:
    for base in cls.__mro__[: cls.__mro__.index(protected)]:
        if base is View or base.__module__ in ("rest_framework.views", "rest_framework.viewsets"):
            raise ImproperlyConfigured(
                f"{cls.__name__} lists {protected.__name__} after its view class. List it first."
            )


class Copier:
    """Copies a routed DRF view, so that the copy makes its instances from a protected subclass.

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
            changes = self._new_class(held["cls"], held.get("actions"), held["initkwargs"])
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

    def _new_class(self, cls: Any, actions: Any, initkwargs: Any) -> dict[str, Any]:
        written = getattr(cls, TABLE).cls if TABLE in vars(cls) else cls
        if not (is_drf_view(cls) and (table := self._table_for(written, actions, initkwargs))):
            return {}
        self.tables.append(table)
        return {"cls": protected_subclass(table)}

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
