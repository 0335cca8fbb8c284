"""Fingerprints a request, so that a retry can be told from another request with the same key.

Receipts can live for ever. A change to what is hashed needs a new version, with this one kept
for the records that carry it.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import IO, Any

from django.core.exceptions import ImproperlyConfigured
from django.core.files import File
from django.core.files.uploadhandler import FileUploadHandler
from django.http import HttpRequest, QueryDict
from django.http.multipartparser import MultiPartParser, MultiPartParserError
from django.http.request import split_domain_port
from django.utils.datastructures import ImmutableList, MultiValueDict
from django.utils.http import parse_header_parameters
from django.utils.translation import gettext

from .._engine.canonical import TooDeep, canonical, canonical_json, name_and_hash, sha256
from .._engine.fingerprints import Fingerprint
from .._text import is_json
from .bodies import (
    UnusableBody,
    chunks,
    require_whole,
    rewindable,
    whole_if_read,
)
from .headers import header
from .pages import ALL_FIELDS

_VERSION = "v1"
# A larger body is compared as bytes, so that it is never held in memory on our account.
MAX_PARSED_BYTES = 10 * 1024 * 1024
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"


def nested_too_deeply() -> UnusableBody:
    return UnusableBody(gettext("The request's data is nested too deeply."))


def stream_is_gone() -> ImproperlyConfigured:
    return ImproperlyConfigured(
        "The request's stream was read before it could be fingerprinted. "
        "Read request.body instead, or give the policy a fingerprint=..."
    )


class Fingerprinter:
    """Fingerprints a request as Django reads it. A framework with its own parsers subclasses it."""

    parses_json = True

    def __init__(self, request: HttpRequest, content_type: str | None = None) -> None:
        content_type = content_type or request.META.get("CONTENT_TYPE", "")
        self.request = request
        self.method = request.method
        self.media_type = content_type.partition(";")[0].strip().lower()
        # This is set if the body is JSON too deep for the view's parser, and was hashed as bytes.
        self.is_unreadable = False

    def fingerprint(
        self, custom: Callable[[], object] | None = None, secret_names: Collection[str] = ()
    ) -> Fingerprint:
        """Raises `UnusableBody`, or Django's own errors for a body past its limits."""
        host, _ = split_domain_port(self.request.get_host())
        try:
            content = self._describe_custom(custom) if custom else self._describe_content()
        except TooDeep:
            raise nested_too_deeply() from None
        endpoint = canonical([self.method, host, self.request.path])
        fingerprint = Fingerprint.of(_VERSION, endpoint + content, secret_names)
        if ALL_FIELDS in secret_names:  # Only the endpoint is left once secrets are removed.
            return fingerprint._replace(redacted=Fingerprint.of(_VERSION, endpoint).redacted)
        return fingerprint

    def refuse_unread(self) -> None:
        """Raise if the headers show that the view would refuse the body."""

    def describe_consumed_body(self) -> str:
        """What stands in for a body that a CSRF check or an authenticator has consumed."""
        # Django freezes the upload handlers when it parses a body. An empty `POST` would not
        # tell an empty upload from one that was read in another way.
        was_parsed = isinstance(self.request.upload_handlers, ImmutableList)
        if self.media_type != MULTIPART or not was_parsed:
            raise stream_is_gone()
        return describe_upload(self.request.POST, self.request.FILES)

    def _describe_custom(self, custom: Callable[[], object]) -> str:
        with whole_if_read(self.request):
            data = custom()
        require_whole(self.request)
        return "custom:" + canonical(data)

    def _describe_content(self) -> str:
        query = self.request.META.get("QUERY_STRING")
        fields = _fields(query) if query else {}
        description = canonical([fields, self.media_type, _file_name(self.request)])
        self.refuse_unread()
        body = rewindable(self.request)
        if body is None:
            return description + self.describe_consumed_body()
        try:
            return description + self._describe_body(body)
        finally:
            body.seek(0)

    def _describe_body(self, body: IO[bytes]) -> str:
        """Describe the body by its meaning if it can be parsed, and otherwise by its bytes."""
        size = body.seek(0, os.SEEK_END)
        body.seek(0)
        if self.media_type == MULTIPART:
            with suppress(MultiPartParserError):
                return self._describe_multipart(body)
        elif self.media_type == FORM and size <= MAX_PARSED_BYTES:
            return describe_form(body.read())
        elif is_json(self.media_type) and size <= MAX_PARSED_BYTES:
            try:
                return "json:" + canonical_json(body.read())
            except ValueError:
                pass  # It is not JSON, or is deeper than `MAX_DEPTH`.
            except RecursionError:
                self.is_unreadable = self.parses_json
        body.seek(0)
        return "bytes:" + sha256(chunks(body))

    def _describe_multipart(self, body: Any) -> str:  # Django's stubs refuse an `IO[bytes]`.
        parser = MultiPartParser(self.request.META, body, [_Hasher()], self.request.encoding)
        fields, files = parser.parse()
        return _describe_fields(fields, dict(files.lists()))


def describe_data(data: object) -> str:
    return "json:" + canonical(data)


def describe_file(file: File[bytes]) -> str:
    _name, content_hash = name_and_hash(file)
    return "bytes:" + content_hash


def describe_form(encoded: bytes) -> str:
    return _describe_fields(_fields(encoded), {})


def describe_upload(fields: QueryDict, files: MultiValueDict[str, Any]) -> str:
    hashes = {name: [name_and_hash(file) for file in uploads] for name, uploads in files.lists()}
    return _describe_fields(fields, hashes)


def _fields(encoded: str | bytes) -> QueryDict:
    # Latin-1 loses no byte, where UTF-8 would merge all the invalid ones.
    return QueryDict(encoded, encoding="latin-1")


def _describe_fields(fields: QueryDict, files: dict[str, Any]) -> str:
    # Django masks the CSRF token anew for each page. It is a credential, not content.
    content = {name: values for name, values in fields.lists() if name != "csrfmiddlewaretoken"}
    return "form:" + canonical([content, files])


def _file_name(request: HttpRequest) -> str | None:
    disposition = header(request, "Content-Disposition")
    if not disposition:
        return None
    try:
        _kind, parameters = parse_header_parameters(disposition)
    except (ValueError, LookupError):
        return disposition
    return parameters.get("filename")


class _HashedFile(list[Any]):
    """A file's name and hash, which stand in for the file in the parser's result."""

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
