"""Writes to its record how an attempt's handler has ended."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from django.core.exceptions import SynchronousOnlyOperation
from django.db import Error, transaction
from django.db.transaction import TransactionManagementError

from .. import signals
from .._encryption import CannotDecrypt
from .._phases import State
from .._text import dotted_name
from ..exceptions import Indeterminate, Refused, Unavailable
from . import commit_hooks, tenants, watching
from .attempt import Attempt, Completed
from .rows import Result
from .rules import DefaultRetention
from .store import Store
from .trail import LATE_SUCCESS, audit_late_result
from .transactions import in_transaction, is_contention, when_committed, with_retries

# A receipt


def is_to_commit(attempt: Attempt) -> bool:
    return attempt.result is not None and not attempt.work.no_effect


def write_receipt(store: Store) -> bool:
    """Complete the record in its transaction, or mark that for rollback and give False."""
    attempt = store.attempt
    result = attempt.result
    if result is None or not is_to_commit(attempt):
        transaction.set_rollback(True, store.alias)
        return False
    if not _complete(store, result, hidden=attempt.origin.is_object_hidden()):
        raise TransactionManagementError(
            "The receipt cannot be stored with the handler's writes. Raw SQL ended its "
            "transaction while the handler ran, or left the connection on another schema."
        )
    commit_hooks.watch(store.alias, partial(_record_failed_hook, store, result.status))
    return True


def confirm_receipt(store: Store) -> None:
    """Its transaction has committed, or has become part of a caller's."""
    attempt = store.attempt
    assert attempt.result
    status = attempt.result.status
    attempt.ending.stored()
    attempt.work.forget_result()
    if signals._is_heard(signals.completed):
        when_committed(store.alias, partial(attempt.announce, signals.completed, status))


def _record_failed_hook(store: Store, status: int | None, error: BaseException) -> BaseException:
    """The writes have committed all the same. Django skips the later hooks, ours among them."""
    attempt = store.attempt
    failure = dotted_name(error)
    attempt.ending.stored()
    try:
        with_retries(store.alias, partial(store.mark_hook_failed, failure))
    except Error as store_error:
        attempt.log(f"could not store the outcome ({dotted_name(store_error)})")
    attempt.log(f"an on_commit hook raised {failure}, and any later ones were skipped")
    attempt.announce(signals.completed, status)
    return attempt.origin.as_failure(error) if isinstance(error, Exception) else error


def block_if_half_committed(store: Store, *, is_claimed: bool) -> None:
    """If the record has survived the rollback, so have some writes. Mark it indeterminate."""
    attempt = store.attempt
    ending = attempt.ending
    # After a database error here the record stays running, and is abandoned in time.
    with suppress(Error):
        if is_claimed and store.find_half_committed(attempt.command_id):
            failure = (
                f"{attempt.failure}, after a statement had committed the receipt's transaction"
            )
            if store.mark_indeterminate(failure):
                attempt.announce(signals.became_indeterminate, reason=failure)
        elif not is_claimed and ending.row and isinstance(ending.refusal, Indeterminate):
            # The worker of the record in our way may have died before it could do this.
            store.find_half_committed(ending.row.command_id)


# A reservation, or a resumable operation


def withdraw_if_claimed(store: Store, error: BaseException) -> None:
    """After an error during the claim, so before any handler.

    The INSERT may have committed before the connection dropped, or before a time limit struck.
    """
    cause = error.__cause__ if isinstance(error, Unavailable) else error
    if isinstance(cause, Completed | Refused | CannotDecrypt) or is_contention(cause):
        return
    withdraw = store.end_lease if store.attempt.hold.lease else store.release
    with suppress(Error):  # The record then stays running, and is abandoned in time.
        with_retries(store.alias, withdraw)


def save_notes(store: Store) -> None:
    if not in_transaction(store.alias):
        with_retries(store.alias, store.save_notes)


def settle(store: Store) -> None:
    """Whatever the database does here, the caller gets what the handler gave."""
    attempt = store.attempt
    if attempt.is_of_queued_call:
        watching.storing(store.operation.rules.abandon_after)
    try:
        if not _write_outcome(store):
            attempt.ending.came_late()
            _account_for_late_result(store)
    except Error as error:
        attempt.log(f"could not store the outcome ({dotted_name(error)})")
        with suppress(Error):  # The record then stays running, and is abandoned in time.
            _mark_failed(
                store, attempt.failure or f"{_how_it_returned(attempt)}, {dotted_name(error)}"
            )
    except BaseException:  # Such as a task's time limit, which must not cost the outcome.
        with suppress(Error):
            _write_outcome(store)
        raise


def _how_it_returned(attempt: Attempt) -> str:
    if attempt.result and attempt.result.status:
        return f"HTTP {attempt.result.status}"
    return "returned"


def _write_outcome(store: Store) -> bool:
    """False if the record was reconciled or taken over while the handler ran."""
    attempt = store.attempt
    if _is_without_effect(attempt):
        attempt.ending.left_no_effect()
    if attempt.ending.had_no_effect or not attempt.work.has_begun:
        return _write_once(store, store.release, None)
    if attempt.ending.was_cut_off and watching.is_in_queued_call():
        # A reconciler would take a `failure` to mean that the provider has answered.
        return _persistently(store, partial(store.abandon, notes=attempt.work.notes))
    result = attempt.result
    if attempt.failure or result is None:
        return _mark_failed(store, attempt.failure)
    hidden = with_retries(store.alias, attempt.origin.is_object_hidden)
    if not _write_once(store, partial(_complete, store, result, hidden=hidden), State.COMPLETED):
        return False
    attempt.ending.stored()
    attempt.announce(signals.completed, result.status)
    return True


def _is_without_effect(attempt: Attempt) -> bool:
    """The handler's word does not count if it has begun a step, or queued a call, after all."""
    if not attempt.work.no_effect or attempt.work.has_queued:
        return False
    steps = attempt.services.steps
    return not (steps and steps.have_begun)


def _mark_failed(store: Store, failure: str) -> bool:
    attempt = store.attempt
    if attempt.hold.lease and not attempt.ending.stopped_because:
        return _interrupt(store, failure)
    is_marked = _write_once(store, partial(store.mark_indeterminate, failure), State.INDETERMINATE)
    if is_marked:
        attempt.announce(signals.became_indeterminate, reason=failure)
    return is_marked


def _interrupt(store: Store, failure: str) -> bool:
    attempt = store.attempt
    columns: dict[str, object] = {"notes": attempt.work.notes}
    if attempt.services.steps and attempt.services.steps.doubt.is_for_good:
        columns["keeps_deadline"] = True
    if attempt.origin.is_object_hidden():
        columns["object_hidden"] = True
    # Waiting must not overwrite the reason why the operation has not finished.
    stored_failure = (attempt.ending.is_waiting and attempt.hold.earlier_failure) or failure
    is_interrupted = _persistently(store, partial(store.end_lease, stored_failure, **columns))
    if is_interrupted:
        level = logging.WARNING if attempt.ending.delay is None else logging.INFO
        attempt.log(f"interrupted by {failure}; a retry will resume it", level)
    return is_interrupted


def _account_for_late_result(store: Store) -> None:
    attempt = store.attempt
    if attempt.operation.is_step and attempt.hold.lease:
        return  # A resumable step may run twice. Its operation writes its own late result.
    is_blocked_again = with_retries(store.alias, partial(audit_late_result, store))
    if is_blocked_again:
        attempt.announce(signals.became_indeterminate, reason=LATE_SUCCESS)
    attempt.log("a handler ended after its key was reconciled or taken over; see the audit trail")


def _write_once(store: Store, write: Callable[[], bool], state: State | None) -> bool:
    """Whether the write took effect. `state` is what it leaves the record in."""
    tries = 0

    def write_or_find() -> bool:
        nonlocal tries
        tries += 1
        if write():
            return True
        # An earlier try may have committed before its connection dropped.
        return tries > 1 and store.has_written(state)

    return _persistently(store, write_or_find)


def _persistently(store: Store, write: Callable[[], bool]) -> bool:
    return with_retries(store.alias, write, until=store.keep_trying_until)


# Any mode


def _complete(store: Store, result: Result, *, hidden: bool) -> bool:
    if isinstance(store.operation.rules.retention, DefaultRetention):
        store.attempt.services.keep_longer = store.keep_longer
    return store.complete(result, hidden=hidden)


def amend(store: Store, result: Result) -> None:
    """Replace a stored response with the one that its first client is getting after all."""
    if not store.attempt.ending.is_stored:
        return
    try:
        with tenants.back_in(store.alias, store.tenant):
            with_retries(store.alias, partial(store.replace_result, result))
    except (Error, SynchronousOnlyOperation) as error:
        if in_transaction(store.alias):
            raise  # That transaction will now roll back, and the receipt may be in it.
        store.attempt.log(f"could not store the response as it was sent ({dotted_name(error)})")
