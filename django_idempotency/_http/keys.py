"""Reads from a request its key, and the digests under which that may be stored."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from traceback import walk_tb
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.http import HttpRequest
from django.utils.functional import Promise
from django.utils.translation import gettext_lazy as _
from django.utils.translation import gettext_noop

from .. import _ids, _settings, signals
from .._ids import MAX_KEY_LENGTH, UUID_PATTERN
from .._text import dotted_name
from .pages import FORM_FIELD
from .refusals import KeyInvalid, KeyRequired

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

_Hook = Callable[[Any], object]
# The releases that read some request's key or scope differently than the one before, newest first.
_RELEASES = ("2.0", "1.1", "1.0")


@dataclass(frozen=True)
class KeyFormat:
    """The keys that a policy accepts.

    `pattern` must match the whole key. `description` ends the sentence "The key must be ...".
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
    return uuid.startswith(_EXAMPLE_UUIDS) or len(set(uuid) - {"-"}) <= 5


def key_from_field(request: HttpRequest) -> str | None:
    return request.POST.get(FORM_FIELD)


# The key and its scope


@dataclass
class Reading:
    """One request's key and scope. Our scopes find it in `reading`, whoever calls them."""

    # Under ninja, an operation's `auth` alone says who is calling.
    auth_names_caller: bool = False
    key: str | None = None
    # The release whose way of reading is in use, and those that changed it for this request.
    release: str = _RELEASES[0]
    changed_in: set[str] = field(default_factory=set)
    is_guest: bool = False
    refusal: KeyInvalid | None = None
    # Called if the request has a key, or needs one.
    before_use: Callable[[], object] = bool
    _names_schema = _is_without_schema = False

    def is_before(self, release: str) -> bool:
        """Asked by code that has read this request differently since that release."""
        self.changed_in.add(release)
        return self.release < release

    def leaves_schema_out(self) -> bool:
        """Asked by a scope that names the tenant's schema, which before 2.0 it did not have to."""
        self._names_schema = True
        return self.is_before("2.0") and self._is_without_schema

    def digests(self, request: Any, policy: Any, read_key: Callable[[], str | None]) -> list[str]:
        """Today's digest, and then any that an earlier release gave, since those keys must replay.

        The first is empty if there is no key, or if `refusal` says why it cannot be used.
        """
        found: list[str] = []
        key, is_settled, token = None, False, reading.set(self)
        try:
            for self.release in _RELEASES:
                digests = []
                try:
                    if not is_settled:
                        self.key = None
                        self.key = read_key()
                        is_settled = not self.changed_in  # Also, `key_from` may consume the body.
                    if self.key is not None:
                        self.before_use()
                        digests.append(_ids.digest(self._scope(request, policy), self.key))
                        if found and self._names_schema:
                            digests.append(self._without_schema(request, policy, self.key))
                except KeyInvalid as refusal:
                    self.before_use()
                    self.refusal = self.refusal if found else refusal
                if digests or not found:
                    key = key or self.key
                    found += digests or [""]
                if not self.changed_in or min(self.changed_in) > self.release:
                    break
        finally:
            self.key = key
            reading.reset(token)
        return list(dict.fromkeys(found))

    def _without_schema(self, request: Any, policy: Any, key: str) -> str:
        self._is_without_schema = True
        try:
            return _ids.digest(self._scope(request, policy), key)
        finally:
            self._is_without_schema = False

    def _scope(self, request: Any, policy: Any) -> str:
        scope, name = evaluate(policy.scope or _settings.scope(), request), policy.dialect._account
        if (
            name
            and (account := (header(request, name) or "").strip())
            and not self.is_before("2.0")
        ):
            return json.dumps(["account", scope, one_value(name, account)])
        return scope


reading: ContextVar[Reading] = ContextVar("reading")


def evaluate(scope: _Hook, request: Any) -> str:
    value = scope(request)
    if isinstance(value, bool) or not isinstance(value, str | int | UUID) or value == "":
        raise ImproperlyConfigured(
            f"The idempotency scope {scope!r} gave an empty or unusable {type(value).__name__}. "
            "It must give a string that says whose key this is."
        )
    return str(value)


def read_key(request: Any, policy: Any, key_from: _Hook | None) -> str | None:
    name = policy.dialect.key_header
    key: object
    if key_from:
        try:
            key = key_from(request)
        except _WRONG_SHAPE as error:
            if isinstance(error, KeyError) and not _is_required(request, policy):
                return None
            # A body of another shape, or a bug. Neither may pass for "no key was sent".
            _log_hook_error(error)
            raise key_required(None) from error
    elif name is None:
        raise ImproperlyConfigured("This policy has no key header. Give it key_from=...")
    elif (key := header(request, name)) is not None:
        key = one_value(name, str(key).strip(" \t"), quoted=policy.dialect.quoted_key)
    if key is None and _is_required(request, policy):
        raise key_required(None if key_from else name)
    return None if key is None else valid_key(key, policy.key_format)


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


def _is_required(request: Any, policy: Any) -> bool:
    return bool(policy.required(request) if callable(policy.required) else policy.required)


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
    facts = dotted_name(error), " > ".join(places[1:6])
    signals._log(logging.WARNING, "key_from raised %s at %s", *facts)


# Headers. Servers join a repeated one's lines with commas, and a comma may also be in a value.

# A structured-field string and its parameters, which mean nothing to a key (RFC 8941).
_TEXT = r'(?:[^"\\]|\\["\\])*+'
_PARAMETER = rf'; *+[a-z*][a-z0-9_.*-]*+(?:=(?:"{_TEXT}"|[^\s",;]++))?'
_QUOTED = re.compile(rf'"({_TEXT})"(?:{_PARAMETER})*+')
_ITEM = re.compile(rf'{_QUOTED.pattern}|[^\s",]++')
_ITEMS = re.compile(rf"(?:{_ITEM.pattern})(?:[ \t]*+,[ \t]*+(?:{_ITEM.pattern}))*+")


def header(request: HttpRequest, name: str) -> str | None:
    """One request header, without the cost of building `request.headers`."""
    return request.META.get("HTTP_" + name.upper().replace("-", "_"))


def one_value(name: str, text: str, *, quoted: bool = False) -> str:
    """The value that a header's text holds, however often. Different values are refused."""
    values = _distinct_values(text, quoted=quoted) if "," in text else [text]
    if values != [text] and reading.get(Reading()).is_before("1.1"):
        values = [text]
    if len(values) > 1:
        template = gettext_noop(
            "The %(header)s header was sent more than once, with different values. Send one."
        )
        raise KeyInvalid(template, header=name)
    return _unquoted(values[0]) if quoted else values[0]


def _distinct_values(text: str, *, quoted: bool) -> list[str]:
    if quoted and '"' in text and _ITEMS.fullmatch(text):
        items = (match[0] for match in _ITEM.finditer(text))
        return list({_ids.normalised(_unquoted(item)): item for item in items}.values())
    pieces = text.split(",")
    trimmed = [piece.strip(" \t") for piece in pieces]
    if any(trimmed) and all(fits(each, ANY_UUID) for each in trimmed if each):
        return list({each.lower(): each for each in trimmed if each}.values())
    # A value with commas of its own repeats as a run of pieces.
    for run in range(1, len(pieces) // 2 + 1):
        if len(pieces) % run == 0 and trimmed[run:] == trimmed[:-run]:
            return [",".join(pieces[:run]).strip(" \t")]
    return [text]


def _unquoted(value: str) -> str:
    if not value.startswith('"'):
        return value
    if not (match := _QUOTED.fullmatch(value)):
        raise KeyInvalid(
            gettext_noop("The idempotency key opens with a quote but is not one quoted string.")
        )
    return re.sub(r"\\(.)", r"\1", match[1])
