"""Signals for metrics and alerts. Each is sent once its fact is committed."""

import logging
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from uuid import UUID

from django.dispatch import Signal

from ._text import dotted_name

__all__ = [
    "Event",
    "became_indeterminate",
    "call_failed",
    "completed",
    "key_missing",
    "reconciled",
    "refused",
    "replayed",
]


@dataclass(frozen=True, kw_only=True)
class Event:
    """What happened to a request, a `once` function or a step. Receivers get it as `event`.

    Attributes:
        mode: "receipt", "reservation" or "resumable".
        key: The idempotency key, or None if there was none.
        command_id: The id of the record. None for `refused` and `key_missing`.
        request_id: The id of the attempt.
        view_name: The name of the view, or of the function.
        database: The alias that holds the key, or None if none was chosen.
        status: The response's status, or None if that is not known or there is no response.
        reason: Why it happened. Each signal says what this holds.
        actor: Who called, without any credential. Only `key_missing` sets it.
        duration: The time since the attempt began. None for `reconciled` and `key_missing`.
    """

    mode: str
    key: str | None
    command_id: UUID | None
    request_id: str
    view_name: str
    database: str | None
    status: int | None
    reason: str
    actor: str = ""
    duration: timedelta | None = None


completed = Signal(use_caching=True)
"""An attempt has finished, and its result is committed. `event.reason` is empty."""

replayed = Signal(use_caching=True)
"""A duplicate got the stored result, and ran no handler. `event.reason` is empty."""

refused = Signal(use_caching=True)
"""A request or a call was refused. `event.reason` is the refusal's code."""

became_indeterminate = Signal(use_caching=True)
"""An attempt may have had its effect, so its key waits to be reconciled.

`event.reason` is the exception's type, or the response's status.
"""

reconciled = Signal(use_caching=True)
"""A person or a reconciler has acted on a record. `event.reason` is the audit entry's action."""

key_missing = Signal(use_caching=True)
"""A protected write came without a key, from the caller in `event.actor`.

`event.reason` is the refusal's code if a key was required, and otherwise empty.
"""

call_failed = Signal(use_caching=True)
"""An attempt at a queued call has failed. Waiting for a duplicate or for a person is no failure.

Its receivers get no `event`, but the `call`, the `exception` or None, and whether it is `given_up`.
"""


# A key can unlock a response, and a database error's text can quote a body, so our messages hold
# only ids and the names of types.
_logger = logging.getLogger("django_idempotency")
_LEVELS = {
    completed: logging.DEBUG,
    replayed: logging.INFO,
    refused: logging.INFO,
    reconciled: logging.INFO,
    became_indeterminate: logging.ERROR,
}
_NAMES = {
    completed: "completed",
    replayed: "replayed",
    refused: "refused",
    reconciled: "reconciled",
    became_indeterminate: "became_indeterminate",
}


def _is_heard(signal: Signal) -> bool:
    """Whether a receiver or the log would get this signal. If not, no event need be built."""
    return signal.has_listeners(Event) or _logger.isEnabledFor(_LEVELS.get(signal, logging.NOTSET))


def _send(signal: Signal, *, command_id: object, **facts: Any) -> None:
    command_uuid = UUID(str(command_id)) if command_id else None
    event = Event(command_id=command_uuid, **facts)
    if signal in _LEVELS:
        _log(
            _LEVELS[signal],
            "%s: view=%s request_id=%s command_id=%s status=%s reason=%r",
            _NAMES[signal],
            event.view_name,
            event.request_id,
            event.command_id,
            event.status,
            event.reason,
        )
    _send_to_receivers(signal, Event, event=event)


def _send_to_receivers(signal: Signal, sender: type, **arguments: Any) -> None:
    try:
        responses = signal.send_robust(sender, **arguments)
    except Exception as error:
        # `send_robust` itself raises when it logs a failed receiver that has no name, such as a
        # partial. The receiver's own exception is then the context.
        _log(logging.ERROR, "a receiver raised %s", dotted_name(error.__context__ or error))
        _raise_if_time_limit(error)
        _raise_if_time_limit(error.__context__)
        return
    for _receiver, response in responses:
        _raise_if_time_limit(response)


def _log(level: int, message: str, *facts: object, error: BaseException | None = None) -> None:
    try:
        _logger.log(level, message, *facts, exc_info=error)
    except Exception as logs_error:  # A project's log filter must not fail a committed request.
        _raise_if_time_limit(logs_error)


def _raise_if_time_limit(outcome: Any) -> None:
    """Celery and RQ raise these in whatever code is running, and the task must get them."""
    if type(outcome).__name__ in ("SoftTimeLimitExceeded", "JobTimeoutException"):
        raise outcome
