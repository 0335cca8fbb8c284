"""Checks that a view's policy can find a request's key, and tell whose it is."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.core.checks import CheckMessage

from .. import _settings, scopes
from .._adapters.drf import callers
from .._http.policy import Policy
from .messages import error, warning


def check_identity(
    view: Any, policy: Policy, *, anonymous_pass: bool = False
) -> Iterator[CheckMessage]:
    if policy.key_from is None and policy.dialect.key_header is None:
        yield error(
            "E010",
            "The policy does not say where its key is.",
            "Give it key_from=, a callable(request) that returns the event's id.",
        )
    if policy.scope is scopes._supplied_by_project and not _settings.scope_is_set():
        yield error(
            "E011",
            "The policy needs a scope that only the project can supply.",
            "Give it scope=, or set IDEMPOTENCY_SCOPE, to a callable that names the company.",
        )
    if parts := list(callers.scope_parts(policy.scope or _settings.scope())):
        yield from _check_scope(view, parts, anonymous_pass)


def _check_scope(view: Any, parts: list[Any], anonymous_pass: bool) -> Iterator[CheckMessage]:
    needs_a_user = not anonymous_pass and (
        scopes.per_credential in parts or scopes.per_user in parts
    )
    by_header = f'scopes.per_header("{callers.api_key_header()}")'
    if needs_a_user and callers.never_has_a_user(view):
        yield error(
            "E012",
            "The view admits callers by a permission but authenticates no user, "
            "so their keys cannot be told apart.",
            f"Use {by_header}, or scopes.shared(...) for a single caller.",
        )
    elif needs_a_user and callers.may_lack_a_user(view):
        yield warning(
            "W006",
            "The view's permissions can admit a caller who is no user. Its scope needs a user, "
            "so that caller's requests fail if they have an idempotency key.",
            f"Give the policy scope=, a callable that uses {by_header} when there is no user. "
            "If all callers are users, add IsAuthenticated to permission_classes.",
        )
    if scopes._per_endpoint in parts:
        yield warning(
            "W003",
            "The webhook's event ids are scoped by host and path. An event that reaches two URLs "
            "runs twice, and of two senders' events with one id at one URL, the second is dropped.",
            'Name the sender with scope=, such as scopes.shared("bank"). If the endpoint has '
            'already received events, keep their scope: return "endpoint:<host><path>".',
        )
    if scopes.per_credential in parts and callers.uses_knox(view):
        yield warning(
            "W004",
            "Each knox login makes a new token, and so a new caller under per_credential: "
            "a retry after logging in again runs twice.",
            "Use scopes.per_user, in scope= or IDEMPOTENCY_SCOPE.",
        )
    if apps.is_installed("django_tenants") and all(map(callers.is_built_in, parts)):
        yield warning(
            "W005",
            "django-tenants is installed, but the scope does not name the schema. Callers in two "
            "tenants can share keys, responses and downstream keys.",
            "In scope= or IDEMPOTENCY_SCOPE, use scopes.combine() to add a callable that returns "
            "connection.schema_name.",
        )
