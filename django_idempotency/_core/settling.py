"""Records how an attempt ended whose key committed before it ran."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from django.db import Error

from .. import signals
from .._db.rows import Result
from .._db.store import Store
from .._db.transactions import with_retries
from .._text import dotted_name
from ..models import State
from . import events
from .attempt import Attempt
from .work import Work


def settle(attempt: Attempt, work: Work, store: Store, result: Result | None, failure: str) -> None:
    """Whatever goes wrong here, the caller gets what the work gave."""
    attempt.save_notes = None
    try:
        if not _write_outcome(attempt, work, store, result, failure):
            attempt.is_late = True
            ending = "mark_no_effect()" if attempt.no_effect else failure
            if store.audit_late_result(result, ending, attempt.notes):
                events.log_late_result(store.claim)
    except Exception as error:
        events.log_store_failure(store.claim, error)
        # If this fails too, the record stays running and is abandoned in time.
        with suppress(Error):
            _mark_failed(attempt, store, failure or f"{work.summary}, {dotted_name(error)}")


def _write_outcome(
    attempt: Attempt, work: Work, store: Store, result: Result | None, failure: str
) -> bool:
    """False if the record was reconciled or taken over while the work ran."""
    if attempt.no_effect:
        return _end_as(None, store, store.free_key)
    if result is None or failure:
        return _mark_failed(attempt, store, failure)
    hidden = with_retries(store.alias, work.object_is_hidden)
    complete = partial(store.complete, result, attempt.notes, hidden=hidden)
    if completed := _end_as(State.COMPLETED, store, complete):
        attempt.is_stored = True
        events.announce(signals.completed, store.claim, store.alias, result.status, attempt=attempt)
    return completed


def _mark_failed(attempt: Attempt, store: Store, failure: str) -> bool:
    if store.claim.attempt and not attempt.needs_a_person:
        interrupt = partial(store.mark_interrupted, failure, attempt.notes)
        if interrupted := with_retries(store.alias, interrupt):
            events.log_interruption(store.claim, failure)
        return interrupted
    failure = attempt.needs_a_person or failure
    mark = partial(store.mark_indeterminate, failure, attempt.notes)
    if marked := _end_as(State.INDETERMINATE, store, mark):
        events.announce(
            signals.became_indeterminate, store.claim, store.alias, reason=failure, attempt=attempt
        )
    return marked


def _end_as(state: State | None, store: Store, write: Callable[[], bool]) -> bool:
    tries = 0

    def end() -> bool:
        nonlocal tries
        tries += 1
        # A write also changes nothing if an earlier try of it committed unheard.
        return write() or (tries > 1 and store.left_it_as(state))

    return with_retries(store.alias, end)
