"""Checks that each routed view is protected as its author meant."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from django.conf import settings
from django.core.checks import CheckMessage
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router
from django.template import TemplateDoesNotExist
from django.template.loader import get_template
from django.views.generic.detail import SingleObjectMixin

from .. import _settings
from .._adapters.classes import is_protected_class
from .._adapters.marks import MARKS, handler_marks, is_under_route_policy, policy_for
from .._adapters.ninja.routes import operations
from .._adapters.routes import (
    is_protected,
    lone_handlers,
    routed_views,
    runs_outside_protection,
    stand_in,
    view_class,
)
from .._adapters.wrappers import is_atomic_wrapper, layers
from .._http.atomic_requests import atomic_request_aliases
from .._http.policy import WRITE_METHODS, Policy
from .identity import check_identity
from .messages import error, warning
from .ninja import check_hooked
from .placement import check_access_outside, check_on_handlers
from .settings import check_settings
from .threads import check_asgiref


def check_views(**kwargs: Any) -> list[CheckMessage]:
    if not getattr(settings, "ROOT_URLCONF", None) or check_settings():
        return []
    found: dict[tuple[str, str | None], CheckMessage] = {}
    for callback in routed_views():
        for function, messages in _check_functions(callback):
            owner = view_class(function) or function
            for message in messages:
                message.obj = f"{owner.__module__}.{getattr(owner, '__name__', owner)}"
                found.setdefault((message.obj, message.id), message)
    return list(found.values())


def _check_functions(callback: Any) -> Iterator[tuple[Any, Iterator[CheckMessage]]]:
    """The route's view, and then each ninja operation that it has."""
    yield callback, _check_route(callback, WRITE_METHODS)
    for operation in operations(callback):
        yield operation.view_func, check_hooked(operation)
        yield operation.view_func, _check_route(operation.view_func, operation.methods)


def _check_route(callback: Any, served: Collection[str]) -> Iterator[CheckMessage]:
    view = stand_in(callback)
    yield from check_on_handlers(view)
    whole_class = is_protected_class(type(view))
    methods = [method for method in sorted(served) if is_protected(view, method)]
    if getattr(view, "idempotency_policy", None) is not None and not (whole_class or methods):
        yield error(
            "E008",
            "idempotency_policy is set, but nothing protects this view.",
            "Add IdempotentMixin as its first base class.",
        )
    for method in methods:
        try:
            policy = policy_for(view, method)
        except ImproperlyConfigured as cause:
            yield error("E009", str(cause), "Use one of the presets, or Policy(...).")
            return
        if policy is not None:
            if runs_outside_protection(view, method):
                yield warning(
                    "W001",
                    "A method overrides or calls an idempotent one, and runs again on a retry.",
                    "Decorate that method too, or put @idempotent on the class.",
                )
            by_route = is_under_route_policy(view, method)
            yield from check_identity(view, policy, anonymous_pass=by_route)
            yield from check_access_outside(view, method)
            yield from _check_database(view, policy)
            yield from _check_refusal_page(policy)
            yield from check_asgiref(callback)
            if policy.mode != "receipt":
                yield from _check_commits_first(callback, policy, lone_handlers(view, method))
    yield from _check_marks_apply(view, methods)


def _check_marks_apply(view: Any, methods: list[str]) -> Iterator[CheckMessage]:
    ignored, applied = set(), set()
    for method in methods:
        marks = handler_marks(view, method)
        if policy_for(view, method) or any(mark.exempt for mark in marks):
            applied.update(marks)
        else:
            ignored.update(marks)
    if ignored - applied:
        yield warning(
            "W002",
            "A handler is decorated, but its policy ignores the HTTP method that it serves.",
            "Give the decorator methods= with that method.",
        )


def _check_database(view: Any, policy: Policy) -> Iterator[CheckMessage]:
    if callable(policy.using):
        return
    alias = policy.using or _settings.default_database()
    if alias not in _settings.databases():
        yield error(
            "E013",
            f"Keys are stored in {alias!r}, which the admin and the commands would miss.",
            "Add the alias to IDEMPOTENCY_DATABASES.",
        )
    if policy.mode == "receipt" and (model_alias := _write_database(view)) not in (None, alias):
        yield error(
            "E014",
            f"The receipt is written to {alias!r} but the view's model to {model_alias!r}, "
            "so they cannot commit together.",
            f"Give the policy using={model_alias!r}, or use a reservation.",
        )


def _write_database(view: Any) -> str | None:
    if (queryset := getattr(view, "queryset", None)) is not None:
        return queryset.select_for_update().db if hasattr(queryset, "model") else None
    makers = (getattr(view, name, None) for name in ("serializer_class", "form_class"))
    owners = [getattr(maker, "Meta", None) for maker in makers]
    if isinstance(view, SingleObjectMixin):
        owners.append(view)
    models = [model for owner in owners if (model := getattr(owner, "model", None))]
    return router.db_for_write(models[0]) if models else None


def _check_refusal_page(policy: Policy) -> Iterator[CheckMessage]:
    if not (name := policy.dialect._refusal_template):
        return
    try:
        get_template(name)
    except TemplateDoesNotExist:
        yield error(
            "E019",
            f"A form's refusals need the template {name}, which cannot be found.",
            "Turn APP_DIRS on for Django's template engine, or supply a template of that name.",
        )


def _check_commits_first(callback: Any, policy: Policy, lone: list[Any]) -> Iterator[CheckMessage]:
    if lone and atomic_request_aliases(callback):
        yield error(
            "E015",
            "Under ATOMIC_REQUESTS the key of a lone method cannot commit first.",
            "Put @idempotent on the class, or above @api_view.",
        )
    cls: Any = view_class(callback)
    around = [*layers(callback), *layers(cls.dispatch)] if cls else []
    for handler in lone if cls else [callback]:
        wrappers = list(layers(handler))
        # `wraps` copies the marks outwards, so the last layer that has them is ours.
        around += [layer for layer in wrappers if hasattr(layer, MARKS)]
    if any(map(is_atomic_wrapper, around)):
        yield error(
            "E016",
            "An atomic() around the protection keeps the key from committing first.",
            "Remove it: each receipt step has its own transaction."
            if policy.mode == "resumable"
            else "Move atomic() inside: put it on the handler, below @idempotent.",
        )
    alias = None if callable(policy.using) else policy.using or _settings.default_database()
    if alias in connections.settings and not connections.settings[alias]["AUTOCOMMIT"]:
        yield error(
            "E017",
            f"AUTOCOMMIT is off for {alias!r}, so the key cannot commit first.",
            "Turn it on, or give the policy using= with an alias that has it on.",
        )
