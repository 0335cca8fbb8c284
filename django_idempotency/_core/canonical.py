"""One spelling for equal data. It is part of the stored fingerprint and may never change."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from json.encoder import encode_basestring_ascii as _quoted
from operator import itemgetter
from typing import Any
from uuid import UUID

from django.core.files import File
from django.utils.datastructures import MultiValueDict

# A fixed limit, since Python's own differs by version and by how deep the caller is.
MAX_DEPTH = 100
_NUMBERS, _ARRAYS, _CONTAINERS = (int, float), (list, tuple), (list, tuple, dict, Mapping)


class TooDeep(ValueError):
    pass


class _Number(str):
    """A JSON number as it was written."""


class _Members(list[tuple[str, Any]]):
    """A JSON object that keeps repeated names, since parsers disagree on which one counts."""


_decoder = json.JSONDecoder(
    parse_int=_Number, parse_float=_Number, parse_constant=_Number, object_pairs_hook=_Members
)


def parse_json(raw: bytes) -> Any:
    return _decoder.decode(raw.decode("utf-8-sig"))


def canonical(value: Any, depth: int = 0) -> str:
    """Compact ASCII JSON with sorted members; bytes stand as their hash."""
    if isinstance(value, str):
        return value if type(value) is _Number else _quoted(value)
    if value is None:
        return "null"
    if isinstance(value, _NUMBERS):
        return json.dumps(value)
    if isinstance(value, _CONTAINERS):
        if depth >= MAX_DEPTH:
            raise TooDeep
        if type(value) is _Members:
            return _object(value, depth)
        if isinstance(value, _ARRAYS):
            return "[" + ",".join([canonical(item, depth + 1) for item in value]) + "]"
        if isinstance(value, MultiValueDict):
            return _object(value.lists(), depth)
        return _object([(str(name), item) for name, item in value.items()], depth)
    if isinstance(value, bytes):
        return "#" + sha256([value])
    if isinstance(value, File):
        return canonical(name_and_hash(value), depth)
    if isinstance(value, Decimal | UUID | date | time | timedelta):
        return _quoted(str(value))
    raise TypeError(
        f"A {type(value).__name__} cannot be part of a fingerprint. "
        "Give the policy a fingerprint= that returns bytes or JSON-like data."
    )


def _object(members: Iterable[tuple[str, Any]], depth: int) -> str:
    ordered = sorted(members, key=itemgetter(0))
    texts = [f"{_quoted(name)}:{canonical(item, depth + 1)}" for name, item in ordered]
    return "{" + ",".join(texts) + "}"


def name_and_hash(file: File[bytes]) -> tuple[str | None, str]:
    position = file.tell()
    try:
        return file.name, sha256(file.chunks())
    finally:
        file.seek(position)


def sha256(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
