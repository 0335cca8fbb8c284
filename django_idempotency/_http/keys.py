"""What a request's key looks like."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from django.utils.functional import Promise
from django.utils.translation import gettext_lazy as _

from .._ids import MAX_KEY_LENGTH, UUID_PATTERN

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise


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
