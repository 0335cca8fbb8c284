"""Why a request is refused, and how a dialect words that."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

from django.core.serializers.json import DjangoJSONEncoder
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.utils.encoding import escape_uri_path
from django.utils.http import escape_leading_slashes, url_has_allowed_host_and_scheme
from django.utils.translation import gettext, gettext_noop, override

from .._engine.attempt import OtherTenant
from .._engine.rows import Row
from ..exceptions import (
    Conflict,
    Indeterminate,
    InProgress,
    Refused,
    ResultGone,
    Retryable,
    RetryAfter,
    Unavailable,
)
from .pages import nonce
from .stored_responses import FinalResponse

# It is in whole seconds, because urllib3 rejects a fraction.
RETRY_AFTER = "2"
_REDIRECTS_THAT_RESEND = (307, 308)


class KeyInvalid(Refused):
    """The request's key is unusable. The message is translated when a dialect words it."""

    code = "idempotency_key_invalid"

    def __init__(self, template: str, **values: Any) -> None:
        super().__init__(template)
        self.template = template
        self.values = values


class KeyRequired(KeyInvalid):
    code = "idempotency_key_required"


DEFAULT_STATUSES = {
    KeyRequired.code: 400,
    KeyInvalid.code: 400,
    Conflict.code: 409,
    ResultGone.code: 410,
    InProgress.code: 503,
    Indeterminate.code: 503,
    Unavailable.code: 503,
}


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """Why a request was refused, as a dialect's `refusal_body` and `refusal_headers` get it.

    Attributes:
        code: The reason, such as "idempotency_conflict". It is never translated.
        status: The response's status, from the dialect's `statuses`.
        message: An explanation for the client, in the dialect's language or else the active one.
        retryable: Whether the same request, with the same key, may succeed later.
        request_id: The id of this attempt.
        original_request_id: If the key is indeterminate, the id of the attempt that left it so.
        request_headers: The request's headers. They may hold the caller's credential.
    """

    code: str
    status: int
    message: str
    retryable: bool
    request_id: str
    original_request_id: str | None = None
    # These stay out of the repr, so that no log gets the caller's credential.
    request_headers: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The names of a contract's headers, and the shape of its refusals. It is frozen.

    Attributes:
        key_header: The request header that holds the key. With None, the policy needs `key_from`.
        quoted_key: Whether a quoted string is the same key as its bare form.
        echo_key: Whether responses repeat a valid key in `key_header`.
        replay_header: The response header that is set to "true" on a replay.
        request_id_header: The response header that names this attempt. None means
            IDEMPOTENCY_REQUEST_ID_HEADER.
        original_request_header: A response header that names the attempt that ran.
        meta_command_id: Whether a receipt adds `meta.command_id` to a JSON response.
        statuses: The status for each refusal's code that is not to have its default one.
        refusal_body: A `callable(refusal)` that gives JSON data. It bypasses the exception handler
            and the renderer.
        refusal_content_type: The content type of that body.
        refusal_headers: A `callable(refusal)` that gives headers, which are applied last.
        language: A fixed language for messages, such as "pt-br". None means the active one.

    Raises:
        ValueError: A header's name, a code, a status or a callable is unusable.
    """

    key_header: str | None = "Idempotency-Key"
    quoted_key: bool = False
    echo_key: bool = False
    replay_header: str = "Idempotent-Replay"
    request_id_header: str | None = None
    original_request_header: str | None = None
    meta_command_id: bool = True
    statuses: Mapping[str, int] = field(default_factory=dict, hash=False)
    refusal_body: Callable[[Refusal], Mapping[str, Any]] | None = None
    refusal_content_type: str = "application/json"
    refusal_headers: Callable[[Refusal], Mapping[str, str]] | None = None
    language: str | None = None
    # This header names the account that a caller acts for. Each account has its own keys.
    _account: str | None = field(default=None, repr=False)
    # Refusals are rendered with this template, unless `refusal_body` is given.
    _refusal_template: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        optional = (self.key_header, self.request_id_header, self.original_request_header)
        given = [name for name in optional if name is not None]
        for name in (self.replay_header, *given):
            if not is_header_name(name):
                raise ValueError(f"{name!r} is not a header name.")
        for code, status in self.statuses.items():
            if code not in DEFAULT_STATUSES:
                raise ValueError(f"{code!r} is not one of {', '.join(DEFAULT_STATUSES)}.")
            if status not in range(400, 600):
                raise ValueError(f"The status of {code} must be from 400 to 599, not {status!r}.")
        for hook in (self.refusal_body, self.refusal_headers):
            if hook is not None and not callable(hook):
                raise ValueError(f"Expected None or a callable(refusal), not {hook!r}.")
        object.__setattr__(self, "statuses", {**DEFAULT_STATUSES, **self.statuses})

    def replace(self, **fields: Any) -> Self:
        """Return a copy of this dialect with some fields changed.

        Args:
            **fields: The new values, by the names of the fields. A new `statuses` is laid over
                the default statuses, and not over this dialect's.

        Raises:
            TypeError: A keyword is not a field.
            ValueError: A field has an unusable value.
        """
        return dataclasses.replace(self, **fields)


def is_header_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII))


def word(
    refused: Refused, row: Row | None, dialect: Dialect, request_id: str, request: HttpRequest
) -> Refusal:
    """Put a refusal into a dialect's words. `row` is the record that has the key, if any does."""
    template, values = _message(refused, row, request)
    translate = gettext
    if dialect.language:
        # `override` does nothing when USE_I18N is off, but the dialect's language still applies.
        from django.utils.translation import trans_real

        translate = trans_real.translation(dialect.language).gettext
    return Refusal(
        code=refused.code,
        status=dialect.statuses[refused.code],
        message=translate(template) % values,
        retryable=isinstance(refused, Retryable),
        request_id=request_id,
        original_request_id=values.get("original_request_id"),
        request_headers=request.headers,
    )


def _message(refused: Refused, row: Row | None, request: HttpRequest) -> tuple[str, dict[str, Any]]:
    """The untranslated message, and the values for its placeholders."""
    match refused:
        case KeyInvalid():
            return refused.template, refused.values
        case OtherTenant():
            template = gettext_noop(
                "This idempotency key was already used by another tenant. The server must put the "
                "tenant in the key or the scope."
            )
        case Conflict():
            assert row, "Only a record can be in conflict with a request."
            return _conflict_message(row, request)
        case InProgress():
            template = gettext_noop(
                "A request with this idempotency key is still running. Retry with the same key."
            )
        case Indeterminate():
            assert row, "Only a record can be indeterminate."
            template = gettext_noop(
                "Request %(original_request_id)s used this idempotency key, and its outcome is "
                "unknown. Do not send it with a new key: contact support."
            )
            return template, {"original_request_id": row.request_id}
        case ResultGone():
            assert row, "Only a record can have lost its result."
            template = gettext_noop(
                "The request with this idempotency key completed with status %(status)s, "
                "but its response is not available."
            )
            return template, {"status": row.response_status}
        case _:
            template = gettext_noop("The request met a temporary failure. Retry with the same key.")
    return template, {}


def _conflict_message(row: Row, request: HttpRequest) -> tuple[str, dict[str, Any]]:
    if row.response_status in _REDIRECTS_THAT_RESEND:
        template = gettext_noop(
            "This idempotency key was already used by a request that got a %(status)s "
            "redirect, so it cannot be used at another address."
        )
        return template, {"status": row.response_status}
    if row.method != request.method:
        template = gettext_noop("This idempotency key was already used with another method.")
    elif row.path != escape_uri_path(request.path):
        template = gettext_noop("This idempotency key was already used with another path.")
    else:
        template = gettext_noop(
            "This idempotency key was already used with another body, query, media type or host."
        )
    return template, {}


def body(refusal: Refusal, dialect: Dialect) -> Mapping[str, Any]:
    make_body = dialect.refusal_body or default_body
    return make_body(refusal)


def response(refusal: Refusal, dialect: Dialect, request: HttpRequest) -> HttpResponse:
    if dialect._refusal_template and not dialect.refusal_body:
        return _page(refusal, dialect._refusal_template, dialect.language, request)
    content = json.dumps(body(refusal, dialect), cls=DjangoJSONEncoder)
    return FinalResponse(content, status=refusal.status, content_type=dialect.refusal_content_type)


def _page(
    refusal: Refusal, template: str, language: str | None, request: HttpRequest
) -> HttpResponse:
    context = {
        "refusal": refusal,
        "form_url": _form_url(request),
        "nonce": nonce(request),
        # Support finds the first post by its key, since a refused request's id is not stored.
        "key": request.idempotency.key,  # type: ignore[attr-defined]
    }
    in_language = override(language) if language else nullcontext()
    with in_language:
        page = render_to_string(template, context, request)
    # This header tells form.js that htmx should show the page.
    return FinalResponse(page, status=refusal.status, headers={"Idempotency-Refusal": refusal.code})


def _form_url(request: HttpRequest) -> str:
    """A form may be on another page than the one that it posts to."""
    referrer = request.headers.get("Referer", "")
    if url_has_allowed_host_and_scheme(referrer, request.get_host()):
        return referrer
    return escape_leading_slashes(request.get_full_path())


def headers(
    refusal: Refusal, dialect: Dialect, cause: BaseException | None = None
) -> dict[str, str]:
    result = {}
    if isinstance(cause, RetryAfter):
        result["Retry-After"] = str(math.ceil(cause.delay.total_seconds()))
    elif refusal.retryable:
        result["Retry-After"] = RETRY_AFTER
    if dialect.refusal_headers:
        result.update(dialect.refusal_headers(refusal))
    return result


def default_body(refusal: Refusal) -> dict[str, str]:
    fields = {"detail": refusal.message, "code": refusal.code, "request_id": refusal.request_id}
    if refusal.original_request_id:
        fields["original_request_id"] = refusal.original_request_id
    return fields
