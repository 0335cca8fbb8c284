"""Builds a view's table of method to policy, from the marks that the decorators left.

The request, the system checks, OpenAPI and `idempotency_routes` all read that table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest
from django.views import View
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

# The attribute that holds the table of a routed function, or of a schema generator's instance.
TABLE = "_idempotency_table"
# The attribute in which a protected class keeps a table for each way of calling `as_view()`.
_TABLES = "_idempotency_tables"

# The methods that each handler of DRF's generic views goes on to call.
_DELEGATES = {
    "post": ("create",),
    "put": ("update",),
    "patch": ("partial_update", "update"),
    "partial_update": ("update",),
    "delete": ("destroy",),
}
# The same for adrf's views.
_ASYNC_DELEGATES = {
    "post": ("acreate",),
    "put": ("aupdate",),
    "patch": ("partial_aupdate", "aupdate"),
    "partial_aupdate": ("aupdate",),
    "delete": ("adestroy",),
}


@dataclass
class Table:
    """What one routed view does about keys, for each HTTP method."""

    # The view class that the project wrote, or None for a function.
    cls: Any = None
    # These two are the arguments of `as_view()`.
    actions: Mapping[str, str] = field(default_factory=dict)
    initkwargs: Mapping[str, Any] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    # The function that the URL pattern calls.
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
        return {
            method: entry for method, entry in self.entries.items() if not entry.handler_claims_key
        }

    def handler_names(self, method: str) -> tuple[str, ...]:
        """The methods of the class that a request passes through, outermost first."""
        if not is_drf_view(self.cls):
            if method == "PUT" and getattr(self.cls, "put", None) is ProcessFormView.put:
                return ("put", "post")  # A form view's `put` only calls its `post`.
            return (method.lower(),)
        name = self.actions.get(method.lower(), method.lower())
        is_async = iscoroutinefunction(getattr(self.cls, name, None))
        delegates = _ASYNC_DELEGATES if is_async else _DELEGATES
        return (name, *delegates.get(name, ()))

    def handlers(self, method: str) -> list[Any]:
        """Those methods and the ones that they override, outermost first."""
        return [
            written_handler(owner, vars(owner)[name])
            for name in self.handler_names(method)
            for owner in self.cls.__mro__
            if name in vars(owner)
        ]


def function_table(function: object, marks: Sequence[Mark]) -> Table:
    table = Table(callback=function)
    for method in WRITE_METHODS:
        entry = Entry(method, marks, own_marks=marks)
        entry.secret_names = secret_names([function])
        if has_access_check_inside(function):
            entry.faults.append(ACCESS_CHECK_INSIDE)
        table.entries[method] = entry
    return table


def class_table(
    cls: type,
    actions: Mapping[str, str] | None,
    initkwargs: Mapping[str, Any],
    *,
    marks: Sequence[Mark] = (),
    route_policy: Policy | None = None,
    is_served: bool = True,
) -> Table:
    """The table of a class, for one call of its `as_view()`.

    Args:
        marks: Those of the decorators above `@api_view`.
        route_policy: What `protect` gives to the methods that nobody has decorated.
        is_served: False if the class's `dispatch` is not ours, so that a handler claims the key.
    """
    table = Table(cls, actions or {}, initkwargs)
    is_class_marked = hasattr(cls, MARKS) or bool(marks)
    inherited_marks, class_faults = class_marks(cls, initkwargs)
    for method in WRITE_METHODS:
        own_marks = _handler_marks(table, method)
        is_marked = is_class_marked or bool(own_marks)
        if not is_marked and route_policy is None:
            continue
        route_marks = [] if is_marked else [Mark(route_policy)]
        entry = Entry(method, [*route_marks, *inherited_marks, *marks, *own_marks], own_marks)
        handlers = table.handlers(method)
        entry.by_route = not is_marked
        entry.secret_names = secret_names(handlers)
        # A decorator above ours may check access, so the key is claimed only after it has run.
        must_wait = not is_class_marked and _is_below_another_decorator(handlers)
        entry.handler_claims_key = must_wait or not is_served
        entry.faults += class_faults
        if not is_drf_view(cls) and checks_access_inside(
            handlers, handler_claims_key=entry.handler_claims_key
        ):
            entry.faults.append(ACCESS_CHECK_INSIDE)
        table.entries[method] = entry
    return table


def _is_below_another_decorator(handlers: Sequence[object]) -> bool:
    """Whether another decorator is above ours, on the first of these handlers that has ours."""
    for handler in handlers:
        if hasattr(handler, MARKS):
            return not is_outermost(handler)
    return False


def remember(table: Table) -> None:
    """Keep the table on its class, where the instances that serve requests find it."""
    if _TABLES not in vars(table.cls):
        setattr(table.cls, _TABLES, {})
    getattr(table.cls, _TABLES)[_variant(table.actions, table.initkwargs)] = table


def table_of_instance(view: View) -> Table:
    cls = type(view)
    actions = getattr(view, "action_map", None) or {}
    table = vars(cls).get(_TABLES, {}).get(_variant(actions, vars(view)))
    # A view may be instantiated and dispatched by hand, without `as_view()`.
    return table or class_table(cls, actions, dict(vars(view)))


def _variant(actions: Mapping[str, str], initkwargs: Mapping[str, Any]) -> tuple[object, ...]:
    """What makes two tables of one class differ."""
    handlers = map(actions.get, ("post", "put", "patch", "delete"))
    return (*handlers, id(initkwargs.get("idempotency_policy")))


def table_of(callback: object) -> Table:
    """The table of any routed function, protected or not."""
    table: Table | None = getattr(callback, TABLE, None)
    if table and table.cls:
        return table
    # DRF's viewsets set only `cls` and `initkwargs`. Django uses the two longer names.
    cls = getattr(callback, "cls", None) or getattr(callback, "view_class", None)
    if not isinstance(cls, type):
        return table or Table()
    initkwargs = getattr(callback, "initkwargs", getattr(callback, "view_initkwargs", {}))
    return class_table(cls, getattr(callback, "actions", None), initkwargs, is_served=False)


def class_marks(cls: type, initkwargs: Mapping[str, Any]) -> tuple[list[Mark], list[Fault]]:
    """The marks of a class and its bases, weakest first, and any faults in their policies."""
    marks = []
    faults = []
    namespaces = [vars(base) for base in reversed(cls.__mro__)]
    # The keywords come last: `as_view()` and `@action` can give a policy too.
    for attributes in (*namespaces, initkwargs):
        policy = attributes.get("idempotency_policy")
        if isinstance(policy, Policy):
            marks.append(Mark(policy))
        elif policy is not None:
            problem = f"idempotency_policy must be a Policy, not {policy!r}."
            faults.append(Fault("E009", problem, "Use one of the presets, or Policy(...)."))
        marks += attributes.get(MARKS, ())
    return marks, faults


def _handler_marks(table: Table, method: str) -> list[Mark]:
    """The marks of the methods that serve this HTTP method, weakest first."""
    marks: list[Mark] = []
    for name in reversed(table.handler_names(method)):
        if marks and is_projects_own(getattr(table.cls, name, None)):
            # The project's method may never call the exempt one, so it stays protected.
            marks = [mark for mark in marks if not mark.exempt]
        for owner in reversed(table.cls.__mro__):
            if name in vars(owner):
                marks += getattr(written_handler(owner, vars(owner)[name]), MARKS, ())
    return marks


def is_drf_view(cls: type) -> bool:
    from rest_framework.views import APIView  # Importing it needs the settings.

    return issubclass(cls, APIView)


def is_ninja_route(callback: object) -> bool:
    return getattr(callback, "__module__", None) == "ninja.operation"


def is_routed_to_ninja(request: HttpRequest) -> bool:
    return is_ninja_route(getattr(request.resolver_match, "func", None))


def is_outermost(function: object) -> bool:
    """Whether no decorator is above ours."""
    # A decorator above ours copies the table, whose callback is then not the function at hand.
    table = getattr(function, TABLE, None)
    return getattr(table, "callback", None) is function
