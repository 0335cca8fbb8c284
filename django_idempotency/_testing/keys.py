"""Makes a test client add a key to each write that has none."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from email.message import Message
from typing import TYPE_CHECKING, Any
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

if TYPE_CHECKING:
    from django.test import AsyncClient, Client


def adding_keys(client: Client | AsyncClient) -> Callable[..., Any]:
    """A stand-in for `generic`, through which all three clients send every request."""
    send: Callable[..., Any] = client.generic

    def generic(
        method: str,
        path: object,
        data: Any = "",
        content_type: str = "application/octet-stream",
        *args: Any,
        headers: Mapping[str, str] | None = None,
        **extra: Any,
    ) -> Any:
        if method.upper() in WRITE_METHODS:
            policy = _policy(method.upper(), str(path))
            key_header = policy.dialect.key_header
            if policy.key_from is key_from_field:
                if not data:
                    content_type = FORM
                data = _with_field(force_bytes(data), content_type)
                # The scope of a guest's form is the CSRF cookie.
                if settings.CSRF_COOKIE_NAME not in client.cookies:
                    client.cookies[settings.CSRF_COOKIE_NAME] = get_random_string(32)
            elif key_header:
                headers = dict(headers or {})
                given = {_header_name(name) for name in (*headers, *extra, *client.defaults)}
                if _header_name(key_header) not in given:
                    headers[key_header] = str(uuid4())
        return send(method, path, data, content_type, *args, headers=headers, **extra)

    return generic


def _policy(method: str, url: str) -> Policy:
    """The policy of the view at this URL, or the project's if none is found."""
    path = unquote(urlsplit(url).path)
    # `i18n_patterns` resolve only in the language of their prefix.
    language = translation.get_language_from_path(path) or translation.get_language()
    try:
        with translation.override(language):
            callback = resolve(path).func
    except Resolver404:  # Middleware may yet choose other patterns.
        return _settings.policy()
    for write in writes(callback):
        if write.method == method:
            return write.table.policy(method) or _settings.policy()
    return _settings.policy()


def _header_name(name: str) -> str:
    return name.upper().replace("-", "_").removeprefix("HTTP_")


def _with_field(body: bytes, content_type: str) -> bytes:
    """The form's body with a key field first, unless it has one."""
    parsed = Message()
    parsed["Content-Type"] = content_type or ""
    if parsed.get_content_type() == FORM:
        if FORM_FIELD in QueryDict(body):
            return body
        return f"{FORM_FIELD}={uuid4()}&".encode() + body
    disposition = f'Content-Disposition: form-data; name="{FORM_FIELD}"'
    boundary = parsed.get_boundary()
    if boundary and disposition.encode() not in body:
        return f"--{boundary}\r\n{disposition}\r\n\r\n{uuid4()}\r\n".encode() + body
    return body
