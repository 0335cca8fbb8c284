"""Puts `meta.command_id` into rendered JSON. Parsing and writing it again could change numbers."""

import json
import re
from typing import NamedTuple

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_OPENING = re.compile(rb"\s*+\{")
# This matches a member's name, with the comma before it and the colon after it.
_NAME = re.compile(rb"\s*+,?\s*+(%s)\s*+:\s*+" % _STRING)
_SCALAR = re.compile(rb"%s|[\w.+-]++" % _STRING)
# This skips to the next bracket or brace that is not inside a string.
_UP_TO_BRACKET = re.compile(rb'(?:[^][{}"]++|%s)*+([][{}])' % _STRING)
_CLOSING = re.compile(rb"\s*+\}")
_END = re.compile(rb"\s*+\}\s*+\Z")
# Numbers stay text, which is quicker and has no limit on digits.
_decoder = json.JSONDecoder(parse_int=str, parse_float=str)


class _Edit(NamedTuple):
    """Replaces `body[start:end]` with `text`."""

    start: int
    end: int
    text: bytes


def with_command_id(body: bytes, command_id: str, *, parse: bool) -> bytes | None:
    """The body with `meta.command_id` added, or None if there is no place for it.

    The body must be a JSON object, and any `meta` in it an object without a `command_id`.
    Without `parse`, only the body's strings and brackets are checked, which takes no memory.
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
    name = path[0]
    inner_path = path[1:]
    after_brace = _match(_OPENING, body, start).end()
    end = after_brace
    existing_value_at = None
    while True:
        member = _NAME.match(body, end)
        if member is None:
            break
        end = _end_of_value(body, member.end())
        if _decoder.decode(member[1].decode("latin-1")) == name:
            existing_value_at = member.end()
    _match(closing, body, end)

    if existing_value_at is not None:
        if not inner_path:
            raise ValueError("The project has a value of its own there.")
        return _edit(body, existing_value_at, _CLOSING, inner_path, value)
    for inner_name in reversed(inner_path):
        value = b'{"%s":%s}' % (inner_name.encode(), value)
    comma = b"" if end == after_brace else b","
    return _Edit(end, end, b'%s"%s":%s' % (comma, name.encode(), value))


def _end_of_value(body: bytes, position: int) -> int:
    scalar = _SCALAR.match(body, position)
    if scalar:
        return scalar.end()
    depth = 0
    while True:
        bracket = _match(_UP_TO_BRACKET, body, position)
        position = bracket.end()
        if bracket[1] in b"[{":
            depth += 1
        else:
            depth -= 1
        if depth <= 0:
            return position


def _match(pattern: re.Pattern[bytes], body: bytes, position: int) -> re.Match[bytes]:
    match = pattern.match(body, position)
    if match is None:
        raise ValueError("This is not a JSON object.")
    return match
