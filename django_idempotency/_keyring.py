"""The project's encryption keys."""

import hashlib
import os
import re
from base64 import urlsafe_b64decode
from functools import cache
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.views.decorators.debug import sensitive_variables

from . import _settings

_SETTING = "IDEMPOTENCY_ENCRYPTION_KEYS"
_32_BYTES = re.compile(r"[A-Za-z0-9_-]{43}=?")
_NONCE_BYTES = 12


class CannotDecrypt(Exception):
    """No key opens what a row holds. `key_id` names the one that sealed it."""

    def __init__(self, key_id: str, is_listed: bool) -> None:
        super().__init__(key_id, is_listed)
        self.key_id, self.is_listed = key_id, is_listed

    def __str__(self) -> str:
        if self.is_listed:
            return f"The key {self.key_id} does not open this row: it was altered or copied."
        return f"This row was encrypted with the key {self.key_id}, which is not in {_SETTING}."


class Keyring:
    """AES-256-GCM. The first key encrypts, and any decrypts."""

    def __init__(self, ciphers: dict[str, Any]) -> None:
        self._ciphers = ciphers
        # Empty if encryption is off.
        self.first_id = next(iter(ciphers), "")

    def encrypt(self, plain: bytes, place: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._ciphers[self.first_id].encrypt(nonce, plain, place)

    def decrypt(self, key_id: str, sealed: bytes, place: bytes) -> bytes:
        if (cipher := self._ciphers.get(key_id)) is None:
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
    texts = _settings.encryption_keys()
    if not isinstance(texts, list | tuple):
        raise ImproperlyConfigured(f"{_SETTING} must be a list of keys.")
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


def _cipher(secret: bytes) -> Any:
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
