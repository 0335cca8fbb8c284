"""Reads one value from a header, which a client or a proxy may have sent more than once.

Servers join such lines with commas, and a comma may also be part of a value.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from django.http import HttpRequest

from .. import _ids
from . import keys, refusals

# A structured-field string and its parameters, which mean nothing to a key (RFC 8941).
_TEXT = r'(?:[^"\\]|\\["\\])*+'
_PARAMETER = rf'; *+[a-z*][a-z0-9_.*-]*+(?:=(?:"{_TEXT}"|[^\s",;]++))?'
_QUOTED = re.compile(rf'"({_TEXT})"(?:{_PARAMETER})*+')
_ITEM = re.compile(rf'{_QUOTED.pattern}|[^\s",]++')
_ITEMS = re.compile(rf"(?:{_ITEM.pattern})(?:[ \t]*+,[ \t]*+(?:{_ITEM.pattern}))*+")

_left_joined: ContextVar[list[str] | None] = ContextVar("left_joined", default=None)


def one_value(name: str, text: str, *, quoted: bool = False) -> str:
    """The value that a header's text holds, however often. Different values are refused."""
    values = _distinct_values(text, quoted=quoted) if "," in text else [text]
    if values != [text] and (names := _left_joined.get()) is not None:
        names.append(name)
        values = [text]
    if len(values) > 1:
        raise refusals.header_repeated(name)
    return _unquoted(values[0]) if quoted else values[0]


@contextmanager
def left_joined() -> Iterator[list[str]]:
    """Inside, a repeated header is read as its joined text, and its name is added to the list."""
    names: list[str] = []
    token = _left_joined.set(names)
    try:
        yield names
    finally:
        _left_joined.reset(token)


def _distinct_values(text: str, *, quoted: bool) -> list[str]:
    if quoted and '"' in text and _ITEMS.fullmatch(text):
        items = (match[0] for match in _ITEM.finditer(text))
        return list({_ids.normalised(_unquoted(item)): item for item in items}.values())
    pieces = text.split(",")
    trimmed = [piece.strip(" \t") for piece in pieces]
    if any(trimmed) and all(keys.fits(each, keys.ANY_UUID) for each in trimmed if each):
        return list({each.lower(): each for each in trimmed if each}.values())
    # A value with commas of its own repeats as a run of pieces.
    for run in range(1, len(pieces) // 2 + 1):
        if len(pieces) % run == 0 and trimmed[run:] == trimmed[:-run]:
            return [",".join(pieces[:run]).strip(" \t")]
    return [text]


def _unquoted(value: str) -> str:
    if not value.startswith('"'):
        return value
    if not (match := _QUOTED.fullmatch(value)):
        raise refusals.key_badly_quoted()
    return re.sub(r"\\(.)", r"\1", match[1])


def header(request: HttpRequest, name: str) -> str | None:
    """One request header, without the cost of building `request.headers`."""
    return request.META.get("HTTP_" + name.upper().replace("-", "_"))
