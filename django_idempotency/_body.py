"""Reads a request's body without taking it from the handler, through Django's private parts."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack
from io import BytesIO
from typing import IO, Any

from django.conf import settings
from django.core.handlers.wsgi import LimitedStream


class IncompleteBody(Exception):
    """The client went away before it had sent what it announced."""


def rewindable_body(request: Any) -> IO[bytes] | None:
    """The body as a file that the handler can still read once rewound, or None if consumed.

    `request.body` would hold an upload in memory, and `request.read()` would take it from
    the handler.
    """
    if hasattr(request, "_body"):
        return BytesIO(request._body)
    if request._read_started:
        return None
    source = request._stream
    announced = source.limit if isinstance(source, LimitedStream) else None
    if announced is not None and announced <= settings.FILE_UPLOAD_MAX_MEMORY_SIZE:
        request._stream = BytesIO(source.read())
    elif announced is not None or not getattr(source, "seekable", bool)():
        with_request = ExitStack()
        with_request.callback(request.close)
        request.close = with_request.close
        folder = settings.FILE_UPLOAD_TEMP_DIR
        request._stream = with_request.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        shutil.copyfileobj(source, request._stream)
    if request._stream.seek(0, os.SEEK_END) < (announced or 0):
        raise IncompleteBody
    return request._stream
