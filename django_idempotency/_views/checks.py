"""The system check of every routed view. Each way to misconfigure one has its own id."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core import checks
from django.urls import get_resolver

from .._http.policy import Fault
from . import placement, routes, tables
from .policy_checks import check_policy, view_attribute
from .routes import Write
from .settings_checks import as_error, check_settings
from .tables import Table
from .wrappers import is_function_view

if TYPE_CHECKING:
    from ninja.operation import Operation

_NEVER_APPLIES = Fault(
    "E026",
    "A handler is decorated, but serves no HTTP method that its policy protects.",
    "Remove the decorator, or give it methods= with the handler's method. GET has no key.",
)


def check_views(**kwargs: Any) -> list[checks.CheckMessage]:
    if not getattr(settings, "ROOT_URLCONF", None):
        return []
    if check_settings():  # The checks below would fail on the same settings.
        return []
    # A view that has several routes or methods reports each fault once.
    errors = {}
    for route in routes.routes_in(get_resolver().url_patterns):
        for view, fault in _faults_at_route(route.callback):
            view_name = f"{view.__module__}.{getattr(view, '__name__', view)}"
            errors[view_name, fault.id] = as_error(fault, view_name)
    return list(errors.values())


def faults_of(write: Write) -> list[Fault]:
    return [*_check_placement(write), *check_policy(write)]


def _faults_at_route(callback: object) -> Iterator[tuple[object, Fault]]:
    """Each fault, with the function or class that has it."""
    writes = list(routes.writes(callback))
    for write in writes:
        for fault in faults_of(write):
            yield write.source, fault

    table = tables.table_of(callback)
    if table.cls and not is_function_view(table.cls):
        if _has_method_decorated_in_vain(table, writes):
            yield table.cls, _NEVER_APPLIES
        return
    functions: list[object] = [operation.view_func for operation in routes.operations(callback)]
    for function in functions or [callback]:
        if _is_function_decorated_in_vain(function, table, writes):
            yield table.cls or function, _NEVER_APPLIES


def _is_protected_or_exempt(write: Write) -> bool:
    entry = write.table.entries.get(write.method)
    if entry is None:
        return False
    return entry.current_policy() is not None or entry.is_exempt


def _has_method_decorated_in_vain(table: Table, writes: list[Write]) -> bool:
    routed_names = {table.handler_names("GET")[0]}
    covered_names: set[str] = set()
    for write in writes:
        names = table.handler_names(write.method)
        routed_names.add(names[0])
        if _is_protected_or_exempt(write):
            covered_names.update(names)
    uncovered = [getattr(table.cls, name, None) for name in routed_names - covered_names]
    return any(placement.protections(handler) for handler in uncovered)


def _is_function_decorated_in_vain(function: object, table: Table, writes: list[Write]) -> bool:
    if any(write.callback is function and _is_protected_or_exempt(write) for write in writes):
        return False
    candidates = [function]
    if table.cls:  # The decorator may be below `@api_view`.
        candidates += table.handlers("GET") + table.handlers("POST")
    return any(placement.protections(candidate) for candidate in candidates)


def _check_placement(write: Write) -> Iterator[Fault]:
    if write.table.cls:
        yield from _check_class(write.table)
    entry = write.table.entries.get(write.method)
    if entry is None or entry.is_exempt:
        return
    yield from entry.faults
    if write.operation:
        yield from _check_operation(write.operation)


def _check_class(table: Table) -> Iterator[Fault]:
    for name, method in placement.decorated_methods(table.cls):
        if placement.is_djangos_own_step(table.cls, name):
            yield placement.NOT_A_HANDLER
        elif not tables.is_drf_view(table.cls) and placement.has_access_check_inside(method):
            yield placement.ACCESS_CHECK_INSIDE
    if not table.entries and view_attribute(table, "idempotency_policy") is not None:
        yield Fault(
            "E008",
            "idempotency_policy is set, but nothing protects this view.",
            "Add IdempotentMixin as its first base class.",
        )


def _check_operation(operation: Operation) -> Iterator[Fault]:
    from . import ninja

    missing = ninja.missing_hooks()
    if missing:
        yield Fault(
            "E020",
            f"This version of django-ninja lacks {', '.join(missing)}, which protection needs.",
            "Go back to the version of django-ninja that you had, or upgrade django-idempotency.",
        )
    elif not ninja.is_protected(operation):
        yield placement.NOT_BELOW_NINJA
