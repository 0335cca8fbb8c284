"""The identifiers that are derived from a key, and those that are made up.

Users have the digests in their databases, and downstream keys at their providers. None of them
may ever change.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

MAX_KEY_LENGTH = 255
UUID_PATTERN = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_UUID = re.compile(UUID_PATTERN)
_TICKS_IN_A_MILLISECOND = 4096
_last_tick = 0


class DigestRules(NamedTuple):
    """How a request's key and scope are read. Only `format_1.py` asks for another than today's."""

    merges_repeated_headers: bool = True
    login_token_is_its_user: bool = True
    includes_account: bool = True
    includes_schema: bool = True


TODAY = DigestRules()


def digest(scope: str, key: str) -> str:
    return _hashed("key", scope, key)


def function_digest(name: str, parts: Iterable[str]) -> str:
    return _hashed("function", name, *parts)


def line_digest(name: str, schema: str, parts: Iterable[str]) -> str:
    return _hashed("line", name, schema, *parts)


def step_digests(command_id: object, names: Iterable[str]) -> list[str]:
    return [_hashed("step", str(command_id), name) for name in names]


class DownstreamKeys(NamedTuple):
    """What an operation's keys for providers derive from."""

    digest: str
    fingerprint: str
    schema: str = ""

    @classmethod
    def of(
        cls, digest: object, fingerprint: str, schema: str | None, *, inherited_from: object = None
    ) -> "DownstreamKeys":
        """By a record's columns. Inherited keys date from before a schema was part of them."""
        if inherited_from:
            return cls(str(inherited_from), fingerprint)
        return cls(str(digest), fingerprint, schema or "")

    def named(self, name: str) -> str:
        parts = ["downstream", self.digest, self.fingerprint, name]
        if self.schema:
            parts.append(self.schema)
        return _hashed(*parts)


def new_id() -> str:
    """A version 7 UUID: ordered by time, so that an index over such ids grows at one end."""
    milliseconds = time.time_ns() // 1_000_000
    return _uuid(f"{milliseconds:012x}{os.urandom(10).hex()}", version=7)


def new_ordered_id() -> str:
    """Like `new_id`, but it sorts after every other that this process has made."""
    global _last_tick
    # The twelve bits after the version hold a fraction of the millisecond, as RFC 9562 allows.
    tick = max(time.time_ns() * _TICKS_IN_A_MILLISECOND // 1_000_000, _last_tick + 1)
    _last_tick = tick
    milliseconds, fraction = divmod(tick, _TICKS_IN_A_MILLISECOND)
    return _uuid(f"{milliseconds:012x}7{fraction:03x}{os.urandom(8).hex()}", version=7)


def _hashed(*parts: str) -> str:
    # It is marked as version 4, because MariaDB and some providers refuse other bit patterns.
    return _uuid(hashlib.sha256(json.dumps(parts).encode()).hexdigest(), version=4)


def _uuid(digits: str, version: int) -> str:
    """As text, which is what headers and SQL want: `uuid.UUID` costs more than the hash."""
    variant = "89ab"[int(digits[16], 16) % 4]
    middle = f"{digits[8:12]}-{version}{digits[13:16]}-{variant}{digits[17:20]}"
    return f"{digits[:8]}-{middle}-{digits[20:32]}"


def is_uuid(text: str) -> bool:
    return _UUID.fullmatch(text) is not None


def normalised(key: str) -> str:
    """A UUID is one key in either case."""
    if key.islower() or not is_uuid(key):
        return key
    return key.lower()
