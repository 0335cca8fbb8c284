"""What tells a true retry from a key that was used for something else.

A stored fingerprint is a fast hash, against which a reader of the table could try every PIN. So
the values of secret fields stay out of it, and are compared by a second hash that needs SECRET_KEY.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from functools import lru_cache
from typing import NamedTuple
from uuid import UUID

from django.conf import settings
from django.db.models import Model
from django.utils.crypto import salted_hmac

from . import annotated
from .canonical import MAX_DEPTH, TooDeep, canonical, sha256

TOO_DEEP = "They are nested too deeply"
# An enum of these types has always been compared as one of them.
_HAS_OWN_SPELLING = (float, bytes, Decimal, UUID, date, time, timedelta)
_SECRET_WORDS = ("pass", "senha", "pin", "cvv", "cvc", "otp", "secret")
_SECRET_WORD = re.compile(
    r".*(pass(word|wd|phrase|code)|senha|cvv|cvc).*|.*secret(s|key)?"
    r"|(new|old|card|user|sms)?(pin|t?otp)(code|number)?s?"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# In canonical text, the rest of a member's name, and one token of a value.
_REST_OF_NAME = r'(?:[^"\\]|\\u){0,200}+":'
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}]|[^][{}",:]+')
_SALT = "django_idempotency.fingerprint"
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


# What a step stores in place of a hash of its arguments, if any of them may hold a secret.
_ONLY_KEYED = "f1:keyed"


class Fingerprint(NamedTuple):
    # Without the values of secrets. A record stores it, and downstream keys derive from it.
    redacted: str = ""
    # Of everything, as it was written.
    raw: str = ""
    # Of everything, with equal values written alike.
    normalised: str = ""

    @classmethod
    def of(cls, version: str, text: str, secret_names: Collection[str] = ()) -> "Fingerprint":
        """`text` holds canonical data."""
        raw = _hashed(version, text)
        without_secrets = _less_secrets(text, secret_names)
        redacted = _hashed(version, without_secrets) if without_secrets else raw
        return cls(redacted, raw, raw)

    @property
    def has_secrets(self) -> bool:
        return self.redacted != self.raw

    def keyed(self, digest: str) -> str | None:
        """The second hash, or None if the redacted one tells as much."""
        if self.redacted == self.normalised:
            return None
        return self._keyed_with(settings.SECRET_KEY, digest)

    def matches(self, digest: str, stored: str, stored_keyed: str | None) -> bool:
        """Whether a record with these two columns is of the same request or call."""
        if stored in (self.raw, self.normalised):
            return True
        if stored_keyed:
            for secret in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS):
                keyed = self._keyed_with(secret, digest)
                if _secret_id(keyed) == _secret_id(stored_keyed):
                    return keyed == stored_keyed
        # SECRET_KEY may have changed without a fallback, and that must not turn retries away.
        return stored in (self.redacted, _ONLY_KEYED)

    def _keyed_with(self, secret: str | bytes, digest: str) -> str:
        def hmac(text: str) -> str:
            return salted_hmac(_SALT, text, secret, algorithm="sha256").hexdigest()

        secret_id = hmac("")[:8]
        return f"{secret_id}:{hmac(f'{digest}:{self.normalised}')[:32]}"


def _secret_id(keyed: str) -> str:
    return keyed.partition(":")[0]


def _hashed(version: str, text: str) -> str:
    return f"{version}:{sha256([text.encode()])}"


def _less_secrets(text: str, marked_names: Collection[str]) -> str | None:
    """The canonical text with `*` for the value of each secret member. None if it has none."""
    lowered = text.lower()
    quoted_names = {canonical(name) for name in marked_names}
    words = (*_SECRET_WORDS, *(name.lower() for name in quoted_names))
    hints = [word for word in words if word in lowered]
    if not hints:
        return None
    kept = []
    position = 0
    for found in re.finditer("|".join(map(_up_to_value, hints)), lowered):
        if found.start() < position:
            continue  # It is inside a value that has been left out already.
        opening_quote = text.rfind('"', 0, found.start() + 1)
        name = text[opening_quote : found.end() - 1]
        if name in quoted_names or is_secret(name[-250:]):
            kept.append(text[position : found.end()])
            position = _end_of_value(text, found.end())
    if not kept:
        return None
    return "*".join([*kept, text[position:]])


def _up_to_value(hint: str) -> str:
    """A pattern from this part of a member's name to the colon before its value."""
    is_whole_name = hint.endswith('"')
    return re.escape(hint) + (":" if is_whole_name else _REST_OF_NAME)


@lru_cache(maxsize=1024)
def is_secret(name: str) -> bool:
    """By whole words: `new_pin2` and `cardCVV` are, and `shipping` is not."""
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in _WORD.findall(name))


def _end_of_value(text: str, position: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, position):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        if depth <= 0:
            return token.end()
    return len(text)


def of_arguments(arguments: object) -> Fingerprint:
    """Raises `TypeError` for what cannot be compared."""
    try:
        as_written = canonical(_comparable(arguments, 0, normalise=False))
        normalised = canonical(_comparable(arguments, 0, normalise=True))
    except (TypeError, TooDeep) as error:
        cause = str(error).partition(".")[0] or TOO_DEEP
        raise TypeError(
            f"This call's arguments cannot be compared. {cause}. "
            "Give once() a fingerprint=, a callable that gives plain data in their place."
        ) from None
    return Fingerprint.of("f1", as_written)._replace(normalised=_hashed("f1", normalised))


def of_step_arguments(
    function: Callable[..., object], args: tuple[object, ...], *, may_hold_secrets: bool
) -> Fingerprint:
    """By position. The parameters' names serve only to tell which are secrets."""
    fingerprint = of_arguments(args)
    if may_hold_secrets:
        return fingerprint._replace(redacted=_ONLY_KEYED)
    with suppress(ValueError):  # Some built-in functions have no signature.
        named = dict(zip(inspect.signature(function).parameters, args, strict=False))
        if any(map(is_secret, named)):
            return fingerprint._replace(redacted=of_arguments(named).redacted)
    return fingerprint


def _comparable(value: object, depth: int, normalise: bool) -> object:
    """With `normalise`, 10.00 is written as 10 is, and an instant as it is in UTC."""
    if depth > MAX_DEPTH:
        raise TooDeep
    match value:
        case None | str() | int():
            return value
        case Model():
            if value.pk is None:
                raise TypeError(f"An unsaved {type(value).__name__} has no primary key.")
            return [(value._meta.concrete_model or value)._meta.label_lower, value.pk]
        case list() | tuple():
            return [_comparable(item, depth + 1, normalise) for item in value]
        case Mapping() if not hasattr(value, "lists"):
            return {name: _comparable(item, depth + 1, normalise) for name, item in value.items()}
        case Decimal() if normalise and value.is_finite():
            return value.normalize(_EXACT)
        case datetime() if normalise and value.utcoffset():
            return value.astimezone(UTC)
        case _ if annotated.has_fields(type(value)):
            fields = annotated.fields_not_at_default(value)
            as_data = {name: annotated.as_comparable(field) for name, field in fields.items()}
            return _comparable(as_data, depth, normalise)
        case Enum() if not isinstance(value, _HAS_OWN_SPELLING):
            return _comparable(value.value, depth + 1, normalise)
    return value
