"""A response as a record holds it, and as a replay gives it back.

The headers' column is a JSON object of the headers. If a replay needs more than those, it is a
list of that object and of the other fields of `StoredResponse`. Version 2.0 fails on such a list,
as it must: it would send the bytes past the middleware that masks them.
"""

from __future__ import annotations

import gzip
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from django.http import HttpResponse
from django.middleware.gzip import GZipMiddleware
from django.utils.cache import has_vary_header
from django.utils.functional import Promise
from django.utils.module_loading import import_string
from django.utils.text import compress_string

from .._engine.rows import Result
from .._text import dotted_name, is_json

COMMAND_ID_HEADER = "Command-Id"
# No JSON text is this word.
DATA_IN_BODY = "body"
_UNSTORED_HEADERS = frozenset({"set-cookie", "content-length"})
# A response keeps its content in these, or what it is to be rendered from.
_NOT_ATTRIBUTES = frozenset(
    {
        *("headers", "cookies", "status_code", "closed", "_container", "_resource_closers"),
        *("_is_rendered", "_post_render_callbacks", "_has_been_logged", "rendering_attrs"),
        *("context_data", "data", "text", "accepted_media_type", "renderer_context"),
    }
)


@dataclass(frozen=True, kw_only=True)
class StoredResponse:
    status: int
    headers: dict[str, str]
    body: bytes

    # Middleware may go by the response's class, or by a mark such as `xframe_options_exempt`.
    class_name: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)
    # The view compressed the body for its first client. It is stored uncompressed.
    gzip: bool = False
    # The view raised one of Django's client errors: the names of its classes, and its arguments.
    error: dict[str, list[Any]] = field(default_factory=dict)

    # Of a DRF response: its data as it left the view, or `DATA_IN_BODY` if that parses back to it.
    data: str = ""
    # The class of the serializer that the data, or each item of it, came from.
    serializer: str = ""
    # The data as the renderer left it, if that changed it.
    data_after_rendering: str = ""
    # Each rendering of the data gets `meta.command_id`.
    meta: bool = False
    # The status with which it left the view, if the body went out with another.
    status_at_edge: int = 0
    # The view had rendered it already.
    is_rendered: bool = False
    # If code outside the view changed the data: a digest of what the body was rendered from.
    changed_data: str = ""

    @property
    def size(self) -> int:
        beside = "" if self.data == DATA_IN_BODY else self.data
        return len(self.body) + len(beside) + len(self.data_after_rendering)

    @classmethod
    def of_result(cls, result: Result) -> StoredResponse:
        assert result.status and result.body is not None
        column = json.loads(result.headers or "{}")
        headers, more = column if isinstance(column, list) else (column, {})
        return cls(status=result.status, headers=headers, body=bytes(result.body), **more)

    def as_result(self) -> Result:
        more = {name: value for name, value in vars(self).items() if value}
        for name in ("status", "headers", "body"):
            more.pop(name, None)
        column = [self.headers, more] if more else self.headers
        return Result(self.status, json.dumps(column, separators=(",", ":")), self.body)


def headers_of(response: Any) -> dict[str, str]:
    headers = response.items()
    return {name: value for name, value in headers if name.lower() not in _UNSTORED_HEADERS}


def attributes_of(response: Any) -> dict[str, Any]:
    """Those that somebody has set, if they are plain data."""
    return {
        name: value
        for name, value in vars(response).items()
        if value and name not in _NOT_ATTRIBUTES and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, str | int):
        return True
    try:
        return json.loads(json.dumps(value)) == value
    except (TypeError, ValueError, RecursionError):
        return False


def is_compressed_for_client(response: Any) -> bool:
    """As `gzip_page` leaves a response. Another client may accept no compression."""
    if response.get("Content-Encoding") != "gzip":
        return False
    return has_vary_header(response, "Accept-Encoding") and response.content[:2] == b"\x1f\x8b"


def compressed(body: bytes) -> bytes:
    return compress_string(body, max_random_bytes=GZipMiddleware.max_random_bytes)


def uncompressed(response: Any) -> bytes:
    body = response.content
    return gzip.decompress(body) if is_compressed_for_client(response) else body


def describe_error(error: Exception) -> dict[str, list[Any]]:
    arguments = [str(each) if isinstance(each, Promise) else each for each in error.args]
    return {
        "classes": [dotted_name(cls) for cls in type(error).__mro__],
        "arguments": arguments if _is_plain(arguments) else [],
    }


# Replays


def as_bytes(stored: StoredResponse, request: Any, kind: type[HttpResponse] = HttpResponse) -> Any:
    """A response that passes through no renderer, and no template-response middleware."""
    response = (HttpResponse if stored.class_name else kind)(stored.body)
    take_on(response, stored)
    if stored.gzip:
        GZipMiddleware(lambda request: response).process_response(request, response)
    return response


def take_on(response: Any, stored: StoredResponse) -> None:
    """Give a new response the stored status, headers, class and attributes."""
    response.status_code = stored.status
    del response["Content-Type"]
    for name, value in stored.headers.items():
        response[name] = value
    if stored.class_name:
        response.__class__ = class_named(stored.class_name, type(response)) or type(response)
    vars(response).update(stored.attributes)


def as_error(stored: StoredResponse) -> Exception:
    """Of the stored class or, if a deploy has removed that, of its nearest base."""
    names = stored.error["classes"]
    djangos = next(import_string(name) for name in names if name.startswith("django."))
    kind = next(filter(None, (class_named(name, djangos) for name in names)))
    # Without `__init__`, which may take other arguments than those that the error kept.
    return kind.__new__(kind, *stored.error["arguments"])


def class_named(name: str, base: type) -> Any:
    """Among those that are loaded. A stored name never decides what is imported."""
    return next((cls for cls in _family(base) if dotted_name(cls) == name), None)


def _family(base: type) -> Iterator[type]:
    yield base
    subclasses: list[type] = base.__subclasses__()
    for cls in reversed(subclasses):
        yield from _family(cls)


class FinalResponse(HttpResponse):
    """Bytes in place of a DRF response. Code that changes its data changes nothing."""

    is_rendered = True

    @cached_property
    def data(self) -> Any:
        if is_json(self.get("Content-Type", "")):
            with suppress(ValueError):
                return json.loads(uncompressed(self))
        return None

    @property
    def rendered_content(self) -> bytes:
        return self.content

    def __getattr__(self, name: str) -> Any:
        # Middleware resets this flag to render a response again. Before that, Django must see no
        # `render`, or template-response middleware would get data that it has had already.
        if name == "render" and "_is_rendered" in vars(self):
            return lambda: self
        raise AttributeError(name)
