"""Reads a request's body without taking it from the handler. That needs Django's private parts."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from io import BytesIO
from typing import IO, Any

from django.conf import settings
from django.core.exceptions import BadRequest, RequestDataTooBig
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.wsgi import LimitedStream
from django.http import HttpRequest
from django.utils.translation import gettext

# A request is typed `Any` below wherever Django's stubs lack the private attributes in use.

_CHUNK_BYTES = 64 * 1024


class UnusableBody(BadRequest):
    """No key may be claimed for this body. The message is for the client."""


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
    if request._read_started:
        return None
    return request._stream


def require_whole(request: Any) -> None:
    """Refuse a body that was cut off in transit, whoever has read it so far.

    What is left of it may well parse: `amount=1000` arrives as `amount=10`.
    """
    if not _receive(request):
        raise _cut_off()


@contextmanager
def whole_if_read(request: Any) -> Iterator[None]:
    """Refuse the request if the project's code in this block has read a body that was cut off.

    That replaces whatever the block returned or raised.
    """
    try:
        yield
    finally:
        if request._read_started:
            require_whole(request)


def _receive(request: Any) -> bool:
    """Buffer what is still on its way, and tell whether all of the body came."""
    stream = request._stream
    if isinstance(stream, LimitedStream):
        limited: Any = stream  # Its `_pos` counts the bytes that have been read from it.
        if limited._pos < limited.limit or not request._read_started:
            _buffer(request, in_memory=limited.limit <= settings.FILE_UPLOAD_MAX_MEMORY_SIZE)
        return limited._pos == limited.limit
    is_seekable = hasattr(stream, "seekable") and stream.seekable()
    if not is_seekable:
        if not request._read_started:
            _buffer(request, in_memory=False)
        return True
    if hasattr(request, "_body") or isinstance(request, ASGIRequest):
        # Measure the stream, which holds what arrived. Middleware may have rewritten `_body`.
        position = stream.tell()
        size = stream.seek(0, os.SEEK_END)
        stream.seek(position)
        return size >= announced_length(request)
    return True


def _buffer(request: Any, *, in_memory: bool) -> None:
    if in_memory:
        request._stream = BytesIO(b"".join(_arriving(request._stream)))
        return
    # The temporary file is closed when Django closes the request.
    cleanup = ExitStack()
    cleanup.callback(request.close)
    request.close = cleanup.close
    folder = settings.FILE_UPLOAD_TEMP_DIR
    file = cleanup.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    file.writelines(_arriving(request._stream))
    file.seek(0)
    request._stream = file


def _arriving(stream: IO[bytes]) -> Iterator[bytes]:
    try:
        yield from chunks(stream)
    except OSError as error:  # Some servers raise this when the client has gone away.
        raise _cut_off() from error


def _cut_off() -> UnusableBody:
    return UnusableBody(gettext("The request's body is shorter than it announced."))
