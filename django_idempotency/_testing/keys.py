"""Makes a test client add a key to each write that has none."""

from __future__ import annotations

from collections.abc import Callable
from email.message import Message
from typing import Any
from urllib.parse import unquote, urlsplit
from uuid import uuid4

from django.conf import settings
from django.http import QueryDict
from django.urls import Resolver404, resolve
from django.utils import translation
from django.utils.crypto import get_random_string
from django.utils.encoding import force_bytes

from .. import _settings
from .._http.fingerprints import FORM
from .._http.keys import key_from_field
from .._http.pages import FORM_FIELD
from .._http.policy import WRITE_METHODS, Policy
from .._views.routes import writes


def adding_keys(client: Any) -> Callable[..., Any]:
    """A stand-in for `generic`, through which all three clients send every request."""
    send = client.generic

    def generic(
        method: str,
        path: object,
        data: Any = "",
        content_type: str = "application/octet-stream",
        *args: Any,
        headers: Any = None,
        **extra: Any,
    ) -> Any:
        if method.upper() in WRITE_METHODS:
            policy = _policy(method.upper(), str(path))
            given = map(_header_name, (*(headers or ()), *extra, *client.defaults))
            if policy.key_from is key_from_field:
                content_type = content_type if data else FORM
                data = _with_field(force_bytes(data), content_type)
                if settings.CSRF_COOKIE_NAME not in client.cookies:  # It names a guest.
                    client.cookies[settings.CSRF_COOKIE_NAME] = get_random_string(32)
            elif (name := policy.dialect.key_header) and _header_name(name) not in given:
                headers = {**(headers or {}), name: str(uuid4())}
        return send(method, path, data, content_type, *args, headers=headers, **extra)

    return generic


def _policy(method: str, url: str) -> Policy:
    path = unquote(urlsplit(url).path)
    try:
        with translation.override(
            translation.get_language_from_path(path) or translation.get_language()
        ):
            callback = resolve(path).func
    except Resolver404:  # Middleware may yet choose other patterns.
        return _settings.policy()
    found = (write.table.policy(method) for write in writes(callback) if write.method == method)
    return next(found, None) or _settings.policy()


def _header_name(name: str) -> str:
    return name.upper().replace("-", "_").removeprefix("HTTP_")


def _with_field(body: bytes, content_type: str) -> bytes:
    parsed = Message()
    parsed["Content-Type"] = content_type or ""
    if parsed.get_content_type() == FORM:
        has_key = FORM_FIELD in QueryDict(body)
        return body if has_key else f"{FORM_FIELD}={uuid4()}&".encode() + body
    disposition = f'Content-Disposition: form-data; name="{FORM_FIELD}"'
    if (boundary := parsed.get_boundary()) and disposition.encode() not in body:
        return f"--{boundary}\r\n{disposition}\r\n\r\n{uuid4()}\r\n".encode() + body
    return body
