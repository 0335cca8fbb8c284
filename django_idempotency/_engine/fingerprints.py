"""What tells a true retry from a key that was used for something else.

A stored fingerprint is a fast hash, against which a reader of the table could try every PIN. So
the values of secret fields stay out of it, and are compared by a second hash that needs SECRET_KEY.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from functools import lru_cache
from typing import NamedTuple

from django.conf import settings
from django.db.models import Model
from django.utils.crypto import salted_hmac

from .canonical import MAX_DEPTH, TooDeep, canonical, sha256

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


class Fingerprint(NamedTuple):
    # Without secrets. It is what a record stores, and what downstream keys derive from.
    public: str = ""
    # Of everything as it was written, which is what format 1 stored.
    whole: str = ""
    # Of everything, with equal values written alike.
    meaning: str = ""

    @classmethod
    def of(cls, version: str, text: str, secret_names: Collection[str] = ()) -> "Fingerprint":
        """`text` holds canonical data."""
        whole, public = f"{version}:{sha256([text.encode()])}", _less_secrets(text, secret_names)
        return cls(f"{version}:{sha256([public.encode()])}" if public else whole, whole, whole)

    def keyed(self, digest: str, secret: str | bytes | None = None) -> str | None:
        """None if the public one tells as much."""
        if secret is None and self.public == self.meaning:
            return None
        which, value = (
            salted_hmac(_SALT, text, secret, algorithm="sha256").hexdigest()
            for text in ("", f"{digest}:{self.meaning}")
        )
        return f"{which[:8]}:{value[:32]}"

    def matches(self, digest: str, public: str, keyed: str | None) -> bool:
        """Whether a record with these columns is of the same request or call."""
        if public in (self.whole, self.meaning):
            return True
        for secret in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS) if keyed else ():
            if str(own := self.keyed(digest, secret))[:8] == str(keyed)[:8]:
                return own == keyed
        return public == self.public  # A new SECRET_KEY must not turn retries away.


def _less_secrets(text: str, names: Collection[str]) -> str | None:
    """None if it has none."""
    lowered, named = text.lower(), set(map(canonical, names))
    hints = list(filter(lowered.__contains__, (*_SECRET_WORDS, *map(str.lower, named))))
    if not hints:
        return None
    ends = (re.escape(hint) + (":" if hint.endswith('"') else _REST_OF_NAME) for hint in hints)
    pieces, position = [], 0
    for found in re.finditer("|".join(ends), lowered):
        name = text[text.rfind('"', 0, found.start() + 1) : found.end() - 1]
        if found.start() >= position and (name in named or is_secret(name[-250:])):
            pieces.append(text[position : found.end()])
            position = _end_of_value(text, found.end())
    return "*".join([*pieces, text[position:]]) if pieces else None


@lru_cache(maxsize=1024)
def is_secret(name: str) -> bool:
    """By whole words: `new_pin2` and `cardCVV` are, and `shipping` is not."""
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in _WORD.findall(name))


def _end_of_value(text: str, position: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, position):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth <= 0:
            return token.end()
    return len(text)


def of_arguments(arguments: object) -> Fingerprint:
    """Raises `TypeError` for what cannot be compared."""
    try:
        written, meant = (canonical(_comparable(arguments, 0, alike)) for alike in (False, True))
    except (TypeError, TooDeep) as error:
        cause = str(error).partition(".")[0] or "They are nested too deeply"
        raise TypeError(
            f"This call's arguments cannot be compared. {cause}. "
            "Give once() a fingerprint=, a callable that gives plain data in their place."
        ) from None
    return Fingerprint.of("f1", written)._replace(meaning="f1:" + sha256([meant.encode()]))


def of_step_arguments(
    function: Callable[..., object], args: tuple, operation: Fingerprint
) -> Fingerprint:
    """By position. The parameters' names serve only to tell which are secrets."""
    fingerprint = of_arguments(args)
    if operation.public != operation.whole:  # It has a secret, which any argument may hold.
        return fingerprint._replace(public="f1:keyed")
    with suppress(ValueError):  # Some built-in functions have no signature.
        named = dict(zip(inspect.signature(function).parameters, args, strict=False))
        if any(map(is_secret, named)):
            return fingerprint._replace(public=of_arguments(named).public)
    return fingerprint


def _comparable(value: object, depth: int, alike: bool) -> object:
    """With `alike`, 10.00 is written as 10 is, and an instant as it is in UTC."""
    if depth > MAX_DEPTH:
        raise TooDeep
    match value:
        case Model():
            if value.pk is None:
                raise TypeError(f"An unsaved {type(value).__name__} has no primary key.")
            return [(value._meta.concrete_model or value)._meta.label_lower, value.pk]
        case list() | tuple():
            return [_comparable(item, depth + 1, alike) for item in value]
        case Mapping() if not hasattr(value, "lists"):
            return {name: _comparable(item, depth + 1, alike) for name, item in value.items()}
        case Decimal() if alike and value.is_finite():
            return value.normalize(_EXACT)
        case datetime() if alike and value.utcoffset():
            return value.astimezone(UTC)
    return value
