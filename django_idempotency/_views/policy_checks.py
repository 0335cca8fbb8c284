"""Finds what would keep a policy from working on the view that has it."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.db import connections, router, transaction
from django.template import TemplateDoesNotExist
from django.template.loader import get_template
from django.views.generic.detail import SingleObjectMixin

from .. import _settings, scopes
from .._http.policy import Fault, Policy
from .._text import dotted_name
from . import placement
from .routes import Write
from .tables import Table
from .wrappers import MARKS, closure, layers, written_handler


def check_policy(write: Write) -> Iterator[Fault]:
    if (policy := write.table.policy(write.method)) is None:
        return
    table, entry = write.table, write.table.entries[write.method]
    if entry.is_lone and placement.runs_before_protection(
        table.cls, table.handler_names(write.method)
    ):
        yield placement.RUNS_BEFORE_PROTECTION
    if policy.store_response and _LOGINS.intersection(map(dotted_name, _bases(table.cls))):
        yield Fault(
            "E031",
            "The view hands out a credential, which would be stored with its response.",
            "Exclude or exempt it, or give its policy store_response=False.",
        )
    yield from _check_identity(policy)
    yield from _check_database(write.table, policy)
    yield from _check_refusal_page(policy)
    if policy.mode != "receipt":
        yield from _check_commits_first(write, policy)


def _lone_handlers(write: Write) -> list[Any]:
    """The methods that a request passes through, if it is one of them that claims the key."""
    if not write.table.entries[write.method].is_lone:
        return []
    cls, names = write.table.cls, write.table.handler_names(write.method)
    return [written_handler(cls, getattr(cls, name, None)) for name in names]


def view_attribute(table: Table, name: str) -> Any:
    return table.initkwargs.get(name, getattr(table.cls, name, None))


def _check_database(table: Table, policy: Policy) -> Iterator[Fault]:
    if callable(policy.using):
        return
    alias = policy.using or _settings.default_database()
    if alias not in _settings.databases():
        yield Fault(
            "E013",
            f"Keys are stored in {alias!r}, which the admin and the commands would miss.",
            "Add the alias to IDEMPOTENCY_DATABASES.",
        )
    if policy.mode == "receipt" and (model_alias := _write_database(table)) not in (None, alias):
        yield Fault(
            "E014",
            f"The receipt is written to {alias!r} but the view's model to {model_alias!r}, "
            "so they cannot commit together.",
            f"Give the policy using={model_alias!r}, or use a reservation.",
        )


def _write_database(table: Table) -> str | None:
    if (queryset := view_attribute(table, "queryset")) is not None:
        return queryset.select_for_update().db if hasattr(queryset, "model") else None
    makers = (view_attribute(table, name) for name in ("serializer_class", "form_class"))
    owners = [getattr(maker, "Meta", None) for maker in makers]
    models = [model for owner in owners if (model := getattr(owner, "model", None))]
    if table.cls and issubclass(table.cls, SingleObjectMixin) and view_attribute(table, "model"):
        models.append(view_attribute(table, "model"))
    return router.db_for_write(models[0]) if models else None


def _check_refusal_page(policy: Policy) -> Iterator[Fault]:
    if not (name := policy.dialect._refusal_template):
        return
    try:
        get_template(name)
    except TemplateDoesNotExist:
        yield Fault(
            "E019",
            f"A form's refusals need the template {name}, which cannot be found.",
            "Turn APP_DIRS on for Django's template engine, or supply a template of that name.",
        )


def _check_commits_first(write: Write, policy: Policy) -> Iterator[Fault]:
    callback, cls, lone = write.callback, write.table.cls, _lone_handlers(write)
    around = [*layers(callback), *layers(cls.dispatch)] if cls else []
    for handler in lone if cls else [callback]:
        wrappers = list(layers(handler))
        # `wraps` copies the marks outwards, so the last layer that has them is ours.
        around += [layer for layer in wrappers if hasattr(layer, MARKS)]
    if any(map(_is_atomic_wrapper, around)):
        yield Fault(
            "E016",
            "An atomic() around the protection keeps the key from committing first.",
            "Remove it: each receipt step has its own transaction."
            if policy.mode == "resumable"
            else "Move atomic() inside: put it on the handler, below @idempotent.",
        )
    alias = None if callable(policy.using) else policy.using or _settings.default_database()
    if alias in connections.settings and not connections.settings[alias]["AUTOCOMMIT"]:
        yield Fault(
            "E017",
            f"AUTOCOMMIT is off for {alias!r}, so the key cannot commit first.",
            "Turn it on, or give the policy using= with an alias that has it on.",
        )


def _is_atomic_wrapper(function: Any) -> bool:
    """`@atomic` leaves no mark but its closure, also when `method_decorator` applies it."""
    held = closure(function)
    return any(
        decorator is transaction.atomic or isinstance(decorator, transaction.Atomic)
        for decorator in (held.get("self"), *held.get("decorators", ()))
    )


# Callers

_LOGINS = {
    "rest_framework.authtoken.views.ObtainAuthToken",
    "knox.views.LoginView",
    "rest_framework_simplejwt.views.TokenViewBase",
    "djoser.views.TokenCreateView",
    "djoser.social.views.ProviderAuthView",
    "dj_rest_auth.views.LoginView",
    "dj_rest_auth.registration.views.RegisterView",
    "oauth2_provider.views.base.TokenView",
    "oauth2_provider.views.base.AuthorizationView",
}


def _check_identity(policy: Policy) -> Iterator[Fault]:
    if policy.key_from is None and policy.dialect.key_header is None:
        yield Fault(
            "E010",
            "The policy does not say where its key is.",
            "Give it key_from=, a callable(request) that returns the event's id.",
        )
    if policy.scope is scopes._supplied_by_project and not _settings.scope_is_set():
        yield Fault(
            "E011",
            "The policy needs a scope that only the project can supply.",
            "Give it scope=, or set IDEMPOTENCY_SCOPE, to a callable that names the company.",
        )
    if parts := list(_scope_parts(policy.scope or _settings.scope())):
        yield from _check_scope(parts)


def _check_scope(parts: list[Any]) -> Iterator[Fault]:
    if scopes._unnamed_sender in parts:
        yield Fault(
            "E027",
            "The webhook's policy does not name its sender, so of two senders' events with one id, "
            "the second would be dropped.",
            'Give it scope=, such as scopes.shared("bank"). If the endpoint has already received '
            "events without one, use scopes.per_endpoint.",
        )
    is_built_in = all(getattr(part, "__module__", None) == scopes.__name__ for part in parts)
    if apps.is_installed("django_tenants") and is_built_in:
        yield Fault(
            "E028",
            "django-tenants is installed, but the scope does not name the schema. Callers in two "
            "tenants can share keys, responses and downstream keys.",
            "In scope= or IDEMPOTENCY_SCOPE, use scopes.combine() to add a callable that returns "
            "connection.schema_name.",
        )


def _scope_parts(scope: Any) -> Iterator[Any]:
    """The scopes that this one is made of."""
    if scope is scopes._supplied_by_project:
        if _settings.scope_is_set():
            yield from _scope_parts(_settings.scope())
    elif scope is scopes._per_visitor:
        yield from _scope_parts(_settings.scope())
    elif isinstance(scope, scopes._Combined):
        for part in scope.parts:
            yield from _scope_parts(part)
    else:
        yield scope


def _bases(cls: Any) -> tuple[type, ...]:
    return getattr(cls, "__mro__", ())
