"""One spelling for equal data. It is part of the stored fingerprint and may never change."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from itertools import accumulate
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

    __slots__ = ()


class _Members(list[tuple[str, Any]]):
    """A JSON object that keeps repeated names, since parsers disagree on which one counts."""

    __slots__ = ()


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
            texts = [_quoted(v) if type(v) is str else canonical(v, depth + 1) for v in value]
            return "[" + ",".join(texts) + "]"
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


def canonical_json(raw: bytes) -> str:
    """`canonical` of a JSON text, with its numbers as written and its repeated names.

    Raises ValueError if it is not JSON, TooDeep past `MAX_DEPTH`, and RecursionError past what
    Python's parser can read.
    """
    text = raw.decode("utf-8-sig")
    return _by_json_module(text) or _value_by_value(text)


def _value_by_value(text: str) -> str:
    """The definition: right for any JSON, at many times the cost of parsing it."""
    number = lru_cache(maxsize=1024)(_Number)  # A long list of digits then holds only a few.
    hooks: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), number)
    return canonical(json.JSONDecoder(object_pairs_hook=_Members, **hooks).decode(text))


# A float would lose its spelling, so it travels as a string between backspaces, and is then
# unquoted. `replace` builds that string in half the time of `format`, and finds marks of under
# six characters several times faster than longer ones.
_decoder = json.JSONDecoder(parse_float=partial("\b _ \b".replace, "_"))
_encoder = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)
_BEFORE_FLOAT, _AFTER_FLOAT = r'"\b ', r' \b"'
_ESCAPED_BACKSPACE_OR_COLON = re.compile(r"\\(?:b|u0008|u003[aA])")
_MINUS_ZERO = re.compile(r"-0(?![^\s,\]}])")


def _by_json_module(text: str) -> str | None:
    """The same result from the C decoder and encoder, or None where theirs might differ."""
    plain = text  # In it, every quote begins or ends a string.
    if "\\" in text:  # Each `in` here is far quicker than the search that it spares.
        plain = text.replace("\\\\", "").replace('\\"', "")
        if _ESCAPED_BACKSPACE_OR_COLON.search(plain):
            return None
    if "-" in text and _MINUS_ZERO.search(text):
        return None
    try:
        value = _decoder.decode(text)
    except json.JSONDecodeError:
        raise
    except ValueError:  # An integer with more digits than Python converts.
        return None
    punctuation = plain.encode().translate(None, _ALL_BUT_PUNCTUATION)
    if _is_too_deep(punctuation):
        raise TooDeep
    result = _encoder.encode(value)
    del value  # Several times the size of the text.
    if result.count(":") != punctuation.count(b":"):  # A repeated name has lost a member.
        return None
    return result.replace(_BEFORE_FLOAT, "").replace(_AFTER_FLOAT, "") if "\\" in result else result


_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b'[{]}":'))
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # Signed: +1 and -1.


def _is_too_deep(punctuation: bytes) -> bool:
    if len(punctuation) <= MAX_DEPTH:
        return False
    steps = punctuation.translate(_BRACKETS_AS_STEPS, b":")
    outside_strings = b"".join(steps.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(memoryview(outside_strings).cast("b"), initial=0)) > MAX_DEPTH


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
