"""Protects a view class, by putting hooks on each instance that serves a request.

A subclass would be simpler. But it would run the project's `__init_subclass__` and metaclass a
second time, and `type(self)` would be a class that the project has never seen.
"""

from functools import lru_cache
from inspect import getmembers_static
from typing import TYPE_CHECKING, Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.views import View

from .._http.atomic_requests import take_over
from .tables import TABLE, Table, class_table, is_drf_view, remember, written_handler

if TYPE_CHECKING:
    from .protection import Protection

_IS_PROTECTED = "_idempotency_is_protected"
_IS_OURS = "_idempotency_is_ours"
_PROTECTION = "_idempotency_protection"
_ENTRY_POINTS = {"post", "put", "patch", "delete", "create", "update", "partial_update", "destroy"}


def protect_class(cls: Any) -> None:
    """In place, so that the decorator returns the very class that it was given."""
    if hasattr(cls, _IS_PROTECTED):
        return
    setattr(cls, _IS_PROTECTED, True)
    _wrap_new(cls)
    _wrap_as_view(cls)
    if not hasattr(cls, "idempotency_policy"):
        cls.idempotency_policy = None  # `as_view()` takes only keywords that the class has.


def protection_of(view: Any) -> "Protection":
    """The hooks on this instance, which are put there at the first call."""
    if _PROTECTION not in vars(view):
        vars(view)[_PROTECTION] = _protection_class(view.__class__)(view)
    return vars(view)[_PROTECTION]


@lru_cache(maxsize=1024)
def _protection_class(view_class: type) -> type["Protection"]:
    # These import the models, and the package's root must not.
    from . import django, drf

    return drf.Protection if is_drf_view(view_class) else django.Protection


def _wrap_new(cls: Any) -> None:
    """`__init__` would not do, since a view's own may never call `super().__init__()`."""
    own_new = vars(cls).get("__new__")

    def new(view_class: Any, /, *args: Any, **kwargs: Any) -> Any:
        create = own_new or super(cls, view_class).__new__
        if create is object.__new__:
            view = create(view_class)
        else:
            view = create(view_class, *args, **kwargs)
        if isinstance(view, View):
            protection_of(view)
        return view

    setattr(new, _IS_OURS, True)
    cls.__new__ = staticmethod(new)


def _wrap_as_view(cls: Any) -> None:
    own_as_view = vars(cls).get("as_view")

    def as_view(view_class: Any, /, *args: Any, **initkwargs: Any) -> Any:
        _prepare(view_class)
        if own_as_view:
            callback = own_as_view.__get__(None, view_class)(*args, **initkwargs)
        else:
            callback = super(cls, view_class).as_view(*args, **initkwargs)
        given = {name: value for name, value in initkwargs.items() if name != "actions"}
        table = class_table(view_class, getattr(callback, "actions", None), given)
        remember(table)
        return with_table(callback, table)

    cls.as_view = classmethod(as_view)


def _prepare(view_class: Any) -> None:
    """The class that is routed may be a subclass of the protected one, with methods of its own."""
    require_awaited(view_class)
    if not hasattr(view_class.__new__, _IS_OURS):
        _wrap_new(view_class)
    if not is_drf_view(view_class) and not hasattr(view_class.__setattr__, _IS_OURS):
        _wrap_setattr(view_class)


def _wrap_setattr(cls: Any) -> None:
    """Django's views have no hook before the handler, so the handlers themselves claim the key."""
    own_setattr = vars(cls).get("__setattr__")

    def set_attribute(view: Any, name: str, value: Any) -> None:
        if callable(value) and protection_of(view).guards(name):
            raise ImproperlyConfigured(
                f"{type(view).__name__} replaces its {name}, and the new handler would not be "
                f"protected. Choose between the two inside {name}."
            )
        if own_setattr:
            own_setattr(view, name, value)
        else:
            super(cls, view).__setattr__(name, value)

    setattr(set_attribute, _IS_OURS, True)
    cls.__setattr__ = set_attribute


class Factory:
    """Stands for a DRF view's class at one route, and protects the instances made there."""

    def __init__(self, table: Table) -> None:
        require_awaited(table.cls)
        self.table = table
        self.__name__ = table.cls.__name__

    def __call__(self, /, **initkwargs: Any) -> Any:
        view = self.table.cls(**initkwargs)
        protection_of(view).table = self.table
        return view


def with_table(callback: Any, table: Table) -> Any:
    setattr(callback, TABLE, table)
    if iscoroutinefunction(callback):
        take_over(callback)
    table.callback = callback
    return callback


def describe(callback: Any, table: Table) -> Any:
    """Schema generators make their own instance, as `cls(**initkwargs)`. It needs the table."""
    if table.cls.__init__ is View.__init__:  # A project's own may take no such keyword.
        callback.initkwargs = {**table.initkwargs, TABLE: table}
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


def require_listed_first(cls: type, protected: type) -> None:
    for base in cls.__mro__[: cls.__mro__.index(protected)]:
        if base is View or base.__module__ in ("rest_framework.views", "rest_framework.viewsets"):
            raise ImproperlyConfigured(
                f"{cls.__name__} lists {protected.__name__} after its view class. List it first."
            )
