"""What becomes of a queued call whose attempt has not completed it, and who is told."""

import json
import logging
import time
import traceback
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from types import TracebackType
from typing import Any
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured

from .. import signals
from .._clock import UtcNow
from .._encryption import Seal
from .._engine.rules import Rules
from .._engine.transactions import with_retries
from .._phases import Phase, Wait
from .._text import storable
from ..models import QueuedCall, Record
from . import schedule
from .taking import Call

# A provider that says "Retry-After: 0" must not be asked as fast as a worker can run.
_SHORTEST_DELAY = timedelta(seconds=1)
_MOST_OF_MESSAGE = 2000
_MOST_OF_TRACEBACK = 16_000


@dataclass(frozen=True, kw_only=True)
class Setback:
    # Empty if the call only has to wait.
    failure: str = ""
    error: BaseException | None = None
    # No retry can help.
    is_final: bool = False
    # The attempt did not live to see how far it had got.
    was_cut_off: bool = False
    waiting_for: Wait | None = None
    # In place of the usual pause.
    delay: timedelta | None = None
    # The digest of the indeterminate operation that a person has to settle.
    blocker: UUID | str | None = None


def keep_trying_until() -> float:
    """How long a worker tries to store a setback while the database is down."""
    return time.monotonic() + Rules.abandon_after.total_seconds()


def record(call: Call, setback: Setback, give_up_after: timedelta) -> None:
    """Store it with the call, and tell the log and the signal's receivers."""
    store = partial(_store, call, setback, give_up_after)
    stored = with_retries(call.lane.alias, store, until=keep_trying_until())
    if stored is None:
        return  # Another worker has finished it.
    if setback.failure or stored.due_at is None:
        _report_failure(stored, setback.error)
    elif setback.blocker and call.waits_for != str(setback.blocker):
        # An operation that became indeterminate as time passed has told nobody yet.
        _log(stored, logging.ERROR, "has met an indeterminate record, and waits for a person")
    else:
        _log(stored, logging.INFO, f"waits ({setback.waiting_for})")


def report_lost_attempt(call: Call) -> None:
    for stored in call.row():
        stored.attempts = call.attempt - 1
        _report_failure(stored, None)


def report_unstored(call: Call, error: Exception) -> None:
    """The call is tried again once its hold has lapsed."""
    message = "call=%s name=%s attempt=%s could not store how it ended"
    signals._log(logging.ERROR, message, call.id, call.lane.name, call.attempt, error=error)


def _report_failure(call: QueuedCall, error: BaseException | None) -> None:
    """It is logged as Django logs a 500."""
    is_given_up = call.due_at is None
    outcome = "given up" if is_given_up else "failed"
    _log(call, logging.ERROR, f"{outcome}: {call.failure}", error)
    signals._send_to_receivers(
        signals.call_failed, QueuedCall, call=call, exception=error, given_up=is_given_up
    )


def may_give_up_unseen(call: Call) -> bool:
    """After an attempt that was cut off, which may have completed the call or left it in doubt."""
    records = Record.objects.using(call.lane.alias).filter(digest=call.digest).with_phase()
    found = records.only("pk").first()
    return found is None or found.phase in (Phase.INTERRUPTED, Phase.EXPIRED)


def _log(call: QueuedCall, level: int, what: str, error: BaseException | None = None) -> None:
    message = "call=%s name=%s attempt=%s %s"
    signals._log(level, message, call.pk, call.name, call.attempts, what, error=error)


def _store(call: Call, setback: Setback, give_up_after: timedelta) -> QueuedCall | None:
    found = call.own_row().annotate(now=UtcNow()).defer("arguments").first()
    if found:
        columns = {"report_by": None, "waiting_for": setback.waiting_for or ""}
        if setback.failure:
            columns |= _failure_columns(call, setback)
        if setback.blocker:
            columns |= _waiting_for_a_person(call, setback.blocker)
        else:
            columns |= _retry_or_give_up(call, found, found.now, setback, give_up_after)
        call.own_row().update(**columns)
    return call.row().defer("arguments").first()


def _waiting_for_a_person(call: Call, blocker: UUID | str) -> dict[str, Any]:
    """Reconciling wakes it. It is still tried, in case that happened a moment ago."""
    next_try = schedule.due(UtcNow() + schedule.pause_after(call.attempt))
    return schedule.no_longer_failing() | next_try | {"waits_for": blocker}


def _retry_or_give_up(
    call: Call, found: QueuedCall, now: datetime, setback: Setback, give_up_after: timedelta
) -> dict[str, Any]:
    tried_at = found.tried_at or now
    retrying_since = found.retrying_since or found.failing_since or tried_at
    give_up_at = retrying_since + give_up_after
    if setback.is_final or (now >= give_up_at and _has_known_end(call, setback)):
        return _given_up(setback, found, retrying_since)
    columns = {"waits_for": None, "retrying_since": retrying_since, "give_up_at": give_up_at}
    return columns | _next_try(call, setback, failing_since=found.failing_since or tried_at)


def _has_known_end(call: Call, setback: Setback) -> bool:
    return not setback.was_cut_off or may_give_up_unseen(call)


def _given_up(setback: Setback, found: QueuedCall, retrying_since: datetime) -> dict[str, Any]:
    return {
        **schedule.due(None),
        "waits_for": None,
        "failing_since": None,
        "retrying_since": found.failing_since or retrying_since,
        "give_up_at": UtcNow(),
        "failure": setback.failure or found.failure or "it waited for all of its give_up_after",
    }


def _next_try(call: Call, setback: Setback, failing_since: datetime) -> dict[str, Any]:
    if setback.delay is not None:
        delay = max(setback.delay, _SHORTEST_DELAY)
        return schedule.due(UtcNow() + delay) | {"failing_since": None}
    columns = schedule.due(UtcNow() + schedule.pause_after(call.attempt))
    if setback.failure:
        columns["failing_since"] = failing_since
    return columns


def _failure_columns(call: Call, setback: Setback) -> dict[str, Any]:
    details = _details(call, setback.error) if setback.error is not None else None
    return {"failure": setback.failure, "failed_at": UtcNow(), "failure_details": details}


def _details(call: Call, error: BaseException) -> str | None:
    described = traceback.TracebackException(type(error), error, _from_the_function(error))
    details = {
        "message": str(described)[:_MOST_OF_MESSAGE],
        "traceback": _shortened("".join(described.format())),
    }
    try:
        return Seal(call.digest, call.id).failure_details(json.dumps(storable(details)))
    except ImproperlyConfigured:
        return None  # The encryption keys are unusable, and the log has the exception.


def _from_the_function(error: BaseException) -> TracebackType | None:
    """The worker's own frames come first, and would fill the page's first screen."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_globals.get("__name__", "").startswith("django_idempotency."):
        entry = entry.tb_next
    return entry or error.__traceback__


def _shortened(text: str) -> str:
    """Both ends matter: the first has the original cause, and the last has the exception."""
    if len(text) <= _MOST_OF_TRACEBACK:
        return text
    half = _MOST_OF_TRACEBACK // 2
    return f"{text[:half]}\n...\n{text[-half:]}"
