"""Puts `meta.command_id` into rendered JSON. Parsing and writing it again could change numbers."""

import json
import re
from typing import NamedTuple

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_OPENING = re.compile(rb"\s*+\{")
_NAME = re.compile(rb"\s*+,?\s*+(%s)\s*+:\s*+" % _STRING)
_SCALAR = re.compile(rb"%s|[\w.+-]++" % _STRING)
_UP_TO_BRACKET = re.compile(rb'(?:[^][{}"]++|%s)*+([][{}])' % _STRING)
_CLOSING = re.compile(rb"\s*+\}")
_END = re.compile(rb"\s*+\}\s*+\Z")
_decoder = json.JSONDecoder(parse_int=str, parse_float=str)


class _Edit(NamedTuple):
    start: int
    end: int
    text: bytes


def with_command_id(body: bytes, command_id: str, *, parse: bool) -> bytes | None:
    """None unless the body is an object, and any `meta` in it is one without a `command_id`.

    Without `parse`, only its strings and brackets are checked, which takes no memory.
    """
    value = b'"%s"' % command_id.encode()
    try:
        _match(_OPENING, body, 0)
        document = _decoder.decode(body.decode("latin-1")) if parse else None
        if document and "meta" not in document:  # The usual case needs no search.
            end = len(body[: body.rindex(b"}")].rstrip())
            edit = _Edit(end, end, b',"meta":{"command_id":%s}' % value)
        else:
            edit = _edit(body, 0, _END, ("meta", "command_id"), value)
    except (ValueError, RecursionError):
        return None
    view = memoryview(body)
    return b"".join((view[: edit.start], edit.text, view[edit.end :]))


def _edit(
    body: bytes, start: int, closing: re.Pattern[bytes], path: tuple[str, ...], value: bytes
) -> _Edit:
    """How to set a value in the object that begins at `start`. Of repeated names, the last wins."""
    found = None
    first = end = _match(_OPENING, body, start).end()
    while member := _NAME.match(body, end):
        name, end = member[1], _end_of_value(body, member.end())
        if _decoder.decode(name.decode("latin-1")) == path[0]:
            found = _Edit(member.end(), end, value)
    _match(closing, body, end)
    if found and not path[1:]:
        raise ValueError("The project has a value of its own there.")
    if found:
        return _edit(body, found.start, _CLOSING, path[1:], value)
    for inner in reversed(path[1:]):
        value = b'{"%s":%s}' % (inner.encode(), value)
    return _Edit(end, end, b'%s"%s":%s' % (b"" if end == first else b",", path[0].encode(), value))


def _end_of_value(body: bytes, position: int) -> int:
    if scalar := _SCALAR.match(body, position):
        return scalar.end()
    depth = 0
    while True:
        bracket = _match(_UP_TO_BRACKET, body, position)
        position = bracket.end()
        depth += 1 if bracket[1] in b"[{" else -1
        if depth <= 0:
            return position


def _match(pattern: re.Pattern[bytes], body: bytes, position: int) -> re.Match[bytes]:
    if match := pattern.match(body, position):
        return match
    raise ValueError("This is not a JSON object.")
