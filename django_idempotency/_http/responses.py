"""Responses on their way into the store and back out."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from django.conf import settings
from django.core.exceptions import MiddlewareNotUsed
from django.http import HttpResponse, HttpResponseBase
from django.utils.module_loading import import_string

from .. import _settings
from .._engine.attempt import Result, Row
from .._text import is_json
from .splicing import with_command_id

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
