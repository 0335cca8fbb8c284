"""Signals for metrics and alerts. Each passes one `event`, once its fact is committed."""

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
    "completed",
    "key_missing",
    "reconciled",
    "refused",
    "replayed",
]


@dataclass(frozen=True, kw_only=True)
class Event:
    mode: str
    key: str | None
    command_id: UUID | None
    request_id: str
    view_name: str
    database: str | None
    status: int | None
    reason: str
    # Who called. Only `key_missing` says.
    actor: str = ""
    # How long the attempt had taken. None for `reconciled` and `key_missing`.
    duration: timedelta | None = None


completed = Signal(use_caching=True)
replayed = Signal(use_caching=True)
refused = Signal(use_caching=True)
became_indeterminate = Signal(use_caching=True)
reconciled = Signal(use_caching=True)
key_missing = Signal(use_caching=True)

# A key can unlock a response, and a database error's text can quote a body, so the log holds only
# ids and the names of types.
_logger = logging.getLogger("django_idempotency")
_LEVELS = {
    completed: logging.DEBUG,
    replayed: logging.INFO,
    refused: logging.INFO,
    reconciled: logging.INFO,
    became_indeterminate: logging.ERROR,
}
_NAMES = {globals()[name]: name for name in __all__}


def _is_heard(signal: Signal) -> bool:
    return signal.has_listeners(Event) or _logger.isEnabledFor(_LEVELS.get(signal, logging.NOTSET))


def _send(signal: Signal, *, command_id: object, **facts: Any) -> None:
    event = Event(command_id=UUID(str(command_id)) if command_id else None, **facts)
    if level := _LEVELS.get(signal):
        message = "%s: view=%s request_id=%s command_id=%s status=%s reason=%r"
        ids = event.view_name, event.request_id, event.command_id
        _log(level, message, _NAMES[signal], *ids, event.status, event.reason)
    try:
        outcomes: Any = signal.send_robust(Event, event=event)
    except Exception as error:  # Django fails to log a receiver without a name, such as a partial.
        outcomes = [(signal, error), (signal, error.__context__)]
        _log(logging.ERROR, "a receiver raised %s", dotted_name(error.__context__ or error))
    for _receiver, outcome in outcomes:
        _raise_if_time_limit(outcome)


def _log(level: int, message: str, *facts: object) -> None:
    try:
        _logger.log(level, message, *facts)
    except Exception as error:  # A project's log filter must not fail a committed request.
        _raise_if_time_limit(error)


def _raise_if_time_limit(outcome: Any) -> None:
    """Celery and RQ raise these in whatever code is running, and the task must get them."""
    if type(outcome).__name__ in ("SoftTimeLimitExceeded", "JobTimeoutException"):
        raise outcome
