"""Builds a view's table of method to policy, from the marks that the decorators left.

The request, the system checks, OpenAPI and `idempotency_routes` all read that table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.views.generic.edit import ProcessFormView

from .._http.access import is_projects_own
from .._http.policy import WRITE_METHODS, Entry, Fault, Mark, Policy
from .placement import (
    ACCESS_CHECK_INSIDE,
    NOT_BELOW_NINJA,
    checks_access_inside,
    has_access_check_inside,
)
from .wrappers import MARKS, layers, secret_names, written_handler

__all__ = [
    "MARKS",
    "NOT_BELOW_NINJA",
    "TABLE",
    "Table",
    "class_marks",
    "class_table",
    "function_table",
    "is_drf_view",
    "is_ninja_route",
    "is_outermost",
    "is_routed_to_ninja",
    "layers",
    "remember",
    "table_of",
    "table_of_instance",
    "written_handler",
]

# On a routed function, and on the instance that a schema generator makes of its class.
TABLE = "_idempotency_table"
# On a protected class: a table for each way in which `as_view()` was called.
_TABLES = "_idempotency_tables"

# How DRF's generic views, and then adrf's, hand a request on.
_DELEGATES = {
    "post": ("create",),
    "put": ("update",),
    "patch": ("partial_update", "update"),
    "partial_update": ("update",),
    "delete": ("destroy",),
}
_ASYNC_DELEGATES = {
    "post": ("acreate",),
    "put": ("aupdate",),
    "patch": ("partial_aupdate", "aupdate"),
    "partial_aupdate": ("aupdate",),
    "delete": ("adestroy",),
}


@dataclass
class Table:
    # The class that the project wrote, and what `as_view()` was given. None for a function.
    cls: Any = None
    actions: Mapping[str, str] = field(default_factory=dict)
    initkwargs: Mapping[str, Any] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    # The function that was made for the URLs.
    callback: Any = None

    def policy(self, method: str) -> Policy | None:
        entry = self.entries.get(method)
        return entry.current_policy() if entry else None

    @cached_property
    def is_async(self) -> bool:
        return iscoroutinefunction(self.cls.dispatch) or bool(self.cls.view_is_async)

    @cached_property
    def served(self) -> dict[str, Entry]:
        """The entries that the class's `dispatch` applies."""
        return {method: entry for method, entry in self.entries.items() if not entry.is_lone}

    def handler_names(self, method: str) -> tuple[str, ...]:
        """The methods of the class that a request passes through, outermost first."""
        if not is_drf_view(self.cls):
            puts_by_post = method == "PUT" and getattr(self.cls, "put", None) is ProcessFormView.put
            return ("put", "post") if puts_by_post else (method.lower(),)
        name = self.actions.get(method.lower(), method.lower())
        is_async = iscoroutinefunction(getattr(self.cls, name, None))
        return (name, *(_ASYNC_DELEGATES if is_async else _DELEGATES).get(name, ()))

    def handlers(self, method: str) -> list[Any]:
        """Those methods and the ones that they override, outermost first."""
        return [
            written_handler(owner, vars(owner)[name])
            for name in self.handler_names(method)
            for owner in self.cls.__mro__
            if name in vars(owner)
        ]


def function_table(function: Any, marks: Sequence[Mark]) -> Table:
    table = Table(callback=function)
    for method in WRITE_METHODS:
        entry = table.entries[method] = Entry(method, marks, marks)
        entry.faults += [ACCESS_CHECK_INSIDE] * has_access_check_inside(function)
        entry.secret_names = secret_names([function])
    return table


def class_table(
    cls: Any,
    actions: Mapping[str, str] | None,
    initkwargs: Mapping[str, Any],
    *,
    marks: Sequence[Mark] = (),
    route_policy: Policy | None = None,
    is_served: bool = True,
) -> Table:
    """`marks` were put above `@api_view`. `is_served` is false if its dispatch is not ours."""
    table = Table(cls, actions or {}, initkwargs)
    is_whole = hasattr(cls, MARKS) or bool(marks)
    of_class, faults = class_marks(cls, initkwargs)
    for method in WRITE_METHODS:
        own = _handler_marks(table, method)
        if not (is_whole or own or route_policy):
            continue
        fallback = [] if is_whole or own else [Mark(route_policy)]
        entry = table.entries[method] = Entry(method, [*fallback, *of_class, *marks, *own], own)
        handlers = table.handlers(method)
        entry.by_route, entry.secret_names = bool(fallback), secret_names(handlers)
        # A decorator above ours may check access, so a replay must not skip it.
        marked = next((each for each in handlers if hasattr(each, MARKS)), None)
        is_hidden = marked is not None and not is_outermost(marked)
        entry.is_lone = not is_served or (is_hidden and not is_whole)
        entry.faults += faults
        if not is_drf_view(cls) and checks_access_inside(handlers, is_lone=entry.is_lone):
            entry.faults.append(ACCESS_CHECK_INSIDE)
    return table


def remember(table: Table) -> None:
    """Keep it on its class, where the instances that serve requests find it."""
    if _TABLES not in vars(table.cls):
        setattr(table.cls, _TABLES, {})
    getattr(table.cls, _TABLES)[_variant(table.actions, table.initkwargs)] = table


def table_of_instance(view: Any) -> Table:
    cls = type(view)
    actions = getattr(view, "action_map", None) or {}
    table = vars(cls).get(_TABLES, {}).get(_variant(actions, vars(view)))
    # A view may be instantiated and dispatched by hand, without `as_view()`.
    return table or class_table(cls, actions, dict(vars(view)))


def _variant(actions: Mapping[str, str], initkwargs: Mapping[str, Any]) -> tuple[object, ...]:
    """What makes two tables of one class differ."""
    handlers = map(actions.get, ("post", "put", "patch", "delete"))
    return (*handlers, id(initkwargs.get("idempotency_policy")))


def table_of(callback: Any) -> Table:
    """For any routed function, protected or not."""
    # DRF's viewsets leave only `cls` on it, and Django only `view_class`.
    cls = getattr(callback, "cls", None) or getattr(callback, "view_class", None)
    table = getattr(callback, TABLE, None)
    if not isinstance(cls, type) or (table and table.cls):
        return table or Table()
    initkwargs = getattr(callback, "initkwargs", getattr(callback, "view_initkwargs", {}))
    return class_table(cls, getattr(callback, "actions", None), initkwargs, is_served=False)


def class_marks(cls: type, initkwargs: Mapping[str, Any]) -> tuple[list[Mark], list[Fault]]:
    marks, faults = [], []
    # The keywords come last: `as_view()` and `@action` can give a policy too.
    for attributes in (*map(vars, reversed(cls.__mro__)), initkwargs):
        if isinstance(policy := attributes.get("idempotency_policy"), Policy):
            marks.append(Mark(policy))
        elif policy is not None:
            problem = f"idempotency_policy must be a Policy, not {policy!r}."
            faults.append(Fault("E009", problem, "Use one of the presets, or Policy(...)."))
        marks += attributes.get(MARKS, ())
    return marks, faults


def _handler_marks(table: Table, method: str) -> list[Mark]:
    """Weakest first."""
    marks: list[Mark] = []
    for name in reversed(table.handler_names(method)):
        if marks and is_projects_own(getattr(table.cls, name, None)):
            # It may never call the exempt method, and would then be unprotected by accident.
            marks = [mark for mark in marks if not mark.exempt]
        for owner in reversed(table.cls.__mro__):
            if name in vars(owner):
                marks += getattr(written_handler(owner, vars(owner)[name]), MARKS, ())
    return marks


def is_drf_view(cls: type) -> bool:
    from rest_framework.views import APIView  # Importing it needs the settings.

    return issubclass(cls, APIView)


def is_ninja_route(callback: Any) -> bool:
    return getattr(callback, "__module__", None) == "ninja.operation"


def is_routed_to_ninja(request: Any) -> bool:
    return is_ninja_route(getattr(request.resolver_match, "func", None))


def is_outermost(function: Any) -> bool:
    """Whether no decorator is above ours. One that is has copied the table, but is not its own."""
    return getattr(getattr(function, TABLE, None), "callback", None) is function
