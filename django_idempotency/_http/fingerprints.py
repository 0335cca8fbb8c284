"""Which request a key was used for.

Receipts can live for ever. A change to what is hashed needs a new version, with this one kept
for the records that carry it.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import BytesIO
from typing import IO, Any

from django.conf import settings
from django.core.exceptions import BadRequest, ImproperlyConfigured, RequestDataTooBig
from django.core.files import File
from django.core.files.uploadhandler import FileUploadHandler
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.wsgi import LimitedStream
from django.http import HttpRequest, QueryDict
from django.http.multipartparser import MultiPartParser, MultiPartParserError
from django.http.request import split_domain_port
from django.utils.datastructures import ImmutableList, MultiValueDict
from django.utils.http import parse_header_parameters
from django.utils.translation import gettext

from .._engine.canonical import TooDeep, canonical, canonical_json, name_and_hash, sha256
from .._engine.fingerprints import Fingerprint
from .._text import is_json
from .keys import header
from .pages import ALL_FIELDS

_VERSION = "v1"
# A larger body is compared as bytes, so that it is never held in memory on our account.
MAX_PARSED_BYTES = 10 * 1024 * 1024
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"


class UnusableBody(BadRequest):
    """No key may be claimed for this body. The message is for the client."""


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
        # Set if the body is JSON too deep for the view's parser, and was compared as bytes.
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
        found = Fingerprint.of(_VERSION, endpoint + content, secret_names)
        if ALL_FIELDS in secret_names:
            return found._replace(redacted=Fingerprint.of(_VERSION, endpoint).redacted)
        return found

    def refuse_unread(self) -> None:
        """Raise if the headers show that the view would refuse the body."""

    def describe_consumed_body(self) -> str:
        """What stands in for a body that a CSRF check or an authenticator has consumed."""
        # Django freezes the handlers when it parses. An empty POST alone could be either case.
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
        if (body := rewindable(self.request)) is None:
            return description + self.describe_consumed_body()
        try:
            return description + self._describe_body(body)
        finally:
            body.seek(0)

    def _describe_body(self, body: Any) -> str:
        request, media_type = self.request, self.media_type
        size = body.seek(0, os.SEEK_END)
        body.seek(0)
        if media_type == MULTIPART:
            with suppress(MultiPartParserError):
                parser = MultiPartParser(request.META, body, [_Hasher()], request.encoding)
                fields, files = parser.parse()
                return _describe_fields(fields, dict(files.lists()))
        elif media_type == FORM and size <= MAX_PARSED_BYTES:
            return describe_form(body.read())
        elif is_json(media_type) and size <= MAX_PARSED_BYTES:
            try:
                with suppress(ValueError):
                    return "json:" + canonical_json(body.read())
            except RecursionError:
                self.is_unreadable = self.parses_json
        body.seek(0)
        return "bytes:" + sha256(chunks(body))


def describe_data(data: object) -> str:
    return "json:" + canonical(data)


def describe_file(file: File[bytes]) -> str:
    return "bytes:" + name_and_hash(file)[1]


def describe_form(encoded: bytes) -> str:
    return _describe_fields(_fields(encoded), {})


def describe_upload(fields: QueryDict, files: MultiValueDict[str, Any]) -> str:
    hashes = {name: [*map(name_and_hash, each)] for name, each in files.lists()}
    return _describe_fields(fields, hashes)


def _fields(encoded: str | bytes) -> QueryDict:
    # Latin-1 loses no byte, where UTF-8 would merge all the invalid ones.
    return QueryDict(encoded, encoding="latin-1")


def _describe_fields(fields: QueryDict, files: dict[str, Any]) -> str:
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


# Reading the body without taking it from the handler, which needs Django's private parts

_CHUNK_BYTES = 64 * 1024


def announced_length(request: HttpRequest) -> int:
    try:
        return int(request.META.get("CONTENT_LENGTH") or 0)
    except ValueError:
        return 0


def require_within_limit(request: HttpRequest) -> None:
    """Raise what `request.body` would, without reading."""
    limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    if limit is not None and announced_length(request) > limit:
        raise RequestDataTooBig("Request body exceeded settings.DATA_UPLOAD_MAX_MEMORY_SIZE.")


def chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(stream.read, _CHUNK_BYTES), b"")


def rewindable(request: Any) -> IO[bytes] | None:
    """The whole body as a file that the handler can still read once rewound, or None if consumed.

    `request.body` would hold an upload in memory, and `request.read()` would take it from
    the handler.
    """
    require_whole(request)
    if hasattr(request, "_body"):
        return BytesIO(request._body)
    return None if request._read_started else request._stream


def require_whole(request: Any) -> None:
    """Refuse a body that was cut off in transit, whoever has read it so far.

    What is left of it may well parse: `amount=1000` arrives as `amount=10`.
    """
    if not _receive(request):
        raise _cut_off()


@contextmanager
def whole_if_read(request: Any) -> Iterator[None]:
    """For a project's function: what it made of a cut body does not count, result or error."""
    try:
        yield
    finally:
        if request._read_started:
            require_whole(request)


def _receive(request: Any) -> bool:
    """Buffer what is still on its way, and tell whether all of the body came."""
    stream = request._stream
    if isinstance(stream, LimitedStream):
        source: Any = stream  # It counts what it has handed out.
        if source._pos < source.limit or not request._read_started:
            _buffer(request, in_memory=source.limit <= settings.FILE_UPLOAD_MAX_MEMORY_SIZE)
        return source._pos == source.limit
    if not getattr(stream, "seekable", bool)():
        if not request._read_started:
            _buffer(request, in_memory=False)
        return True
    if hasattr(request, "_body") or isinstance(request, ASGIRequest):
        # Django's copy of what arrived. `_body` itself may have been rewritten by middleware.
        position, size = stream.tell(), stream.seek(0, os.SEEK_END)
        stream.seek(position)
        return size >= announced_length(request)
    return True


def _buffer(request: Any, *, in_memory: bool) -> None:
    if in_memory:
        request._stream = BytesIO(b"".join(_arriving(request._stream)))
        return
    with_request = ExitStack()
    with_request.callback(request.close)
    request.close = with_request.close
    folder = settings.FILE_UPLOAD_TEMP_DIR
    file = with_request.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    file.writelines(_arriving(request._stream))
    file.seek(0)
    request._stream = file


def _arriving(stream: IO[bytes]) -> Iterator[bytes]:
    try:
        yield from chunks(stream)
    except OSError as error:  # How some servers report a client that went away.
        raise _cut_off() from error


def _cut_off() -> UnusableBody:
    return UnusableBody(gettext("The request's body is shorter than it announced."))
