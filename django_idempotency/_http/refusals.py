"""Every reason for which a request is turned away, and its words."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.utils.translation import gettext_noop

from .. import _codes
from .._core.operation import TurnedAway

if TYPE_CHECKING:
    from .keys import KeyFormat


DEFAULT_STATUSES = {
    _codes.KEY_REQUIRED: 400,
    _codes.KEY_INVALID: 400,
    _codes.CONFLICT: 409,
    _codes.RESPONSE_GONE: 410,
    _codes.IN_PROGRESS: 503,
    _codes.INDETERMINATE: 503,
    _codes.UNAVAILABLE: 503,
}
# Whole seconds, because urllib3 rejects a fraction.
RETRY_AFTER = "2"
_REDIRECTS_THAT_RESEND = (307, 308)


class Worded(TurnedAway):
    """A refusal with its message, still to be translated."""

    def __init__(self, code: str, template: str, **values: Any) -> None:
        super().__init__(code)
        self.template = template
        self.values = values

    def message(self, translate: Callable[[str], str]) -> str:
        return translate(self.template) % self.values


def header_required(header: str) -> Worded:
    template = gettext_noop("This request needs an idempotency key in the %(header)s header.")
    return Worded(_codes.KEY_REQUIRED, template, header=header)


def identifier_required() -> Worded:
    template = gettext_noop("This request lacks the identifier that is its idempotency key.")
    return Worded(_codes.KEY_REQUIRED, template)


def key_invalid(key_format: KeyFormat) -> Worded:
    template = gettext_noop("The idempotency key must be %(format)s.")
    return Worded(_codes.KEY_INVALID, template, format=key_format.description)


def key_badly_quoted() -> Worded:
    template = gettext_noop("The idempotency key opens with a quote but is not one quoted string.")
    return Worded(_codes.KEY_INVALID, template)


def header_repeated(header: str) -> Worded:
    template = gettext_noop(
        "The %(header)s header was sent more than once, with different values. Send one."
    )
    return Worded(_codes.KEY_INVALID, template, header=header)


def key_guessable() -> Worded:
    template = gettext_noop(
        "Anonymous callers share their idempotency keys, so the key must be a random UUID."
    )
    return Worded(_codes.KEY_INVALID, template)


def key_is_placeholder() -> Worded:
    template = gettext_noop(
        "This idempotency key is a placeholder that other anonymous callers may send too. "
        "Generate a random UUID."
    )
    return Worded(_codes.KEY_INVALID, template)


def scope_header_missing(header: str) -> Worded:
    template = gettext_noop("An idempotency key needs the %(header)s header to say whose it is.")
    return Worded(_codes.KEY_INVALID, template, header=header)


def visitor_unknown() -> Worded:
    template = gettext_noop(
        "An anonymous visitor's form needs a verified CSRF token to say whose key it is."
    )
    return Worded(_codes.KEY_INVALID, template)


def explained(refusal: TurnedAway, method: str, path: str) -> Worded:
    """A refusal of the core's, as it concerns a request with this method and path."""
    if isinstance(refusal, Worded):
        return refusal
    row: Any = refusal.row
    match refusal.code:
        case _codes.CONFLICT if row.response_status in _REDIRECTS_THAT_RESEND:
            template = gettext_noop(
                "This idempotency key was already used by a request that got a %(status)s "
                "redirect, so it cannot be used at another address."
            )
            return Worded(refusal.code, template, status=row.response_status)
        case _codes.CONFLICT if row.method != method:
            template = gettext_noop("This idempotency key was already used with another method.")
        case _codes.CONFLICT if row.path != path:
            template = gettext_noop("This idempotency key was already used with another path.")
        case _codes.CONFLICT:
            template = gettext_noop(
                "This idempotency key was already used with another body, query, media type or "
                "host."
            )
        case _codes.IN_PROGRESS:
            template = gettext_noop(
                "A request with this idempotency key is still running. Retry with the same key."
            )
        case _codes.INDETERMINATE:
            template = gettext_noop(
                "Request %(original_request_id)s used this idempotency key, and its outcome is "
                "unknown. Do not send it with a new key: contact support."
            )
            return Worded(refusal.code, template, original_request_id=row.request_id)
        case _codes.RESPONSE_GONE:
            template = gettext_noop(
                "The request with this idempotency key completed with status %(status)s, "
                "but its response is not available."
            )
            return Worded(refusal.code, template, status=row.response_status)
        case _:
            template = gettext_noop("The request met a temporary failure. Retry with the same key.")
    return Worded(refusal.code, template)
