"""System checks: one id for each way in which a project can be misconfigured."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, router

from .. import _internals, _settings, scopes
from .._adapters.classes import IdempotentMixin
from .._adapters.drf import callers
from .._adapters.marks import MARKS, handler_marks, handler_names, is_users_own, policy_for
from .._adapters.routes import is_protected, routed_views, stand_in
from .._http.dialect import is_header_name
from .._http.policy import WRITE_METHODS, Policy


def _are_aliases(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and 0 < len(value) == len(set(value))
        and all(alias in connections for alias in value)
    )


_SETTINGS: list[tuple[str, str, Callable[[], Any], Callable[[Any], bool], str]] = [
    ("E001", "POLICY", _settings.policy, lambda value: isinstance(value, Policy),
     "the dotted path of a Policy"),
    ("E002", "SCOPE", _settings.scope, callable,
     "the dotted path of a callable(request)"),
    ("E003", "DATABASES", _settings.databases, _are_aliases,
     "a list of aliases from DATABASES, each named once"),
    ("E004", "REQUEST_ID_HEADER", _settings.request_id_header, is_header_name,
     'a header name, such as "X-Request-Id"'),
    ("E005", "MAX_RESPONSE_BYTES", _settings.max_response_bytes,
     lambda value: type(value) is int and value > 0, "a positive whole number"),
    ("E006", "RECONCILER", _settings.reconciler, lambda value: value is None or callable(value),
     "None or the dotted path of a callable(reservation)"),
]  # fmt: skip


def check_settings(**kwargs: Any) -> list[CheckMessage]:
    errors = []
    for code, name, read, is_valid, expected in _SETTINGS:
        try:
            problem = None if is_valid(read()) else "has an unusable value."
        except ImportError as error:
            problem = f"cannot be imported: {error}"
        if problem:
            errors.append(_error(code, f"IDEMPOTENCY_{name} {problem}", f"Set it to {expected}."))
    return errors


def check_views(**kwargs: Any) -> list[CheckMessage]:
    if not getattr(settings, "ROOT_URLCONF", None) or check_settings():
        return []
    found: dict[tuple[str, str | None], CheckMessage] = {}
    for callback in routed_views():
        for message in _check_route(callback):
            owner = getattr(callback, "cls", None) or getattr(callback, "view_class", callback)
            message.obj = f"{owner.__module__}.{getattr(owner, '__name__', owner)}"
            found.setdefault((message.obj, message.id), message)
    return list(found.values())


def _check_route(callback: Any) -> Iterator[CheckMessage]:
    plain_class = None if hasattr(callback, "cls") else getattr(callback, "view_class", None)
    plain_handlers = (getattr(plain_class, method.lower(), None) for method in WRITE_METHODS)
    if any(hasattr(function, MARKS) for function in (callback, *plain_handlers)):
        yield _error(
            "E007",
            "@idempotent is on a function that never gets a DRF request.",
            "Use a DRF view or @api_view, and decorate its class or handler, not dispatch.",
        )
    if not hasattr(callback, "cls"):
        return
    view = stand_in(callback)
    whole_class = isinstance(view, IdempotentMixin)
    methods = [method for method in sorted(WRITE_METHODS) if is_protected(view, method)]
    if getattr(view, "idempotency_policy", None) is not None and not (whole_class or methods):
        yield _error(
            "E008",
            "idempotency_policy is set, but nothing protects this view.",
            "Add IdempotentMixin as its first base class.",
        )
    for method in methods:
        try:
            policy = policy_for(view, method)
        except ImproperlyConfigured as error:
            yield _error("E009", str(error), "Use one of the presets, or Policy(...).")
            return
        if policy is not None:
            handlers = [
                _internals.written_handler(type(view), getattr(type(view), name, None))
                for name in handler_names(view, method)
            ]
            unmarked = takewhile(lambda handler: not hasattr(handler, MARKS), handlers)
            if not whole_class and any(map(is_users_own, unmarked)):
                yield _warning(
                    "W001",
                    "A method overrides or calls an idempotent one, and runs again on a retry.",
                    "Decorate that method too, or put @idempotent on the class.",
                )
            yield from _check_identity(view, policy)
            yield from _check_database(view, policy)
            if policy.mode == "reservation":
                lone_handlers = [] if whole_class else handlers
                yield from _check_commits_first(callback, policy, lone_handlers)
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
        yield _warning(
            "W002",
            "A handler is decorated, but its policy ignores the HTTP method that it serves.",
            "Give the decorator methods= with that method.",
        )


def _check_identity(view: Any, policy: Policy) -> Iterator[CheckMessage]:
    if policy.key_from is None and policy.dialect.key_header is None:
        yield _error(
            "E010",
            "The policy does not say where its key is.",
            "Give it key_from=, a callable(request) that returns the event's id.",
        )
    if policy.scope is scopes._supplied_by_project and not _settings.scope_is_set():
        yield _error(
            "E011",
            "The policy needs a scope that only the project can supply.",
            "Give it scope=, or set IDEMPOTENCY_SCOPE, to a callable that names the company.",
        )
    if parts := list(callers.scope_parts(policy.scope or _settings.scope())):
        yield from _check_scope(view, parts)


def _check_scope(view: Any, parts: list[Any]) -> Iterator[CheckMessage]:
    needs_a_user = scopes.per_credential in parts or scopes.per_user in parts
    by_header = f'scopes.per_header("{callers.api_key_header()}")'
    if needs_a_user and callers.never_has_a_user(view):
        yield _error(
            "E012",
            "The view admits callers by a permission but authenticates no user, "
            "so their keys cannot be told apart.",
            f"Use {by_header}, or scopes.shared(...) for a single caller.",
        )
    elif needs_a_user and callers.may_lack_a_user(view):
        yield _warning(
            "W006",
            "The view's permissions can admit a caller who is no user. Its scope needs a user, "
            "so that caller's requests fail if they have an idempotency key.",
            f"Give the policy scope=, a callable that uses {by_header} when there is no user. "
            "If all callers are users, add IsAuthenticated to permission_classes.",
        )
    if scopes._per_endpoint in parts:
        yield _warning(
            "W003",
            "The webhook's event ids are scoped by host and path. An event that reaches two URLs "
            "runs twice, and of two senders' events with one id at one URL, the second is dropped.",
            'Name the sender with scope=, such as scopes.shared("bank"). If the endpoint has '
            'already received events, keep their scope: return "endpoint:<host><path>".',
        )
    if scopes.per_credential in parts and callers.uses_knox(view):
        yield _warning(
            "W004",
            "Each knox login makes a new token, and so a new caller under per_credential: "
            "a retry after logging in again runs twice.",
            "Use scopes.per_user, in scope= or IDEMPOTENCY_SCOPE.",
        )
    if apps.is_installed("django_tenants") and all(map(callers.is_built_in, parts)):
        yield _warning(
            "W005",
            "django-tenants is installed, but the scope does not name the schema. Callers in two "
            "tenants can share keys, responses and downstream keys.",
            "In scope= or IDEMPOTENCY_SCOPE, use scopes.combine() to add a callable that returns "
            "connection.schema_name.",
        )


def _check_database(view: Any, policy: Policy) -> Iterator[CheckMessage]:
    if callable(policy.using):
        return
    alias = policy.using or _settings.default_database()
    if alias not in _settings.databases():
        yield _error(
            "E013",
            f"Keys are stored in {alias!r}, which the admin and the commands would miss.",
            "Add the alias to IDEMPOTENCY_DATABASES.",
        )
    if policy.mode == "receipt" and (model_alias := _write_database(view)) not in (None, alias):
        yield _error(
            "E014",
            f"The receipt is written to {alias!r} but the view's model to {model_alias!r}, "
            "so they cannot commit together.",
            f"Give the policy using={model_alias!r}, or use a reservation.",
        )


def _write_database(view: Any) -> str | None:
    if (queryset := getattr(view, "queryset", None)) is not None:
        return queryset.select_for_update().db if hasattr(queryset, "model") else None
    meta = getattr(getattr(view, "serializer_class", None), "Meta", None)
    return router.db_for_write(meta.model) if meta and hasattr(meta, "model") else None


def _check_commits_first(
    callback: Any, policy: Policy, lone_handlers: list[Any]
) -> Iterator[CheckMessage]:
    if lone_handlers and _internals.atomic_request_aliases(callback):
        yield _error(
            "E015",
            "Under ATOMIC_REQUESTS a reservation on a lone method cannot commit first.",
            "Put @idempotent on the class, or above @api_view.",
        )
    around = [*_internals.layers(callback), *_internals.layers(callback.cls.dispatch)]
    for handler in lone_handlers:
        layers = list(_internals.layers(handler))
        # `wraps` copies the marks outwards, so the last layer that has them is ours.
        around += [layer for layer in layers if hasattr(layer, MARKS)]
    if any(map(_internals.is_atomic_wrapper, around)):
        yield _error(
            "E016",
            "An atomic() around the reservation keeps it from committing first.",
            "Move atomic() inside: put it on the handler, below @idempotent.",
        )
    alias = None if callable(policy.using) else policy.using or _settings.default_database()
    if alias in connections.settings and not connections.settings[alias]["AUTOCOMMIT"]:
        yield _error(
            "E017",
            f"AUTOCOMMIT is off for {alias!r}, so a reservation cannot commit first.",
            "Turn it on, or give the policy using= with an alias that has it on.",
        )


def _error(code: str, message: str, hint: str) -> CheckMessage:
    return Error(message, hint=hint, id=f"django_idempotency.{code}")


def _warning(code: str, message: str, hint: str) -> CheckMessage:
    return Warning(message, hint=hint, id=f"django_idempotency.{code}")
