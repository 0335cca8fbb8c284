"""Which request a key was used for.

Receipts can live for ever. A change to what is hashed needs a new version, with this one kept
for the records that carry it.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured, RequestDataTooBig
from django.core.files.uploadhandler import FileUploadHandler
from django.http import HttpRequest, QueryDict
from django.http.multipartparser import MultiPartParser, MultiPartParserError
from django.http.request import RawPostDataException, split_domain_port
from django.utils.datastructures import MultiValueDict
from django.utils.http import parse_header_parameters
from django.utils.translation import gettext
from rest_framework.exceptions import ParseError
from rest_framework.parsers import FormParser, JSONParser
from rest_framework.request import Request

from . import _body, _internals
from ._canonical import TooDeep, canonical, name_and_hash, parse_json, sha256
from ._text import header, is_json

_VERSION = "v1"
# A larger body is compared as bytes, so that it is never held in memory on our account.
MAX_PARSED_BYTES = 10 * 1024 * 1024
_CHUNK_BYTES = 64 * 1024
_FORM, _MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"


def fingerprint(request: Request, custom: Callable[[Request], object] | None) -> str:
    http_request = _internals.http_request(request)
    host, _ = split_domain_port(http_request.get_host())
    try:
        content = "custom:" + canonical(custom(request)) if custom else _content(request)
    except TooDeep:
        raise ParseError(gettext("The request's data is nested too deeply.")) from None
    except _body.IncompleteBody:
        # Were it claimed, the client's complete retry would be a conflict.
        raise ParseError(gettext("The request's body is shorter than it announced.")) from None
    text = canonical([request.method, host, http_request.path]) + content
    return f"{_VERSION}:{sha256([text.encode()])}"


def _content(request: Request) -> str:
    http_request = _internals.http_request(request)
    media_type = request.content_type.partition(";")[0].strip().lower()
    query = http_request.META.get("QUERY_STRING")
    description = canonical([_fields(query) if query else {}, media_type, _file_name(http_request)])
    _refuse_if_too_large(request)
    if (body := _body.rewindable_body(http_request)) is None:
        return description + _parsed_body(request, media_type)
    try:
        return description + _raw_body(http_request, media_type, body)
    finally:
        body.seek(0)


def _raw_body(request: HttpRequest, media_type: str, body: Any) -> str:
    size = body.seek(0, os.SEEK_END)
    body.seek(0)
    if media_type == _MULTIPART:
        with suppress(MultiPartParserError):
            fields, files = MultiPartParser(
                request.META, body, [_Hasher()], request.encoding
            ).parse()
            return _form(fields, dict(files.lists()))
    elif media_type == _FORM and size <= MAX_PARSED_BYTES:
        return _form(_fields(body.read()), {})
    elif is_json(media_type) and size <= MAX_PARSED_BYTES:
        with suppress(ValueError, RecursionError):
            return "json:" + canonical(parse_json(body.read()))
    body.seek(0)
    return "bytes:" + sha256(iter(partial(body.read, _CHUNK_BYTES), b""))


def _parsed_body(request: Any, media_type: str) -> str:
    """Stands in for a body that a CSRF check or an authenticator has consumed."""
    try:
        data, files = request.data, request.FILES
    except RawPostDataException as error:
        raise ImproperlyConfigured(
            "The request's stream was read before it could be fingerprinted. "
            "Read request.body instead, or give the policy a fingerprint=..."
        ) from error
    if media_type == _MULTIPART:
        if not (isinstance(request.POST, QueryDict) and isinstance(files, MultiValueDict)):
            return "json:" + canonical([request.POST, files])  # As a project's parser shaped it.
        hashes = {name: [*map(name_and_hash, each)] for name, each in files.lists()}
        return _form(request.POST, hashes)
    if list(data if files else ()) == ["file"]:  # FileUploadParser: the file is the body.
        return "bytes:" + name_and_hash(files["file"])[1]
    return "json:" + canonical(data)


def _fields(encoded: str | bytes) -> QueryDict:
    # Latin-1 loses no byte, where UTF-8 would merge all the invalid ones.
    return QueryDict(encoded, encoding="latin-1")


def _form(fields: QueryDict, files: dict[str, Any]) -> str:
    # Django masks the CSRF token anew for each page. It is a credential, not content.
    content = {name: values for name, values in fields.lists() if name != "csrfmiddlewaretoken"}
    return "form:" + canonical([content, files])


def _file_name(request: HttpRequest) -> str | None:
    if disposition := header(request, "Content-Disposition"):
        try:
            return parse_header_parameters(disposition)[1].get("filename")
        except (ValueError, LookupError):
            return disposition
    return None


def _refuse_if_too_large(request: Any) -> None:
    """DRF would refuse it inside the handler, where that leaves a reservation indeterminate."""
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    length = str(request.META.get("CONTENT_LENGTH"))
    if limit is not None and length.isdecimal() and float(length) > limit:
        parser = request.negotiator.select_parser(request, request.parsers)
        if isinstance(parser, JSONParser | FormParser):
            raise RequestDataTooBig("Request body exceeded settings.DATA_UPLOAD_MAX_MEMORY_SIZE.")


class _HashedFile(list[Any]):
    def close(self) -> None:
        """Django closes the files that it has collected when parsing fails."""


class _Hasher(FileUploadHandler):
    """Keeps of each uploaded file only its name and hash."""

    def new_file(self, *args: Any, **kwargs: Any) -> None:
        super().new_file(*args, **kwargs)
        self._digest = hashlib.sha256()

    def receive_data_chunk(self, raw_data: bytes, start: int) -> None:
        self._digest.update(raw_data)

    def file_complete(self, file_size: int) -> Any:
        return _HashedFile([self.file_name, self._digest.hexdigest()])
