"""Signals, and the log lines that go with them.

A key can unlock a response, and a database error's text can quote a body, so the log holds only
ids and the names of types.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.dispatch import Signal

from .. import signals
from .._db.rows import Claim
from .._text import dotted_name
from .attempt import Attempt

logger = logging.getLogger("django_idempotency")

_NAMES_AND_LEVELS = {
    signals.completed: ("completed", logging.DEBUG),
    signals.replayed: ("replayed", logging.INFO),
    signals.refused: ("refused", logging.INFO),
    signals.reconciled: ("reconciled", logging.INFO),
    signals.became_indeterminate: ("became_indeterminate", logging.ERROR),
}


def announce(
    signal: Signal,
    subject: Any,
    alias: str,
    status: int | None = None,
    reason: str = "",
    *,
    attempt: Attempt | None = None,
) -> None:
    """`subject` is a claim, a record or an audit entry. Free if nobody listens or logs."""
    _, level = _NAMES_AND_LEVELS[signal]
    if not (signal.has_listeners(signals.Event) or logger.isEnabledFor(level)):
        return
    event = signals.Event(
        mode=subject.mode,
        key=subject.key,
        command_id=UUID(str(subject.command_id)),
        request_id=subject.request_id,
        view_name=subject.view_name,
        database=alias,
        status=status,
        reason=reason,
        duration=attempt.elapsed() if attempt else None,
    )
    _log_and_send(signal, event)


def announce_refusal(
    attempt: Attempt, mode: str, view_name: str, alias: str | None, status: int | None, code: str
) -> None:
    event = signals.Event(
        mode=mode,
        key=attempt.key,
        command_id=None,
        request_id=attempt.request_id,
        view_name=view_name,
        database=alias,
        status=status,
        reason=code,
        duration=attempt.elapsed(),
    )
    _log_and_send(signals.refused, event)


def announce_missing_key(
    attempt: Attempt, mode: str, view_name: str, actor: Callable[[], str], reason: str
) -> None:
    """Not logged, and free if nobody listens: during a rollout this is most writes."""
    if attempt.announced_keyless or not signals.key_missing.has_listeners(signals.Event):
        return
    attempt.announced_keyless = True
    event = signals.Event(
        mode=mode,
        key=None,
        command_id=None,
        request_id=attempt.request_id,
        view_name=view_name,
        database=None,
        status=None,
        reason=reason,
        actor=actor(),
    )
    _send(signals.key_missing, event)


def _log_and_send(signal: Signal, event: signals.Event) -> None:
    name, level = _NAMES_AND_LEVELS[signal]
    facts = event.view_name, event.request_id, event.command_id, event.status, event.reason
    _emit(level, "%s: view=%s request_id=%s command_id=%s status=%s reason=%r", name, *facts)
    _send(signal, event)


def _send(signal: Signal, event: signals.Event) -> None:
    try:
        signal.send_robust(signals.Event, event=event)
    except Exception as error:  # Django fails to log a receiver without a name, such as a partial.
        _emit(logging.ERROR, "a receiver raised %s", dotted_name(error.__context__ or error))


def _emit(level: int, message: str, *facts: object) -> None:
    # A project's log filter may raise, and must no more fail a committed request than a receiver.
    with suppress(Exception):
        logger.log(level, message, *facts)


def log_store_failure(claim: Claim, error: Exception) -> None:
    _log(logging.ERROR, f"could not store the outcome ({dotted_name(error)})", claim)


def log_hook_failure(claim: Claim, failure: str) -> None:
    _log(
        logging.ERROR, f"an on_commit hook raised {failure}, and any later ones were skipped", claim
    )


def log_late_result(claim: Claim) -> None:
    _log(
        logging.ERROR,
        "a handler ended after its key was reconciled or taken over; see the audit trail",
        claim,
    )


def log_undecryptable(claim: Claim, error: Exception) -> None:
    message = "could not open the record: view=%s request_id=%s digest=%s. %s"
    _emit(logging.ERROR, message, claim.view_name, claim.request_id, claim.digest, error)


def log_interruption(claim: Claim, failure: str) -> None:
    _log(logging.WARNING, f"interrupted by {failure}; a retry will resume it", claim)


def _log(level: int, what: str, claim: Claim) -> None:
    message = "%s: view=%s request_id=%s command_id=%s"
    _emit(level, message, what, claim.view_name, claim.request_id, claim.command_id)
