"""The columns that encryption covers, on their way into a row and back out.

Sealed text is `sealed:KEY_ID:BASE64`. A body may hold any bytes, so it has no such mark: it is
sealed if its headers are, with their key. Those are no JSON then, so version 1.0 cannot replay it.
"""

from base64 import b64decode, b64encode
from typing import Any

from ._keyring import CannotDecrypt, keyring

_MARK = "sealed:"


class Seal:
    """For one row. What it seals opens in no other row, and in no other column."""

    def __init__(self, digest: object, command_id: object) -> None:
        self._keys = keyring()
        self._row = f"{digest}:{command_id}"

    @classmethod
    def of(cls, row: Any) -> "Seal":
        return cls(row.digest, row.command_id)

    def fingerprint(self, plain: str) -> str:
        return self._text(plain, "fingerprint") if plain and self._keys.first_id else plain

    def open_fingerprint(self, stored: str) -> str:
        return self._open_text(stored, "fingerprint") if key_id(stored) else stored

    def response(self, headers: str, body: bytes | None) -> tuple[str, bytes | None]:
        if body is None or not self._keys.first_id:
            return headers, body
        return self._text(headers, "headers"), self._keys.encrypt(bytes(body), self._place("body"))

    def open_response(self, headers: str, body: bytes | None) -> tuple[str, bytes | None]:
        if body is None or not (sealed_with := key_id(headers)):
            return headers, body
        plain = self._keys.decrypt(sealed_with, bytes(body), self._place("body"))
        return self._open_text(headers, "headers"), plain

    def _text(self, plain: str, field: str) -> str:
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
    """Of the key that sealed a fingerprint or headers. Empty if they are in the clear."""
    return stored.removeprefix(_MARK)[:8] if stored.startswith(_MARK) else ""
