"""Validates a response that an operator or a reconciler wrote, before it can be replayed."""

import json
import re
from collections.abc import Mapping

from django.core.serializers.json import DjangoJSONEncoder
from django.utils.translation import gettext as _

from . import _settings
from ._dialect import is_header_name
from ._store import StoredResponse
from ._text import is_json

_HEADER_VALUE = re.compile(r"[\t -~\xa0-\xff]*")
# Cookies are never stored, and the others describe one transfer of the body, not the body.
_FORBIDDEN_HEADERS = {"set-cookie", "content-length", "transfer-encoding", "connection"}


class InvalidResponse(ValueError):
    def __init__(self, part: str, message: str) -> None:
        super().__init__(message)
        self.part = part


def given_response(
    status: int, body: object, headers: Mapping[str, str], content_type: str | None
) -> StoredResponse:
    if not isinstance(status, int) or not 200 <= status < 500:
        raise InvalidResponse(
            "status", _("The status must be from 200 to 499. A 5xx would not say what happened.")
        )
    _check_headers("headers", headers)
    others = {name: value for name, value in headers.items() if name.lower() != "content-type"}
    listed_type = next((value for name, value in headers.items() if name not in others), None)
    content_type = content_type or listed_type or "application/json"
    _check_headers("content_type", {"Content-Type": content_type})
    content = _content(body, content_type)
    if content and status in (204, 304):
        raise InvalidResponse("body", _("A response with this status cannot have a body."))
    if len(content) > _settings.max_response_bytes():
        raise InvalidResponse("body", _("The body is larger than a stored response may be."))
    if content:
        others["Content-Type"] = content_type
    return StoredResponse(status, json.dumps(others), content)


def _check_headers(part: str, headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not is_header_name(name) or name.lower() in _FORBIDDEN_HEADERS:
            message = _("%(name)r is not a header that can be stored.")
        elif not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            message = _("The value of %(name)r must be Latin-1 text without a line break.")
        else:
            continue
        raise InvalidResponse(part, message % {"name": name})


def _content(body: object, content_type: str) -> bytes:
    if body is None:
        return b""
    if isinstance(body, bytes):
        return body
    if not isinstance(body, str):
        body = json.dumps(body, cls=DjangoJSONEncoder, allow_nan=False, separators=(",", ":"))
    elif body and is_json(content_type):
        try:
            json.loads(body, parse_int=str, parse_constant=int)  # int() refuses NaN and Infinity.
        except (ValueError, RecursionError) as error:
            message = _("The body is not valid JSON: %(error)s") % {"error": error}
            raise InvalidResponse("body", message) from error
    return body.encode()
