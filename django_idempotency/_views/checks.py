"""The system check of every routed view. Each way to misconfigure one has its own id."""

from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core import checks
from django.urls import get_resolver

from .._http.policy import Fault
from . import placement, routes, tables
from .policy_checks import check_policy, view_attribute
from .routes import Write
from .settings_checks import as_error, check_settings
from .wrappers import is_function_view


def check_views(**kwargs: Any) -> list[checks.CheckMessage]:
    if not getattr(settings, "ROOT_URLCONF", None) or check_settings():
        return []
    found = {}
    for route in routes.routes_in(get_resolver().url_patterns):
        writes = list(routes.writes(route.callback))
        faults = [(write.source, each) for write in writes for each in faults_of(write)]
        faults += [
            (source, _NEVER_APPLIES) for source in _decorated_in_vain(route.callback, writes)
        ]
        for source, fault in faults:
            name = f"{source.__module__}.{getattr(source, '__name__', source)}"
            found[name, fault.id] = as_error(fault, name)
    return list(found.values())


def faults_of(write: Write) -> list[Fault]:
    return [*_check_placement(write), *check_policy(write)]


_NEVER_APPLIES = Fault(
    "E026",
    "A handler is decorated, but serves no HTTP method that its policy protects.",
    "Remove the decorator, or give it methods= with the handler's method. GET has no key.",
)


def _decorated_in_vain(callback: Any, writes: list[Write]) -> Iterator[Any]:
    # An exempt method is somebody's decision too.
    decided = [
        write
        for write in writes
        if write.table.policy(write.method)
        or getattr(write.table.entries.get(write.method), "is_exempt", False)
    ]
    if (table := tables.table_of(callback)).cls and not is_function_view(table.cls):
        applied = {name for write in decided for name in table.handler_names(write.method)}
        served = {"get", *(write.method for write in writes)}
        for name in {table.handler_names(method)[0] for method in served} - applied:
            if placement.protections(getattr(table.cls, name, None)):
                yield table.cls
        return
    for function in [each.view_func for each in routes.operations(callback)] or [callback]:
        written = [function, *(table.handlers("GET") + table.handlers("POST") if table.cls else ())]
        is_applied = any(write.callback is function for write in decided)
        if not is_applied and any(map(placement.protections, written)):
            yield table.cls or function


def _check_placement(write: Write) -> Iterator[Fault]:
    table, entry = write.table, write.table.entries.get(write.method)
    for name, method in placement.decorated_methods(table.cls) if table.cls else ():
        if placement.is_djangos_own_step(table.cls, name):
            yield placement.NOT_A_HANDLER
        elif not tables.is_drf_view(table.cls) and placement.has_access_check_inside(method):
            yield placement.ACCESS_CHECK_INSIDE
    if table.cls and not table.entries and view_attribute(table, "idempotency_policy") is not None:
        yield Fault(
            "E008",
            "idempotency_policy is set, but nothing protects this view.",
            "Add IdempotentMixin as its first base class.",
        )
    if entry is None or entry.is_exempt:
        return
    yield from entry.faults
    if write.operation:
        yield from _check_operation(write.operation)


def _check_operation(operation: Any) -> Iterator[Fault]:
    from . import ninja

    if missing := ninja.missing_hooks():
        yield Fault(
            "E020",
            f"This version of django-ninja lacks {', '.join(missing)}, which protection needs.",
            "Go back to the version of django-ninja that you had, or upgrade django-idempotency.",
        )
    elif not ninja.is_protected(operation):
        yield placement.NOT_BELOW_NINJA
