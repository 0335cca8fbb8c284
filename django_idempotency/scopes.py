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
from ._http.keys import Reading, reading
from ._http.refusals import KeyInvalid, is_header_name
from ._text import dotted_name, storable

if TYPE_CHECKING:
    from rest_framework.request import Request

__all__ = ["combine", "per_credential", "per_endpoint", "per_header", "per_user", "shared"]

_ALLOW_ANY = "rest_framework.permissions.AllowAny"
# Their tokens are logins: a user gets a new one, and is still the caller who sent the key.
_LOGIN_TOKENS = {"rest_framework.authtoken.models", "knox.models"}
_CREDENTIAL_HEADER = re.compile(r"authorization|[\w-]*(api-?key|(api|auth|access)-token)", re.I)
_Scope = Callable[[Any], str]
_NO_READING = Reading()


def per_credential(request: Request) -> str:
    """The token or API key row that authenticated the request, or the identity behind it."""
    credential: Any = getattr(request, "auth", None)
    if not isinstance(credential, Model) or reading.get(_NO_READING).auth_names_caller:
        return per_user(request)
    user, modules = _user(request), _modules(credential.__class__)
    if user and modules & _LOGIN_TOKENS and not reading.get(Reading()).is_before("2.0"):
        return user
    # An OAuth access token is replaced at each refresh; its application and user stay.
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
    """The authenticated user, whichever credential they used."""
    return _user(request) or _anonymous(request)


def per_header(name: str) -> _Scope:
    """The value of a header. A key sent without that header is refused."""
    if not is_header_name(name):
        raise ValueError(f"{name!r} is not a header name.")

    def scope(request: Request) -> str:
        if not (value := keys.one_value(name, request.headers.get(name, "").strip())):
            template = gettext_noop(
                "An idempotency key needs the %(header)s header to say whose it is."
            )
            raise KeyInvalid(template, header=name)
        return f"header:{name.lower()}:{value}"

    return scope


def per_endpoint(request: Request) -> str:
    """The host and path that were called, whoever calls them."""
    host, _ = split_domain_port(request.get_host())
    return f"endpoint:{host}{request.path}"


def shared(name: str) -> _Scope:
    """One scope for everyone whom the view lets in."""
    if not name:
        raise ValueError("A shared scope needs a name.")
    return lambda request: f"shared:{name}"


def combine(first: _Scope, second: _Scope, /, *more: _Scope) -> _Scope:
    """Callers share keys only if they agree in every one of these scopes."""
    return _Combined((first, second, *more))


@dataclass(frozen=True)
class _Combined:
    parts: tuple[_Scope, ...]

    def __call__(self, request: Request) -> str:
        texts = [keys.evaluate(part, request) for part in self.parts]
        schema = getattr(connection, "schema_name", "")
        if schema in texts and reading.get(Reading()).leaves_schema_out():
            texts.remove(schema)
            return texts[0] if len(texts) == 1 else json.dumps(texts)
        return json.dumps(texts)


def _unnamed_sender(request: Request) -> str:
    raise ImproperlyConfigured(
        'A webhook needs scope= to name its sender, such as scopes.shared("bank"). If the endpoint '
        "has received events without one, use scopes.per_endpoint."
    )


def _per_visitor(request: Request) -> str:
    """A cached form hands one key to many visitors, so the anonymous may not share a scope."""
    if _user(request) or getattr(request, "auth", None) is not None:
        return keys.evaluate(_settings.scope(), request)
    # As the request came with it. `META["CSRF_COOKIE"]` may have been made up or rotated since.
    if settings.CSRF_USE_SESSIONS:
        secret = request.session.get(CSRF_SESSION_KEY)
    else:
        secret = request.COOKIES.get(settings.CSRF_COOKIE_NAME)
    if not (secret and getattr(request, "csrf_processing_done", False)):
        template = gettext_noop(
            "An anonymous visitor's form needs a verified CSRF token to say whose key it is."
        )
        raise KeyInvalid(template)
    reading.get(Reading()).is_guest = True
    return f"csrf:{secret}"


def _supplied_by_project(request: Request) -> str:
    if not _settings.scope_is_set():
        raise ImproperlyConfigured(
            "This policy has no scope of its own. Give it scope=..., or set IDEMPOTENCY_SCOPE."
        )
    return keys.evaluate(_settings.scope(), request)


def _user(request: Request) -> str:
    by_auth = reading.get(_NO_READING).auth_names_caller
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
    for name, value in () if view else request.headers.items():
        if value and _CREDENTIAL_HEADER.fullmatch(name):
            raise ImproperlyConfigured(
                f"This request has the header {name} but no user, so its caller is no guest. "
                "Set request.user above @idempotent, or give the policy scope= to name the caller."
            )
    guest = reading.get(Reading())
    if guest.key and not keys.fits(guest.key, keys.ANY_UUID):
        template = gettext_noop(
            "Anonymous callers share their idempotency keys, so the key must be a random UUID."
        )
        raise KeyInvalid(template)
    if guest.key and keys.is_placeholder(guest.key):
        template = gettext_noop(
            "This idempotency key is a placeholder that other anonymous callers may send too. "
            "Generate a random UUID."
        )
        raise KeyInvalid(template)
    guest.is_guest = True
    return "anonymous"


# Who called, as a record says it


def _actor(user: Any, credential: Any) -> str:
    """Who called, for people to read. A token's str() and primary key can be its secret."""
    parts = []
    if getattr(user, "is_authenticated", False):
        name = user.get_username() if hasattr(user, "get_username") else ""
        parts.append(str(name or f"{user.__class__.__name__} {getattr(user, 'pk', '')}"))
    if application := getattr(credential, "application_id", None):
        parts.append(f"application {application}")
    elif isinstance(credential, Model) and isinstance(credential.pk, int):
        parts.append(f"{type(credential).__name__} {credential.pk}")
    elif isinstance(credential, Model) and not parts:
        parts.append(type(credential).__name__)
    return storable(", ".join(parts)) or "anonymous"


def _caller_id(user: Any) -> str:
    """Who called, in a form that outlasts a change of name. Empty if it was no user."""
    if not getattr(user, "is_authenticated", False) or getattr(user, "pk", None) is None:
        return ""
    if isinstance(user, Model):
        model = user._meta.concrete_model or type(user)
        # A proxy or a child of the user model is the same person.
        labels = [each._meta.label_lower for each in (model, *model._meta.get_parent_list())]
        kind = "user" if settings.AUTH_USER_MODEL.lower() in labels else labels[0]
    else:
        kind = user.__class__.__name__
    return storable(f"{kind}:{user.pk}")
