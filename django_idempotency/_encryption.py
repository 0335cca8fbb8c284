"""The project's encryption keys, and the columns that they cover.

Sealed text is `sealed:KEY_ID:BASE64`. A body may hold any bytes, so it has no such mark: it is
sealed if its headers are, with their key.
"""

from __future__ import annotations

import hashlib
import os
import re
from base64 import b64decode, b64encode, urlsafe_b64decode
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.views.decorators.debug import sensitive_variables

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_SETTING = "IDEMPOTENCY_ENCRYPTION_KEYS"
_32_BYTES = re.compile(r"[A-Za-z0-9_-]{43}=?")
_NONCE_BYTES = 12
_MARK = "sealed:"


class CannotDecrypt(Exception):
    """No key opens what a row holds. `key_id` names the one that sealed it."""

    def __init__(self, key_id: str, is_listed: bool) -> None:
        super().__init__(key_id, is_listed)
        self.key_id = key_id
        self.is_listed = is_listed

    def __str__(self) -> str:
        if self.is_listed:
            return f"The key {self.key_id} does not open this row: it was altered or copied."
        return f"This row was encrypted with the key {self.key_id}, which is not in {_SETTING}."


class Keyring:
    """AES-256-GCM. The first key encrypts, and any decrypts.

    A `place` names a row and a column. It is authenticated, so a value decrypts nowhere else.
    """

    def __init__(self, ciphers: dict[str, AESGCM]) -> None:
        self._ciphers = ciphers
        # This is empty if encryption is off.
        self.first_id = next(iter(ciphers), "")

    def encrypt(self, plain: bytes, place: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._ciphers[self.first_id].encrypt(nonce, plain, place)

    def decrypt(self, key_id: str, sealed: bytes, place: bytes) -> bytes:
        cipher = self._ciphers.get(key_id)
        if cipher is None:
            raise CannotDecrypt(key_id, is_listed=False)
        from cryptography.exceptions import InvalidTag

        try:
            return cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], place)
        except (InvalidTag, ValueError):
            raise CannotDecrypt(key_id, is_listed=True) from None


@cache
@sensitive_variables()
def keyring() -> Keyring:
    """Raises `ImproperlyConfigured`, whose message never quotes a key."""
    if not hasattr(settings, _SETTING):
        return Keyring({})
    texts = getattr(settings, _SETTING)
    # A missing environment variable leaves an empty list, which must not turn encryption off.
    if not isinstance(texts, list | tuple) or not texts:
        raise ImproperlyConfigured(
            f"{_SETTING} must be a list of one or more keys. To encrypt nothing, do not set it."
        )
    secrets = [_decoded(text, index) for index, text in enumerate(texts)]
    return Keyring({_id_of(secret): _cipher(secret) for secret in secrets})


def _decoded(text: object, index: int) -> bytes:
    if isinstance(text, bytes):
        text = text.decode("latin-1")
    if not isinstance(text, str) or not _32_BYTES.fullmatch(text.strip()):
        raise ImproperlyConfigured(f"{_SETTING}[{index}] is not 32 bytes in URL-safe base64.")
    return urlsafe_b64decode(text.strip().rstrip("=") + "=")


def _id_of(secret: bytes) -> str:
    return hashlib.sha256(b"key id:" + secret).hexdigest()[:8]


def _cipher(secret: bytes) -> AESGCM:
    try:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    except ImportError as error:
        raise ImproperlyConfigured(
            f"{_SETTING} needs the cryptography package. Install django-idempotency[encryption]."
        ) from error
    return AESGCM(secret)


@receiver(setting_changed)
def _forget(**kwargs: Any) -> None:
    keyring.cache_clear()


class _Identified(Protocol):
    """A record, an audit entry or an attempt."""

    @property
    def digest(self) -> object: ...

    @property
    def command_id(self) -> object: ...


class Seal:
    """Encrypts and decrypts the columns of one row. A value opens in no other row or column."""

    def __init__(self, digest: object, command_id: object) -> None:
        self._keys = keyring()
        self._row = f"{digest}:{command_id}"

    @classmethod
    def of(cls, row: _Identified) -> Seal:
        return cls(row.digest, row.command_id)

    def fingerprint(self, plain: str) -> str:
        if not plain or not self._keys.first_id:
            return plain
        return self._seal_text(plain, "fingerprint")

    def open_fingerprint(self, stored: str) -> str:
        return self._open_text(stored, "fingerprint") if key_id(stored) else stored

    def arguments(self, plain: str) -> str:
        return self._seal_text(plain, "arguments") if self._keys.first_id else plain

    def open_arguments(self, stored: str) -> str:
        return self._open_text(stored, "arguments") if key_id(stored) else stored

    def failure_details(self, plain: str) -> str:
        return self._seal_text(plain, "failure") if self._keys.first_id else plain

    def open_failure_details(self, stored: str) -> str:
        return self._open_text(stored, "failure") if key_id(stored) else stored

    def response(self, headers: str, body: bytes | None) -> tuple[str, bytes | None]:
        if body is None or not self._keys.first_id:
            return headers, body
        sealed_headers = self._seal_text(headers, "headers")
        sealed_body = self._keys.encrypt(bytes(body), self._place("body"))
        return sealed_headers, sealed_body

    def open_response(self, headers: str, body: bytes | None) -> tuple[str, bytes | None]:
        if body is None:
            return headers, body
        sealed_with = key_id(headers)
        if not sealed_with:
            return headers, body
        plain = self._keys.decrypt(sealed_with, bytes(body), self._place("body"))
        return self._open_text(headers, "headers"), plain

    def _seal_text(self, plain: str, field: str) -> str:
        sealed = self._keys.encrypt(plain.encode(), self._place(field))
        return f"{_MARK}{self._keys.first_id}:{b64encode(sealed).decode()}"

    def _open_text(self, stored: str, field: str) -> str:
        try:
            sealed = b64decode(stored.rpartition(":")[2])
        except ValueError:
            raise CannotDecrypt(key_id(stored), is_listed=True) from None
        return self._keys.decrypt(key_id(stored), sealed, self._place(field)).decode()

    def _place(self, field: str) -> bytes:
        return f"{self._row}:{field}".encode()


def key_id(stored: str) -> str:
    """The id of the key that sealed this text, or an empty string if it is not encrypted."""
    return stored.removeprefix(_MARK)[:8] if stored.startswith(_MARK) else ""
