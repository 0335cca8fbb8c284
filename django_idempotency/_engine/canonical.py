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

# The limit is fixed, since Python's own differs by version and by how deep the caller is.
MAX_DEPTH = 100
_NUMBERS = (int, float)
_ARRAYS = (list, tuple)
# `dict` is listed because testing for it is quicker than testing for `Mapping`.
_CONTAINERS = (list, tuple, dict, Mapping)


class TooDeep(ValueError):
    """The data is nested more than `MAX_DEPTH` levels deep."""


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
            # Quoting a string here saves a call for each item of a long list.
            texts = [
                _quoted(item) if type(item) is str else canonical(item, depth + 1) for item in value
            ]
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
    """The slow way, which defines the result. It is right for any JSON."""
    # With the cache, a long list of small numbers shares a few objects.
    number = lru_cache(maxsize=1024)(_Number)
    decoder = json.JSONDecoder(
        object_pairs_hook=_Members, parse_int=number, parse_float=number, parse_constant=number
    )
    return canonical(decoder.decode(text))


# Parsing a float would lose its spelling. So the decoder turns `1.50` into the string "\b 1.50 \b",
# and the quotes and backspaces are removed from the encoder's output. For speed, `str.replace`
# builds that string, in half the time of `format`, and each marker is under six characters long.
_decoder = json.JSONDecoder(parse_float=partial("\b _ \b".replace, "_"))
_encoder = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)
_BEFORE_FLOAT = r'"\b '
_AFTER_FLOAT = r' \b"'
# A backspace could pass for a float's marker, and an escaped colon would upset the colons' count.
_ESCAPED_BACKSPACE_OR_COLON = re.compile(r"\\(?:b|u0008|u003[aA])")
# The decoder would read the integer -0 as 0.
_MINUS_ZERO = re.compile(r"-0(?![^\s,\]}])")


def _by_json_module(text: str) -> str | None:
    """The same result from the C decoder and encoder, or None where theirs might differ."""
    # Without escaped backslashes and quotes, every quote begins or ends a string.
    plain = text
    if "\\" in text:  # Each `in` here is far quicker than the search that it avoids.
        plain = text.replace("\\\\", "").replace('\\"', "")
        if _ESCAPED_BACKSPACE_OR_COLON.search(plain):
            return None
    if "-" in text and _MINUS_ZERO.search(text):
        return None
    try:
        value = _decoder.decode(text)
    except json.JSONDecodeError:
        raise
    except ValueError:  # An integer has more digits than Python converts.
        return None
    punctuation = plain.encode().translate(None, _ALL_BUT_PUNCTUATION)
    if _is_too_deep(punctuation):
        raise TooDeep
    result = _encoder.encode(value)
    del value  # It takes several times the memory of the text.
    if result.count(":") != punctuation.count(b":"):  # A repeated name has lost a member.
        return None
    if "\\" in result:
        return result.replace(_BEFORE_FLOAT, "").replace(_AFTER_FLOAT, "")
    return result


_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b'[{]}":'))
# As signed bytes, an opening bracket becomes +1 and a closing one -1.
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def _is_too_deep(punctuation: bytes) -> bool:
    if len(punctuation) <= MAX_DEPTH:
        return False
    steps = punctuation.translate(_BRACKETS_AS_STEPS, b":")
    # Most strings hold no bracket, and dropping those first leaves few pieces to split.
    pieces = steps.replace(b'""', b"").split(b'"')
    # Every second piece is inside a string, where a bracket does not count.
    outside_strings = b"".join(pieces[::2])
    signed_steps = memoryview(outside_strings).cast("b")
    depths = accumulate(signed_steps, initial=0)
    return max(depths) > MAX_DEPTH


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
