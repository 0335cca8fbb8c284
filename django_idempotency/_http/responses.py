"""Responses on their way into the store and back out."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import MiddlewareNotUsed
from django.http import HttpResponse, HttpResponseBase
from django.utils.module_loading import import_string

from .. import _settings
from .._engine.attempt import Result, Row
from .._text import is_json

COMMAND_ID_HEADER = "Command-Id"
_UNSTORED_HEADERS = frozenset({"set-cookie", "content-length"})


class FinalResponse(HttpResponse):
    """Bytes that pass through no renderer."""

    @cached_property
    def data(self) -> Any:
        """The parsed body, for tests that expect a DRF response."""
        return json.loads(self.content) if self.content and _has_json(self) else None


class Replay(FinalResponse):
    def __init__(self, row: Row) -> None:
        if row.response_body is not None:
            headers = json.loads(row.response_headers)
        else:
            headers = {COMMAND_ID_HEADER: row.command_id} if row.mode == "receipt" else {}
        super().__init__(row.response_body or b"", status=row.response_status, headers=headers)
        if "content-type" not in map(str.lower, headers):
            del self["Content-Type"]


def template_middleware() -> list[Any]:
    """The project's `process_template_response` methods, in Django's order."""
    return _template_hooks(*settings.MIDDLEWARE)


@cache
def _template_hooks(*paths: str) -> list[Any]:
    hooks = []
    for middleware in map(import_string, reversed(paths)):
        # Django's own instances are out of reach.
        with suppress(MiddlewareNotUsed):
            if hasattr(middleware, "process_template_response"):
                hooks.append(middleware(lambda request: None).process_template_response)
    return hooks


def finished(response: Any) -> HttpResponseBase:
    """As plain as a replay, so that Django does not give it to that middleware again."""
    if not hasattr(response, "render"):
        return response
    plain = FinalResponse(response.render().content, status=response.status_code)
    plain.headers, plain.cookies = response.headers, response.cookies
    return plain


def to_stored(response: Any) -> Result:
    if response.streaming or not _fits(response):
        return Result(response.status_code, "", None)
    headers = {
        name: value for name, value in response.items() if name.lower() not in _UNSTORED_HEADERS
    }
    return Result(response.status_code, json.dumps(headers), response.content)


def add_command_id(response: Any, command_id: str, *, in_body: bool) -> None:
    response[COMMAND_ID_HEADER] = command_id
    successful = 200 <= response.status_code < 300
    if not (in_body and successful and not response.streaming and _has_json(response)):
        return
    body = with_command_id(response.content, command_id, parse=_fits(response))
    if body is None:
        return
    response.content = body
    if response.has_header("Content-Length"):
        response["Content-Length"] = len(body)
    if isinstance(data := getattr(response, "data", None), dict):
        meta = data.get("meta", {})
        if isinstance(meta, dict):
            response.data = {**data, "meta": {**meta, "command_id": command_id}}


def _fits(response: HttpResponse) -> bool:
    # Reading `content` would copy a body that was written in parts.
    return sum(map(len, response)) <= _settings.max_response_bytes()


def _has_json(response: HttpResponseBase) -> bool:
    return is_json(response.get("Content-Type", ""))


# Splicing `meta.command_id` into the bytes. Parsing and writing them again could change numbers.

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
    """None unless the body is an object, and so is any `meta` in it.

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
    if found:
        return _edit(body, found.start, _CLOSING, path[1:], value) if path[1:] else found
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
