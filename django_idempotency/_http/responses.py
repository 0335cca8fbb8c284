"""Responses on their way into the store and back out."""

from __future__ import annotations

import json
import re
from functools import cached_property
from typing import Any

from django.http import HttpResponse, HttpResponseBase

from .. import _settings
from .._db.rows import Result, Row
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


def to_stored(response: Any) -> Result:
    if response.streaming or len(response.content) > _settings.max_response_bytes():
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
    # Latin-1 maps bytes to characters one to one, so every other byte stays as it was.
    text = _with_meta(response.content.decode("latin-1"), command_id)
    if text is None:
        return
    response.content = text.encode("latin-1")
    if response.has_header("Content-Length"):
        response["Content-Length"] = len(text)
    if isinstance(data := getattr(response, "data", None), dict):
        meta = data.get("meta", {})
        if isinstance(meta, dict):
            response.data = {**data, "meta": {**meta, "command_id": command_id}}


def _has_json(response: HttpResponseBase) -> bool:
    return is_json(response.get("Content-Type", ""))


_decoder = json.JSONDecoder(parse_int=str, parse_float=str)
_BETWEEN_TOKENS = re.compile(r"[\s,:]*")


def _with_meta(text: str, command_id: str) -> str | None:
    """Splice the id in, since parsing and writing the body again could change its numbers."""
    try:
        document = _decoder.decode(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(document, dict) or not isinstance(document.get("meta", {}), dict):
        return None
    if "meta" not in document:
        return _appended(text, f'"meta":{{"command_id":"{command_id}"}}', empty=not document)
    start, end = _span_of(text, "meta")
    meta = text[start:end]
    if "command_id" in document["meta"]:
        old_start, old_end = _span_of(meta, "command_id")
        meta = f'{meta[:old_start]}"{command_id}"{meta[old_end:]}'
    else:
        meta = _appended(meta, f'"command_id":"{command_id}"', empty=not document["meta"])
    return text[:start] + meta + text[end:]


def _appended(text: str, member: str, *, empty: bool) -> str:
    end = len(text[: text.rindex("}")].rstrip())
    return text[:end] + ("" if empty else ",") + member + text[end:]


def _span_of(text: str, wanted: str) -> tuple[int, int]:
    """Where the value of a member stands in the text of a valid JSON object."""

    def next_token(position: int) -> int:
        return _BETWEEN_TOKENS.match(text, position).end()  # type: ignore[union-attr]

    spans = {}
    end = text.index("{") + 1
    while text[start := next_token(end)] != "}":
        name, end = _decoder.raw_decode(text, start)
        start = next_token(end)
        _, end = _decoder.raw_decode(text, start)
        spans[name] = start, end
    return spans[wanted]
