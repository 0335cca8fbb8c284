"""What a browser needs of a response, and what must not be stored with a page."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from html.parser import HTMLParser
from typing import TYPE_CHECKING, Any

from django.contrib import messages
from django.core.exceptions import BadRequest, SuspiciousOperation
from django.http.multipartparser import MultiPartParserError
from django.template import context_processors
from django.utils.datastructures import CaseInsensitiveMapping
from django.utils.html import escape, format_html
from django.utils.translation import gettext_lazy

from .._engine.fingerprints import is_secret
from .stored_responses import StoredResponse

if TYPE_CHECKING:
    from .adapter import Adapter

FORM_FIELD = "idempotency_key"
ALREADY_SENT = gettext_lazy("This form had been sent already, so nothing was done a second time.")
# What `sensitive_post_parameters()` means without names.
ALL_FIELDS = "__ALL__"
# Stored with a page's headers, and never sent.
_NONCE_HEADER = "Idempotency-Nonce"
_HTMX_REDIRECTS = ("HX-Redirect", "HX-Location", "HX-Refresh")


def nonce(request: Any) -> Any:
    """That of Django 6's content security policy, or of django-csp's. False until it is read."""
    csp = getattr(context_processors, "csp", None)
    djangos = csp(request)["csp_nonce"] if csp else None
    return getattr(request, "csp_nonce", None) if djangos is None else djangos


def with_nonce(stored: StoredResponse, request: Any) -> StoredResponse:
    used = _is_page(stored) and nonce(request)
    if not used:
        return stored
    return replace(stored, headers=stored.headers | {_NONCE_HEADER: str(used)})


def with_fresh_nonce(stored: StoredResponse, request: Any) -> StoredResponse:
    """The policy that goes out with a replay allows only this request's nonce."""
    if _NONCE_HEADER not in stored.headers:
        return stored
    headers = dict(stored.headers)
    stale = headers.pop(_NONCE_HEADER)
    fresh = stale if nonce(request) is None else str(nonce(request))
    return replace(
        stored,
        headers={name: value.replace(stale, fresh) for name, value in headers.items()},
        body=stored.body.replace(stale.encode(), fresh.encode()),
    )


def repeats_secret(stored: StoredResponse, adapter: Adapter) -> bool:
    """An invalid form shows what was typed into it, a card's number beside its CVV."""
    if not _is_page(stored):
        return False
    secrets = _posted_secrets(adapter.http_request, adapter.secret_names())
    if not secrets:
        return False
    spellings = {spelling for secret in secrets for spelling in (secret, escape(secret))}
    # As a whole word, since three digits are in many a token.
    pattern = rf"(?<![^\W_])(?:{'|'.join(map(re.escape, spellings))})(?![^\W_])"
    return bool(re.search(pattern, stored.body.decode(errors="replace") + " " + stored.data))


def _is_page(stored: StoredResponse) -> bool:
    return bool(stored.body) and any(
        name.lower() == "content-type" and "html" in value for name, value in stored.headers.items()
    )


def _posted_secrets(request: Any, marked: list[str]) -> set[str]:
    def is_secret_field(name: str) -> bool:
        if name in (FORM_FIELD, "csrfmiddlewaretoken"):
            return False
        return ALL_FIELDS in marked or name in marked or is_secret(name)

    secrets: set[str] = set()
    # A form that cannot be parsed is in no page.
    with suppress(BadRequest, MultiPartParserError, SuspiciousOperation):
        for name in filter(is_secret_field, request.POST):
            secrets.update(value.strip() for value in request.POST.getlist(name))
    return secrets - {""}


def telling_of_replay(stored: StoredResponse, request: Any) -> StoredResponse:
    """Or the visitor would read "Money sent", as if it had been sent again."""
    headers = CaseInsensitiveMapping(stored.headers)
    if 300 <= stored.status < 400 or any(name in headers for name in _HTMX_REDIRECTS):
        messages.info(request, str(ALREADY_SENT), fail_silently=True)
        return stored
    if not _is_page(stored):
        return stored
    place = _BodyFinder.end_of_tag(stored.body)
    if place is None:
        return stored  # It is a fragment, and the form's script tells the visitor.
    notice = format_html('<p class="idempotency-already-sent" role="status">{}</p>', ALREADY_SENT)
    in_any_charset = notice.encode("ascii", "xmlcharrefreplace")
    return replace(stored, body=stored.body[:place] + in_any_charset + stored.body[place:])


class _BodyFinder(HTMLParser):
    """A script or a comment may hold the text `<body>` too, so a search would not do."""

    _end: int | None = None

    @classmethod
    def end_of_tag(cls, page: bytes) -> int | None:
        finder = cls()
        # As one line of Latin-1, each column is the offset of a byte.
        finder.feed(page.decode("latin-1").replace("\n", " "))
        return finder._end

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag == "body" and self._end is None:
            _line, column = self.getpos()
            self._end = column + len(self.get_starttag_text() or "")
