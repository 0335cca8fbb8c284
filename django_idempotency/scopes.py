"""Whose key it is. Callers in different scopes never see each other's keys.

A scope's text is hashed into the stored digest and kept nowhere else, so it may hold a secret.
For the same reason, the text that these functions give may never change.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.db.models import Model
from django.http.request import split_domain_port
from django.middleware.csrf import CSRF_SESSION_KEY
from django.utils.translation import gettext_noop

from . import _settings
from ._http import keys
from ._http.headers import one_value
from ._http.readings import current_reading, evaluate
from ._http.refusals import KeyInvalid, is_header_name
from ._text import dotted_name

if TYPE_CHECKING:
    from rest_framework.request import Request

__all__ = ["combine", "per_credential", "per_endpoint", "per_header", "per_user", "shared"]

_ALLOW_ANY = "rest_framework.permissions.AllowAny"
# Their tokens are logins: a user gets a new one, and is still the caller who sent the key.
_LOGIN_TOKENS = {"rest_framework.authtoken.models", "knox.models"}
_CREDENTIAL_HEADER = re.compile(r"authorization|[\w-]*(api-?key|(api|auth|access)-token)", re.I)
_Scope = Callable[[Any], str]


def per_credential(request: Request) -> str:
    """The default scope: each API key or OAuth application of a user has keys of its own.

    With a session, a JWT, or DRF's or knox's tokens, the caller is the user. So a retry after a new
    login still replays.

    Args:
        request: The authenticated request.
    """
    reading = current_reading()
    credential: Any = getattr(request, "auth", None)
    if not isinstance(credential, Model) or reading.auth_names_caller:
        return per_user(request)
    user = _user(request)
    modules = _modules(credential.__class__)
    if user and modules & _LOGIN_TOKENS and reading.digest_rules.login_token_is_its_user:
        return user
    # An OAuth access token is replaced at each refresh, but its application and user stay.
    if "oauth2_provider.models" in modules:
        application = getattr(credential, "application_id", None)
        if application is None and not user:
            raise ImproperlyConfigured(
                "This OAuth token has neither an application nor a user, so a retry with a renewed "
                "token would run again. Give the policy scope=, a callable that names the client."
            )
        return f"oauth:{application or ''}:{user}"
    return f"credential:{_row(credential)}:{user}"


@cache
def _modules(cls: type) -> set[str]:
    return {base.__module__ for base in cls.__mro__}


def per_user(request: Request) -> str:
    """Each user has keys of their own, whichever credential they use.

    Anonymous callers share one scope, so their keys must be random UUIDs.

    Args:
        request: The authenticated request.
    """
    return _user(request) or _anonymous(request)


def per_header(name: str) -> _Scope:
    """A scope in which each value of a header has keys of its own.

    Args:
        name: The header, which the view's checks must have verified. A key that is sent without
            it is refused.
    """
    if not is_header_name(name):
        raise ValueError(f"{name!r} is not a header name.")

    def scope(request: Request) -> str:
        text = request.headers.get(name, "").strip()
        value = one_value(name, text, current_reading().digest_rules)
        if not value:
            template = gettext_noop(
                "An idempotency key needs the %(header)s header to say whose it is."
            )
            raise KeyInvalid(template, header=name)
        return f"header:{name.lower()}:{value}"

    return scope


def per_endpoint(request: Request) -> str:
    """Each host and path has keys of its own, whoever calls it.

    Args:
        request: The request, whose sender the view's checks must have verified.
    """
    host, _ = split_domain_port(request.get_host())
    return f"endpoint:{host}{request.path}"


def shared(name: str) -> _Scope:
    """A scope for everyone whom the view lets in, such as one sender of webhooks.

    Args:
        name: The scope's lasting name. Views with the same name share their keys.
    """
    if not name:
        raise ValueError("A shared scope needs a name.")
    return lambda request: f"shared:{name}"


def combine(first: _Scope, second: _Scope, /, *more: _Scope) -> _Scope:
    """A scope in which callers share keys only if they agree in every one of these.

    Args:
        first: A scope, such as a callable that names the request's tenant.
        second: Another, such as `per_credential`.
        *more: Any others. Their order is part of every stored key, so it must not change.
    """
    return _Combined((first, second, *more))


@dataclass(frozen=True)
class _Combined:
    parts: tuple[_Scope, ...]

    def __call__(self, request: Request) -> str:
        texts = [evaluate(part, request) for part in self.parts]
        schema = getattr(connection, "schema_name", "")
        if schema in texts and not current_reading().digest_rules.includes_schema:
            texts.remove(schema)
            if len(texts) == 1:
                return texts[0]
        return json.dumps(texts)


def _unnamed_sender(request: Request) -> str:
    raise ImproperlyConfigured(
        'A webhook needs scope= to name its sender, such as scopes.shared("bank"). If the endpoint '
        "has received events without one, use scopes.per_endpoint."
    )


def _per_visitor(request: Request) -> str:
    """A cached form hands one key to many visitors, so the anonymous may not share a scope."""
    if _user(request) or getattr(request, "auth", None) is not None:
        return evaluate(_settings.scope(), request)
    # This is the secret that the request came with. `META["CSRF_COOKIE"]` may be a newer one.
    if settings.CSRF_USE_SESSIONS:
        secret = request.session.get(CSRF_SESSION_KEY)
    else:
        secret = request.COOKIES.get(settings.CSRF_COOKIE_NAME)
    if not (secret and getattr(request, "csrf_processing_done", False)):
        template = gettext_noop(
            "An anonymous visitor's form needs a verified CSRF token to say whose key it is."
        )
        raise KeyInvalid(template)
    current_reading().is_guest = True
    return f"csrf:{secret}"


def _supplied_by_project(request: Request) -> str:
    if not _settings.scope_is_set():
        raise ImproperlyConfigured(
            "This policy has no scope of its own. Give it scope=..., or set IDEMPOTENCY_SCOPE."
        )
    return evaluate(_settings.scope(), request)


def _user(request: Request) -> str:
    by_auth = current_reading().auth_names_caller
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
    if isinstance(user, Model):
        return _row(user)
    return f"{user.__class__.__name__}:{user.pk}"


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
    kind = "user" if label == settings.AUTH_USER_MODEL.lower() else label
    return f"{kind}:{instance.pk}"


def _anonymous(request: Any) -> str:
    view = getattr(request, "parser_context", {}).get("view")  # Only DRF's request has one.
    _require_open_to_all(request, view)
    if view is None:
        _require_no_credential(request)
    reading = current_reading()
    if reading.key:
        _require_random_uuid(reading.key)
    reading.is_guest = True
    return "anonymous"


def _require_open_to_all(request: Any, view: Any) -> None:
    permissions = view.get_permissions() if view else ()
    is_open = all(dotted_name(permission) == _ALLOW_ANY for permission in permissions)
    if getattr(request, "auth", None) is not None or not is_open:
        name = type(view).__name__ if view else "This view"
        raise ImproperlyConfigured(
            f"{name} admits callers by a permission or a token but has no user, so "
            "their idempotency keys cannot be told apart. Use scopes.per_header(...) with the "
            "header that identifies them, or scopes.shared(...) if they are all one caller."
        )


def _require_no_credential(request: Any) -> None:
    for name, value in request.headers.items():
        if value and _CREDENTIAL_HEADER.fullmatch(name):
            raise ImproperlyConfigured(
                f"This request has the header {name} but no user, so its caller is no guest. "
                "Set request.user above @idempotent, or give the policy scope= to name the caller."
            )


def _require_random_uuid(key: str) -> None:
    if not keys.fits(key, keys.ANY_UUID):
        template = gettext_noop(
            "Anonymous callers share their idempotency keys, so the key must be a random UUID."
        )
        raise KeyInvalid(template)
    if keys.is_placeholder(key):
        template = gettext_noop(
            "This idempotency key is a placeholder that other anonymous callers may send too. "
            "Generate a random UUID."
        )
        raise KeyInvalid(template)
