"""Finds what would keep a policy from working on the view that has it."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.db import connections, router, transaction
from django.db.models import Model
from django.template import TemplateDoesNotExist
from django.template.loader import get_template
from django.views.generic.detail import SingleObjectMixin

from .. import _settings, scopes
from .._http.policy import Fault, Policy, Scope
from .._text import dotted_name
from . import placement
from .routes import Write
from .tables import Table
from .wrappers import MARKS, closure, layers, method_decorators, written_handler

# The response of these views, and of their subclasses, holds a credential.
_LOGIN_VIEWS = {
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


def check_policy(write: Write) -> Iterator[Fault]:
    table = write.table
    policy = table.policy(write.method)
    if policy is None:
        return
    if table.entries[write.method].handler_claims_key:
        names = table.handler_names(write.method)
        if placement.runs_before_protection(table.cls, names):
            yield placement.RUNS_BEFORE_PROTECTION
    if policy.store_response and _is_login_view(table.cls):
        yield Fault(
            "E031",
            "The view hands out a credential, which would be stored with its response.",
            "Exclude or exempt it, or give its policy store_response=False.",
        )
    yield from _check_identity(policy)
    yield from _check_database(table, policy)
    yield from _check_refusal_page(policy)
    if policy.mode != "receipt":
        yield from _check_commits_first(write, policy)


def view_attribute(table: Table, name: str) -> Any:
    """What the view's instances will have under this name, from `as_view()` or from the class."""
    return table.initkwargs.get(name, getattr(table.cls, name, None))


def _is_login_view(cls: type | None) -> bool:
    if cls is None:
        return False
    return any(dotted_name(base) in _LOGIN_VIEWS for base in cls.__mro__)


def _key_database(policy: Policy) -> str | None:
    """The alias that holds the policy's keys, or None if each request chooses one."""
    if callable(policy.using):
        return None
    return policy.using or _settings.default_database()


def _check_database(table: Table, policy: Policy) -> Iterator[Fault]:
    alias = _key_database(policy)
    if alias is None:
        return
    if alias not in _settings.databases():
        yield Fault(
            "E013",
            f"Keys are stored in {alias!r}, which the admin and the commands would miss.",
            "Add the alias to IDEMPOTENCY_DATABASES.",
        )
    if policy.mode != "receipt":
        return
    model_alias = _model_database(table)
    if model_alias is not None and model_alias != alias:
        yield Fault(
            "E014",
            f"The receipt is written to {alias!r} but the view's model to {model_alias!r}, "
            "so they cannot commit together.",
            f"Give the policy using={model_alias!r}, or use a reservation.",
        )


def _model_database(table: Table) -> str | None:
    """The alias that the view's model is written to, or None if the view names no model."""
    queryset = view_attribute(table, "queryset")
    if queryset is not None:
        if not hasattr(queryset, "model"):
            return None
        # With `select_for_update()`, a queryset asks the routers for the write database.
        return queryset.select_for_update().db
    model = _model_of(table)
    return router.db_for_write(model) if model else None


def _model_of(table: Table) -> type[Model] | None:
    for name in ("serializer_class", "form_class"):
        meta = getattr(view_attribute(table, name), "Meta", None)
        model = getattr(meta, "model", None)
        if model:
            return model
    if table.cls and issubclass(table.cls, SingleObjectMixin):
        return view_attribute(table, "model")
    return None


def _check_refusal_page(policy: Policy) -> Iterator[Fault]:
    name = policy.dialect._refusal_template
    if not name:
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
    if any(_is_atomic_wrapper(layer) for layer in _layers_around_claim(write)):
        if policy.mode == "resumable":
            fix = "Remove it: each receipt step has its own transaction."
        else:
            fix = "Move atomic() inside: put it on the handler, below @idempotent."
        problem = "An atomic() around the protection keeps the key from committing first."
        yield Fault("E016", problem, fix)
    alias = _key_database(policy)
    if alias in connections.settings and not connections.settings[alias]["AUTOCOMMIT"]:
        yield Fault(
            "E017",
            f"AUTOCOMMIT is off for {alias!r}, so the key cannot commit first.",
            "Turn it on, or give the policy using= with an alias that has it on.",
        )


def _layers_around_claim(write: Write) -> Iterator[object]:
    """The decorators' wrappers that a request is inside of when its key is claimed."""
    table = write.table
    if table.cls is None:
        yield from _layers_down_to_ours(write.callback)
        return
    yield from layers(write.callback)
    yield from layers(table.cls.dispatch)
    if table.entries[write.method].handler_claims_key:
        for name in table.handler_names(write.method):
            handler = written_handler(table.cls, getattr(table.cls, name, None))
            yield from _layers_down_to_ours(handler)


def _layers_down_to_ours(handler: object) -> list[object]:
    # `wraps` copies the marks outwards, so the last layer that has them is ours.
    return [layer for layer in layers(handler) if hasattr(layer, MARKS)]


def _is_atomic_wrapper(function: object) -> bool:
    """`@atomic` leaves no mark but its closure, also when `method_decorator` applies it."""
    decorators = [closure(function).get("self"), *method_decorators(function)]
    return any(
        decorator is transaction.atomic or isinstance(decorator, transaction.Atomic)
        for decorator in decorators
    )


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
    parts = list(_scope_parts(policy.scope or _settings.scope()))
    if parts:
        yield from _check_scope(parts)


def _check_scope(parts: list[Scope]) -> Iterator[Fault]:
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


def _scope_parts(scope: Scope) -> Iterator[Scope]:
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
