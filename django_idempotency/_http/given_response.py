"""Validates a response that an operator or a reconciler wrote, before it can be replayed."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Mapping
from difflib import SequenceMatcher
from wsgiref.util import is_hop_by_hop

from django.core.serializers.json import DjangoJSONEncoder
from django.http import HttpResponse
from django.utils.http import parse_header_parameters
from django.utils.translation import gettext as _

from .. import _settings
from .._engine.rows import Result
from .refusals import is_header_name

_JSON = "application/json"
_JSON_LINES = {"application/jsonl", "application/ndjson", "application/x-ndjson"}
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w!#$&^.+-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~\xa0-\xff]*")
# Cookies are never stored. The others, like hop-by-hop headers, describe one transfer of the body.
_FORBIDDEN_HEADERS = {"set-cookie", "content-length", "trailer", "proxy-connection"}
_MAX_HEADER_BYTES = 16_384  # Node's HTTP client reads no more.
_DECODERS: dict[str, Callable[[bytes], bytes]] = {
    "identity": bytes,
    "gzip": gzip.decompress,
    "deflate": zlib.decompress,
}


class InvalidResponse(ValueError):
    """`part` names what is wrong: "status", "headers", "content_type" or "body"."""

    def __init__(self, part: str, message: str) -> None:
        super().__init__(message)
        self.part = part


def given_response(
    status: int | None, body: object, headers: Mapping[str, str], content_type: str | None
) -> Result:
    """The response as it is to be stored. `body` may be a whole response, with its own status."""
    if isinstance(body, HttpResponse):
        status = body.status_code
        body, own_headers = _body_and_headers(body)
        headers = {**own_headers, **headers}
    if status is None:
        raise TypeError("This is a request's record, so its response needs a status=.")
    _check_status(status)
    _check_headers("headers", headers)
    by_name = {name.lower(): value.strip(" \t") for name, value in headers.items()}
    content_type = _content_type(content_type, by_name.get("content-type"), body)
    content = _content(body, content_type)
    if content and status in (204, 205, 304):
        raise InvalidResponse("body", _("A response with this status cannot have a body."))
    if len(content) > _settings.max_response_bytes():
        raise InvalidResponse("body", _("The body is larger than a stored response may be."))
    _check_encoding(by_name.get("content-encoding", "identity"), content)
    kept = {name: by_name[name.lower()] for name in headers if name.lower() != "content-type"}
    if content or "content-type" in by_name:
        kept["Content-Type"] = content_type
    return Result(status, json.dumps(kept), content)


def _body_and_headers(response: HttpResponse) -> tuple[object, dict[str, str]]:
    headers = {name: value for name, value in response.items() if _can_be_stored(name)}
    if hasattr(response, "data") and not getattr(response, "is_rendered", True):
        # DRF's response cannot be rendered without a request, so its data is written as JSON.
        headers.pop("Content-Type", None)
        if response.data is None:
            return None, headers
        return _as_json(response.data), headers
    if hasattr(response, "render"):
        response = response.render()
    return response.content, headers


def _check_status(status: int) -> None:
    if not isinstance(status, int) or not 200 <= status < 600:
        message = _("%(status)r is not the status of a response. It must be from 200 to 499.")
        raise InvalidResponse("status", message % {"status": status})
    if status >= 500:
        message = _("The status must be from 200 to 499. A 5xx would not say what happened.")
        raise InvalidResponse("status", message)


def _check_headers(part: str, headers: Mapping[str, str]) -> None:
    seen = set()
    for name, value in headers.items():
        if not _can_be_stored(name):
            message = _("%(name)r is not a header that can be stored.")
            raise InvalidResponse(part, message % {"name": name})
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            message = _("The value of %(name)r must be Latin-1 text without a line break.")
            raise InvalidResponse(part, message % {"name": name})
        if name.lower() in seen:
            message = _("%(name)r is given twice.")
            raise InvalidResponse(part, message % {"name": name})
        seen.add(name.lower())
    size = sum(len(name) + len(value) for name, value in headers.items())
    if size > _MAX_HEADER_BYTES:
        raise InvalidResponse(part, _("The headers are larger than clients accept."))


def _can_be_stored(name: object) -> bool:
    if not (isinstance(name, str) and is_header_name(name)):
        return False
    return not is_hop_by_hop(name) and name.lower() not in _FORBIDDEN_HEADERS


def _content_type(given: str | None, from_headers: str | None, body: object) -> str:
    """The content type, from the argument or from the headers. Both may name it if they agree."""
    part = "content_type" if given else "headers"
    content_type = given or from_headers or _JSON
    _check_headers(part, {"Content-Type": content_type})
    if from_headers and parse_header_parameters(from_headers) != parse_header_parameters(
        content_type
    ):
        message = _("There are two content types, %(one)s and %(other)s. Give only one.")
        raise InvalidResponse("headers", message % {"one": given, "other": from_headers})
    media_type = parse_header_parameters(content_type)[0]
    if not _MEDIA_TYPE.fullmatch(media_type):
        message = _("%(type)r is not a content type. One looks like application/json.")
        raise InvalidResponse(part, message % {"type": content_type})
    if _is_mistyped_json(media_type) and not isinstance(body, bytes):
        message = _("No client knows %(type)r. Did you mean application/json?")
        raise InvalidResponse(part, message % {"type": content_type})
    return content_type.strip(" \t")


def _is_mistyped_json(media_type: str) -> bool:
    """Whether it misses application/json by a letter or two. The body would then go unchecked."""
    known = {_JSON, "application/x-json", "application/json5", *_JSON_LINES}
    if media_type in known or media_type.endswith("+json"):
        return False
    return SequenceMatcher(a=media_type, b=_JSON).ratio() > 0.92


def _content(body: object, content_type: str) -> bytes:
    if body is None:
        return b""
    if isinstance(body, bytes):
        return body
    media_type, parameters = parse_header_parameters(content_type)
    if not isinstance(body, str):
        body = _as_json(body)
    elif body and media_type.endswith("json") and media_type not in _JSON_LINES:
        _check_json(body)
    charset = parameters.get("charset", "utf-8")
    try:
        return body.encode(charset)
    except (LookupError, UnicodeError) as error:
        message = _("The body cannot be written in the charset %(charset)r.")
        raise InvalidResponse("body", message % {"charset": charset}) from error


def _as_json(data: object) -> str:
    encoder = DjangoJSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    try:
        # UTF-8 cannot hold an unpaired surrogate, so only those are escaped.
        return encoder.encode(data).encode(errors="backslashreplace").decode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidResponse("body", f"The body cannot be written as JSON: {error}") from error


def _check_json(text: str) -> None:
    def refuse(constant: str) -> None:
        message = _("The body is not valid JSON: JSON has no %(constant)s. Write a number or null.")
        raise InvalidResponse("body", message % {"constant": constant})

    try:
        json.loads(text, parse_int=str, parse_constant=refuse)
    except json.JSONDecodeError as error:
        message = _("The body is not valid JSON: look at line %(line)s, column %(column)s.")
        place = {"line": error.lineno, "column": error.colno}
        raise InvalidResponse("body", message % place) from error
    except RecursionError as error:
        message = _("The body is not valid JSON: it is nested too deeply.")
        raise InvalidResponse("body", message) from error


def _check_encoding(encoding: str, content: bytes) -> None:
    try:
        decode = _DECODERS[encoding.lower()]
        decode(content)
    except (KeyError, OSError, EOFError, zlib.error):
        message = _("The body is not compressed as Content-Encoding says. Leave that header out.")
        raise InvalidResponse("headers", message) from None
