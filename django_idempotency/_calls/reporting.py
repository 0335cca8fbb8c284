"""Tells the log and the signal's receivers that an attempt at a queued call has failed."""

import logging

from .. import signals
from ..models import QueuedCall


def report_failure(call: QueuedCall, error: Exception | None) -> None:
    """`call` has been read again, so it holds the failure. It is logged as Django logs a 500."""
    is_given_up = call.due_at is None
    outcome = "given up" if is_given_up else "failed"
    _log(call, logging.ERROR, outcome, error)
    signals._send_to_receivers(
        signals.call_failed, QueuedCall, call=call, exception=error, given_up=is_given_up
    )


def report_waiting(call: QueuedCall) -> None:
    """It has met a duplicate that is running, or one that needs a person. That is no failure."""
    _log(call, logging.INFO, "waits", None)


def _log(call: QueuedCall, level: int, outcome: str, error: Exception | None) -> None:
    message = "call=%s name=%s attempt=%s %s: %s"
    facts = (call.pk, call.name, call.attempts, outcome, call.failure)
    signals._log(level, message, *facts, error=error)
