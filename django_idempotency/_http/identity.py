"""Reads from a request its key, whose it is, and where it is stored."""

from __future__ import annotations

from collections.abc import Callable
from traceback import walk_tb
from typing import Any
from uuid import UUID

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db.models import Model

from .. import _ids, _settings, scopes
from .._core.attempt import Attempt
from .._core.events import logger
from .._core.operation import TurnedAway
from .._core.outcome import unavailable_if_transient
from .._text import dotted_name, storable
from ..models import Record, UtcNow
from . import headers, keys, refusals
from .headers import header
from .policy import Policy

_Hook = Callable[[Any], object]

# What parsing and indexing raise on data that they did not expect. SyntaxError is XML's.
_WRONG_SHAPE = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RecursionError,
    StopIteration,
    SyntaxError,
    TypeError,
    ValidationError,
    ValueError,
)


def identify(request: Any, policy: Policy, attempt: Attempt, key_from: _Hook | None) -> str | None:
    """Give the attempt its key, and return the digest. None if there is no key."""
    # Version 1.0 took a repeated header's joined text for its value, and those keys must replay.
    with headers.left_joined() as repeated:
        try:
            digest = _read_digest(request, policy, attempt, key_from)
        except TurnedAway:
            if not repeated:
                raise
            digest = None
    if not repeated or (
        digest and record_stands(digest, _settings.database(policy.using, request))
    ):
        return digest
    return _read_digest(request, policy, attempt, key_from)


def record_stands(digest: str, alias: str) -> bool:
    with unavailable_if_transient():
        records = Record.objects.using(alias).filter(digest=digest)
        return records.exclude(expires_at__lte=UtcNow()).exists()


def _read_digest(
    request: Any, policy: Policy, attempt: Attempt, key_from: _Hook | None
) -> str | None:
    attempt.key = key = _read_key(request, policy, key_from)
    if key is None:
        return None
    return _ids.digest(scopes._evaluate(policy.scope or _settings.scope(), request), key)


def _read_key(request: Any, policy: Policy, key_from: _Hook | None) -> str | None:
    name = policy.dialect.key_header
    key: object
    if key_from:
        key = _from_hook(request, key_from, policy)
    elif name is None:
        raise ImproperlyConfigured("This policy has no key header. Give it key_from=...")
    else:
        key = _from_header(request, name, quoted=policy.dialect.quoted_key)
        if key is None and policy._requires_key(request):
            raise refusals.header_required(name)
    if key is None:
        return None
    if type(key) in (int, UUID):
        key = str(key)
    if not isinstance(key, str) or not keys.fits(key, policy.key_format):
        raise refusals.key_invalid(policy.key_format)
    return _ids.normalised(key)


def _from_hook(request: Any, key_from: _Hook, policy: Policy) -> object:
    try:
        key = key_from(request)
    except _WRONG_SHAPE as error:
        if isinstance(error, KeyError) and not policy._requires_key(request):
            return None
        # A body of another shape, or a bug. Neither may pass for "no key was sent".
        _log_hook_error(error)
        raise refusals.identifier_required() from error
    if key is None and policy._requires_key(request):
        raise refusals.identifier_required()
    return key


def _log_hook_error(error: Exception) -> None:
    """Its type and places only: its message can quote the body."""
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in walk_tb(error.__traceback__)]
    logger.warning("key_from raised %s at %s", dotted_name(error), " > ".join(places[1:6]))


def _from_header(request: Any, name: str, *, quoted: bool) -> str | None:
    value = header(request, name)
    if value is None:
        return None
    return headers.one_value(name, str(value).strip(" \t"), quoted=quoted)


def actor(user: Any, credential: Any) -> str:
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
    return ", ".join(parts) or "anonymous"


def caller_id(user: Any) -> str:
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
