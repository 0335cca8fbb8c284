"""Every reason for which a request is turned away, and its words."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.utils.translation import gettext_noop

if TYPE_CHECKING:
    from .keys import KeyFormat

KEY_REQUIRED = "idempotency_key_required"
KEY_INVALID = "idempotency_key_invalid"
CONFLICT = "idempotency_conflict"
RESPONSE_GONE = "idempotency_response_gone"
IN_PROGRESS = "idempotency_in_progress"
INDETERMINATE = "idempotency_indeterminate"
UNAVAILABLE = "idempotency_unavailable"

DEFAULT_STATUSES = {
    KEY_REQUIRED: 400,
    KEY_INVALID: 400,
    CONFLICT: 409,
    RESPONSE_GONE: 410,
    IN_PROGRESS: 503,
    INDETERMINATE: 503,
    UNAVAILABLE: 503,
}
RETRYABLE = frozenset({IN_PROGRESS, UNAVAILABLE})
# Whole seconds, because urllib3 rejects a fraction.
RETRY_AFTER = "2"


class Refused(Exception):
    """Ends the request with a refusal, to be worded by the policy's dialect."""

    def __init__(self, code: str, template: str, **values: Any) -> None:
        super().__init__(code)
        self.code = code
        self.template = template
        self.values = values

    def message(self, translate: Callable[[str], str]) -> str:
        return translate(self.template) % self.values


def header_required(header: str) -> Refused:
    template = gettext_noop("This request needs an idempotency key in the %(header)s header.")
    return Refused(KEY_REQUIRED, template, header=header)


def identifier_required() -> Refused:
    template = gettext_noop("This request lacks the identifier that is its idempotency key.")
    return Refused(KEY_REQUIRED, template)


def key_invalid(key_format: KeyFormat) -> Refused:
    template = gettext_noop("The idempotency key must be %(format)s.")
    return Refused(KEY_INVALID, template, format=key_format.description)


def key_badly_quoted() -> Refused:
    template = gettext_noop("The idempotency key opens with a quote but is not one quoted string.")
    return Refused(KEY_INVALID, template)


def header_repeated(header: str) -> Refused:
    template = gettext_noop(
        "The %(header)s header was sent more than once, with different values. Send one."
    )
    return Refused(KEY_INVALID, template, header=header)


def key_guessable() -> Refused:
    template = gettext_noop(
        "Anonymous callers share their idempotency keys, so the key must be a random UUID."
    )
    return Refused(KEY_INVALID, template)


def key_is_placeholder() -> Refused:
    template = gettext_noop(
        "This idempotency key is a placeholder that other anonymous callers may send too. "
        "Generate a random UUID."
    )
    return Refused(KEY_INVALID, template)


def scope_header_missing(header: str) -> Refused:
    template = gettext_noop("An idempotency key needs the %(header)s header to say whose it is.")
    return Refused(KEY_INVALID, template, header=header)


def conflict(*, same_method: bool, same_path: bool) -> Refused:
    if not same_method:
        template = gettext_noop("This idempotency key was already used with another method.")
    elif not same_path:
        template = gettext_noop("This idempotency key was already used with another path.")
    else:
        template = gettext_noop(
            "This idempotency key was already used with another body, query, media type or host."
        )
    return Refused(CONFLICT, template)


def redirected(status: int) -> Refused:
    template = gettext_noop(
        "This idempotency key was already used by a request that got a %(status)s redirect, "
        "so it cannot be used at another address."
    )
    return Refused(CONFLICT, template, status=status)


def in_progress() -> Refused:
    template = gettext_noop(
        "A request with this idempotency key is still running. Retry with the same key."
    )
    return Refused(IN_PROGRESS, template)


def indeterminate(original_request_id: str) -> Refused:
    template = gettext_noop(
        "Request %(original_request_id)s used this idempotency key, and its outcome is unknown. "
        "Do not send it with a new key: contact support."
    )
    return Refused(INDETERMINATE, template, original_request_id=original_request_id)


def response_gone(status: int) -> Refused:
    template = gettext_noop(
        "The request with this idempotency key completed with status %(status)s, "
        "but its response is not available."
    )
    return Refused(RESPONSE_GONE, template, status=status)


def unavailable() -> Refused:
    template = gettext_noop("The request met a temporary failure. Retry with the same key.")
    return Refused(UNAVAILABLE, template)
