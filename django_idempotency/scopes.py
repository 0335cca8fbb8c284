"""Whose key it is. Callers in different scopes never see each other's keys.

A scope's text is hashed into the stored digest and kept nowhere else, so it may hold a secret.
For the same reason, the text that these functions give may never change.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Model
from django.http.request import split_domain_port

from . import _settings
from ._http import forms, headers, keys, refusals
from ._http.dialect import is_header_name
from ._text import dotted_name

if TYPE_CHECKING:
    from rest_framework.request import Request

    from ._http.policy import Scope

__all__ = ["combine", "per_credential", "per_header", "per_user", "shared"]

_ALLOW_ANY = "rest_framework.permissions.AllowAny"
# On a request to a protected ninja operation: whether the operation has `auth`.
_AUTH_NAMES_CALLER = "_idempotency_auth_names_caller"
# On a request that was given an anonymous caller's scope.
_TAKEN_FOR_GUEST = "_idempotency_taken_for_guest"


def per_credential(request: Request) -> str:
    """The token or API key row that authenticated the request, or the identity behind it."""
    credential: Any = getattr(request, "auth", None)
    if not isinstance(credential, Model) or getattr(request, _AUTH_NAMES_CALLER, False):
        return per_user(request)
    user = _user(request)
    # An OAuth access token is replaced at each refresh; its application and user stay.
    if any(base.__module__ == "oauth2_provider.models" for base in type(credential).__mro__):
        application = getattr(credential, "application_id", None)
        if application is None and not user:
            raise ImproperlyConfigured(
                "This OAuth token has neither an application nor a user, so a retry with a renewed "
                "token would run again. Give the policy scope=, a callable that names the client."
            )
        return f"oauth:{application or ''}:{user}"
    return f"credential:{_row(credential)}:{user}"


def per_user(request: Request) -> str:
    """The authenticated user, whichever credential they used."""
    return _user(request) or _anonymous(request)


def per_header(name: str) -> Scope:
    """The value of a header. A key sent without that header is refused."""
    if not is_header_name(name):
        raise ValueError(f"{name!r} is not a header name.")

    def scope(request: Request) -> str:
        if not (value := headers.one_value(name, request.headers.get(name, "").strip())):
            raise refusals.scope_header_missing(name)
        return f"header:{name.lower()}:{value}"

    return scope


def shared(name: str) -> Scope:
    """One scope for everyone whom the view lets in."""
    if not name:
        raise ValueError("A shared scope needs a name.")
    return lambda request: f"shared:{name}"


def combine(first: Scope, second: Scope, /, *more: Scope) -> Scope:
    """Callers share keys only if they agree in every one of these scopes."""
    return _Combined((first, second, *more))


@dataclass(frozen=True)
class _Combined:
    parts: tuple[Scope, ...]

    def __call__(self, request: Request) -> str:
        return json.dumps([_evaluate(part, request) for part in self.parts])


def _per_endpoint(request: Request) -> str:
    host, _ = split_domain_port(request.get_host())
    return f"endpoint:{host}{request.path}"


def _per_visitor(request: Request) -> str:
    """A cached form hands one key to many visitors, so the anonymous may not share a scope."""
    if _user(request) or getattr(request, "auth", None) is not None:
        return _evaluate(_settings.scope(), request)
    if not (secret := forms.verified_csrf_secret(request)):
        raise refusals.visitor_unknown()
    setattr(request, _TAKEN_FOR_GUEST, True)
    return f"csrf:{secret}"


def _supplied_by_project(request: Request) -> str:
    if not _settings.scope_is_set():
        raise ImproperlyConfigured(
            "This policy has no scope of its own. Give it scope=..., or set IDEMPOTENCY_SCOPE."
        )
    return _evaluate(_settings.scope(), request)


def _evaluate(scope: Callable[[Request], object], request: Request) -> str:
    value = scope(request)
    if isinstance(value, bool) or not isinstance(value, str | int | UUID) or value == "":
        raise ImproperlyConfigured(
            f"The idempotency scope {scope!r} gave an empty or unusable {type(value).__name__}. "
            "It must give a string that says whose key this is."
        )
    return str(value)


def _user(request: Request) -> str:
    by_auth = getattr(request, _AUTH_NAMES_CALLER, False)
    user: Any = request.auth if by_auth else getattr(request, "user", None)
    if by_auth and not _is_user(user):
        raise ImproperlyConfigured(
            f"The operation's auth gave a {type(user).__name__}, which is no user. Return the user "
            "from it, or give the policy scope=, a callable that names the caller by request.auth."
        )
    if not getattr(user, "is_authenticated", False):
        return ""
    if getattr(user, "pk", None) is None:
        raise ImproperlyConfigured(
            "request.user has no pk to tell it from other users. Give the policy its own scope."
        )
    return _row(user) if isinstance(user, Model) else f"{user.__class__.__name__}:{user.pk}"


def _is_user(candidate: object) -> bool:
    return getattr(candidate, "is_authenticated", False) is True


def _row(instance: Model) -> str:
    # A missing pk would be the same for all callers, and a generated one new for each retry.
    pk: Any = instance._meta.pk
    is_generated = instance._state.adding and (pk.has_default() or pk.has_db_default())
    if is_generated or instance.pk in (None, ""):
        raise ImproperlyConfigured(
            f"The {instance._meta.object_name} that authenticated this request is not a saved "
            "row, so its pk does not tell who is calling. Give the policy its own scope."
        )
    label = (instance._meta.concrete_model or instance)._meta.label_lower
    return f"{'user' if label == settings.AUTH_USER_MODEL.lower() else label}:{instance.pk}"


def _anonymous(request: Any) -> str:
    view = getattr(request, "parser_context", {}).get("view")  # Only DRF has permission classes.
    permissions = view.get_permissions() if view else ()
    is_open = all(dotted_name(each) == _ALLOW_ANY for each in permissions)
    if getattr(request, "auth", None) is not None or not is_open:
        name = type(view).__name__ if view else "This view"
        raise ImproperlyConfigured(
            f"{name} admits callers by a permission or a token but has no user, so "
            "their idempotency keys cannot be told apart. Use scopes.per_header(...) with the "
            "header that identifies them, or scopes.shared(...) if they are all one caller."
        )
    if not keys.fits(request.idempotency.key, keys.ANY_UUID):
        raise refusals.key_guessable()
    if keys.is_placeholder(request.idempotency.key):
        raise refusals.key_is_placeholder()
    setattr(request, _TAKEN_FOR_GUEST, True)
    return "anonymous"
