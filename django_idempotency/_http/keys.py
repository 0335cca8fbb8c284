"""Which keys are valid, and where a request has its own."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from traceback import walk_tb
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.http import HttpRequest
from django.utils.functional import Promise
from django.utils.translation import gettext_lazy as _
from django.utils.translation import gettext_noop

from .. import _ids, signals
from .._ids import MAX_KEY_LENGTH, UUID_PATTERN, DigestRules
from .._text import dotted_name
from .headers import header, one_value
from .pages import FORM_FIELD
from .refusals import KeyInvalid, KeyRequired

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

    from .policy import Policy


@dataclass(frozen=True)
class KeyFormat:
    """The keys that a policy accepts. None may be longer than 255 characters.

    Attributes:
        pattern: A regular expression that the whole key must match.
        description: For the client. It ends the sentence "The idempotency key must be ...".
    """

    pattern: str
    description: StrOrPromise

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str) or not isinstance(self.description, str | Promise):
            raise ValueError("A KeyFormat needs a pattern, as a string, and a description.")
        try:
            re.compile(self.pattern, re.ASCII)
        except re.error as error:
            raise ValueError(f"KeyFormat.pattern is no regular expression: {error}") from error


PRINTABLE_ASCII = KeyFormat(r"[ -~]{1,255}", _("1 to 255 printable ASCII characters"))
ANY_UUID = KeyFormat(UUID_PATTERN, _("a UUID"))

# How well-known examples begin. People make a "new" key from one by changing its end.
_EXAMPLE_UUIDS = (
    "3fa85f64-5717",  # Swagger UI
    "497f6eca-6276",  # Redoc
    "046b6c7f-0b8a",  # OpenAPI Generator
    "38400000-8cf0",  # OpenAPI Generator
    "f81d4fae-7dec",  # RFC 4122
    "8e03978e-40d5",  # The IETF's draft of Idempotency-Key
    "123e4567-e89b",
    "550e8400-e29b",
    "01234567-89ab",
    "12345678-1234",
)


def fits(key: str, key_format: KeyFormat) -> bool:
    # Whatever a pattern allows, the key has to fit its column and be safe to show.
    return (
        0 < len(key) <= MAX_KEY_LENGTH
        and key.isprintable()
        and re.fullmatch(key_format.pattern, key, re.ASCII) is not None
    )


def is_placeholder(uuid: str) -> bool:
    """For a UUID in lower case. About one random UUID in a trillion is taken for one."""
    different_digits = len(set(uuid) - {"-"})
    return uuid.startswith(_EXAMPLE_UUIDS) or different_digits <= 5


def key_from_field(request: HttpRequest) -> str | None:
    return request.POST.get(FORM_FIELD)


def from_header(request: Any, policy: Policy, digest_rules: DigestRules) -> str | None:
    """None if it has no key and needs none. Raises `KeyInvalid`."""
    name = policy.dialect.key_header
    if name is None:
        raise ImproperlyConfigured("This policy has no key header. Give it key_from=...")
    text = header(request, name)
    if text is not None:
        key = one_value(
            name, str(text).strip(" \t"), digest_rules, quoted=policy.dialect.quoted_key
        )
        return valid_key(key, policy.key_format)
    if _is_required(request, policy):
        raise key_required(name)
    return None


def from_hook(request: Any, policy: Policy, key_from: Callable[[Any], object]) -> str | None:
    """None if it has no key and needs none. Raises `KeyInvalid`."""
    try:
        key = key_from(request)
    except _WRONG_SHAPE as error:
        if isinstance(error, KeyError) and not _is_required(request, policy):
            return None
        # It is a body of another shape, or a bug. Neither may pass for "no key was sent".
        _log_hook_error(error)
        raise key_required(None) from error
    if key is not None:
        return valid_key(key, policy.key_format)
    if _is_required(request, policy):
        raise key_required(None)
    return None


def valid_key(key: object, key_format: KeyFormat) -> str:
    if isinstance(key, tuple) and key:
        return json.dumps([valid_key(part, key_format) for part in key], ensure_ascii=False)
    if type(key) in (int, UUID):
        key = str(key)
    if not isinstance(key, str) or not fits(key, key_format):
        raise key_invalid(key_format)
    return _ids.normalised(key)


def key_invalid(key_format: KeyFormat) -> KeyInvalid:
    template = gettext_noop("The idempotency key must be %(format)s.")
    return KeyInvalid(template, format=key_format.description)


def key_required(header: str | None) -> KeyRequired:
    if header is None:
        template = gettext_noop("This request lacks the identifier that is its idempotency key.")
    else:
        template = gettext_noop("This request needs an idempotency key in the %(header)s header.")
    return KeyRequired(template, header=header)


def _is_required(request: Any, policy: Policy) -> bool:
    if callable(policy.required):
        return bool(policy.required(request))
    return policy.required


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


def _log_hook_error(error: Exception) -> None:
    """Its type and places only: its message can quote the body."""
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in walk_tb(error.__traceback__)]
    where = " > ".join(places[1:6])
    signals._log(logging.WARNING, "key_from raised %s at %s", dotted_name(error), where)
