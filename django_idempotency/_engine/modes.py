"""The three modes. Each is a context manager around a handler, which leaves its result on the
attempt. Entering one claims the key, or raises: `Completed`, or the attempt's refusal.

    free --claim--> running --result stored---------> completed --retention passes--> free
                       |----rollback or no effect---> free
                       '----failure or abandonment--> indeterminate --release--> free
                                                                  '--complete--> completed

A receipt is running only inside its own transaction, so it is never indeterminate. If its handler
commits that transaction halfway, the record goes on as a reservation.

A resumable record that fails or is abandoned stays running, as "interrupted", and the next attempt
takes it over. It is indeterminate once `resume_within` has passed.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured, SynchronousOnlyOperation
from django.db import Error, connections, transaction
from django.db.transaction import TransactionManagementError

from .. import _ids, signals
from .._encryption import CannotDecrypt
from .._phases import UNRESOLVED, Mode, State
from .._text import dotted_name
from ..exceptions import Conflict, Indeterminate, InProgress, Refused, ResultGone, Unavailable
from . import tenants, transactions
from .attempt import Attempt, Completed, OtherTenant, OutOfReach
from .rows import Result, Row
from .steps import Steps
from .store import Store
from .trail import LATE_SUCCESS, audit_late_result
from .transactions import in_transaction, is_contention, is_transient, with_retries

_Claim = Callable[[], Row | None]


def claim(store: Store, joined: Callable[[], ExitStack] | None = None) -> ExitStack:
    """Enter the attempt's mode, waiting for a duplicate if its rules say so.

    `joined` holds a transaction for a receipt to commit as its own.
    """
    attempt, stack = store.attempt, ExitStack()
    around_ending = stack.enter_context(ExitStack())
    modes: Any = {"receipt": partial(receipt, joined=joined), "reservation": reservation}
    mode = modes.get(attempt.rules.mode, resumable)
    with closing(_pauses(attempt)) as pauses:
        while True:
            try:
                stack.enter_context(mode(store))
                break
            except Refused as refusal:
                # Under REPEATABLE READ, a claim newer than the snapshot shows as contention.
                may_clear = isinstance(refusal, InProgress) or (
                    is_contention(refusal.__cause__) and not in_transaction(attempt.alias)
                )
                if not (may_clear and next(pauses, False)):
                    raise
    if tenant := store.tenant:
        stack.callback(
            lambda: around_ending.enter_context(tenants.as_at_claim(store.connection, tenant))
        )
    return stack


@contextmanager
def receipt(store: Store, joined: Callable[[], ExitStack] | None = None) -> Iterator[None]:
    """The key, the handler's writes and its result commit together, or not at all."""
    attempt, alias, is_claimed = store.attempt, store.alias, False
    try:
        with ExitStack() as writes:
            if joined is None:
                writes.enter_context(transaction.atomic(alias))
            # A replay leaves without a rollback, which costs Django a pass over the pending hooks.
            if is_claimed := _take_key(attempt, store.claim):
                if joined is not None:
                    writes.push(joined())
                savepoint = store.savepoint()
                try:
                    yield
                    _require_no_misuse(attempt)
                    if commits := attempt.result is not None and not attempt.no_effect:
                        transactions.require_intact(alias, savepoint)
                except Exception as error:
                    transactions.require_open(alias)
                    if savepoint and attempt.kind == "step":
                        store.lost_transaction = transactions.has_ended(alias, savepoint, error)
                    raise
                if commits:
                    _write_receipt(store)
                else:
                    transaction.set_rollback(True, alias)
        if not is_claimed:
            raise Completed
        if commits:
            assert attempt.result
            # A caller's transaction may hold thousands of receipts, and need not hold their bodies.
            attempt.is_stored, status, attempt.result = True, attempt.result.status, None
            if signals._is_heard(signals.completed):
                announce = partial(attempt.announce, signals.completed, status)
                transactions.when_committed(alias, announce)
    except BaseException as error:
        attempt.failure = dotted_name(error)
        transactions.explain_durable_block(error)
        if is_transient(error):
            raise attempt.refuse(Unavailable) from error
        raise
    finally:
        if not attempt.is_stored:
            _block_if_half_committed(store, is_claimed=is_claimed)


@contextmanager
def reservation(store: Store, claim: _Claim | None = None) -> Iterator[None]:
    """The key commits before the handler runs, so that runs at most once."""
    attempt = store.attempt
    _require_own_commits(attempt)
    with attempt.unavailable_if_transient():  # If this fails, there is no claim to withdraw.
        store.connection.ensure_connection()
    is_claimed = False
    try:
        with attempt.unavailable_if_transient():
            is_claimed = _take_key(attempt, claim or store.claim)
        if not is_claimed:
            raise Completed
        attempt.save_notes = partial(_save_notes, store)
        yield
        _require_no_misuse(attempt)
    except BaseException as error:  # Also SystemExit, which a worker's time-out raises.
        if is_claimed:
            attempt.result, attempt.failure = None, attempt.failure or dotted_name(error)
        elif _may_have_claimed(error):
            _withdraw(store)
        raise
    finally:
        if is_claimed:
            attempt.save_notes = None
            _settle(store)


@contextmanager
def resumable(store: Store, reached: Collection[str] = ()) -> Iterator[None]:
    """A reservation that the next attempt takes over if this one fails."""
    attempt = store.attempt
    attempt.lease = _ids.new_id()
    steps = Steps(store, reached, receipt, reservation)
    try:
        with reservation(store, steps.claim), steps.around_handler():
            yield
    except Exception as error:
        if attempt.is_late:
            raise attempt.refuse(InProgress) from error
        raise
    finally:
        if attempt.is_late:
            steps.expire_orphans()
    if attempt.is_late:
        raise attempt.refuse(InProgress)
    if not (attempt.is_stored or attempt.no_effect or attempt.failure):
        # Another attempt will store a result, or has, and it may differ from this one.
        raise attempt.refuse(Unavailable)


# Duplicates


def _take_key(attempt: Attempt, claim: _Claim) -> bool:
    """False if the operation has a result already."""
    try:
        row = claim()
    except CannotDecrypt as error:
        attempt.log(f"could not open the record {attempt.digest}. {error}")
        raise attempt.refuse(Unavailable, why=f"Its record cannot be opened. {error}") from error
    if row is None:
        return True
    if kind := _refusal_for(row, attempt):
        raise attempt.refuse(kind, row)
    attempt.row = row
    return False


def _refusal_for(row: Row, attempt: Attempt) -> type[Refused] | None:
    """An expired record never gets here: the store replaces it."""
    is_alive = row.state == State.RUNNING and not row.is_abandoned
    if is_alive and row.mode == Mode.RECEIPT:
        return InProgress  # It may yet roll back, so its fingerprint means nothing.
    if attempt.is_of_other_tenant(row):
        return OtherTenant
    if attempt.kind != "step" and not attempt.is_retry_of(row):
        if row.fingerprint:
            return Conflict
        # An erasure leaves nothing to compare.
        return Indeterminate if row.state in UNRESOLVED else ResultGone
    if is_alive:
        return InProgress
    if row.state in UNRESOLVED:
        return Indeterminate
    return None


def replay(attempt: Attempt, *, status_suffices: bool = False) -> Row:
    """After `Completed`: the row to answer with, if the caller may have it."""
    row: Row = attempt.row
    if attempt.authorise:
        try:
            with attempt.unavailable_if_transient():
                attempt.authorise(row)
        except OutOfReach:
            # A 404 would say that the operation never happened.
            row = attempt.row = row._replace(response_body=None)
    if row.response_body is None and not status_suffices:
        raise attempt.refuse(ResultGone, row)
    attempt.announce(signals.replayed, row.response_status, command_id=row.command_id)
    return row


def amend(store: Store, result: Result) -> None:
    """Replace a stored response with the one that its first client is getting after all."""
    if not store.attempt.is_stored:
        return
    try:
        with tenants.as_at_claim(connections[store.alias], store.tenant):
            with_retries(store.alias, partial(store.replace_result, result))
    except (Error, SynchronousOnlyOperation) as error:
        if in_transaction(store.alias):
            raise  # That will now roll back, and the receipt may be in it.
        store.attempt.log(f"could not store the response as it was sent ({dotted_name(error)})")


_FIRST_PAUSE, _LONGEST_PAUSE, _MOST_WAITERS = 0.025, 0.5, 32
_waiters: set[Attempt] = set()
_waiters_lock = threading.Lock()


def _pauses(attempt: Attempt) -> Generator[bool]:
    """Sleeps before each further try, for as long as the attempt may wait."""
    deadline, pause = time.monotonic() + attempt.rules.wait.total_seconds(), _FIRST_PAUSE
    # A waiter holds a thread and its connections, so only so many may wait in one process.
    pools = (getattr(each, "pool", None) for each in connections.all(initialized_only=True))
    room = min([_MOST_WAITERS, *(max(pool.max_size // 2, 1) for pool in pools if pool)])
    with _waiters_lock:
        if len(_waiters) >= room:
            return
        _waiters.add(attempt)
    try:
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(pause * random.uniform(0.75, 1), left))
            pause = min(pause * 2, _LONGEST_PAUSE)
            yield True
    finally:
        _waiters.discard(attempt)


# How a receipt ends


def _require_no_misuse(attempt: Attempt) -> None:
    if attempt.misuse:
        raise attempt.misuse


def _write_receipt(store: Store) -> None:
    attempt = store.attempt
    assert attempt.result
    if not store.complete(attempt.result, hidden=attempt.is_object_hidden()):
        raise TransactionManagementError(
            "The receipt cannot be stored with the handler's writes. Raw SQL ended its "
            "transaction while the handler ran, or left the connection on another schema."
        )
    completed = partial(attempt.announce, signals.completed, attempt.result.status)
    transactions.watch_commit_hooks(store.alias, partial(_record_failed_hook, store, completed))


def _record_failed_hook(
    store: Store, completed: Callable[[], None], error: BaseException
) -> BaseException:
    """The writes have committed all the same. Django skips the later hooks, ours among them."""
    attempt, failure = store.attempt, dotted_name(error)
    attempt.is_stored = True
    try:
        with_retries(store.alias, partial(store.mark_hook_failed, failure))
    except Error as store_error:
        attempt.log(f"could not store the outcome ({dotted_name(store_error)})")
    attempt.log(f"an on_commit hook raised {failure}, and any later ones were skipped")
    completed()
    return attempt.as_failure(error) if isinstance(error, Exception) else error


def _block_if_half_committed(store: Store, *, is_claimed: bool) -> None:
    """A record that outlives its rollback stands for writes that did too, so it needs a person."""
    attempt = store.attempt
    failure = f"{attempt.failure}, after a statement had committed the receipt's transaction"
    with suppress(Error):  # The record then stays running, and is abandoned in time.
        if not is_claimed:
            if isinstance(attempt.refusal, Indeterminate):  # Its worker may have died first.
                store.find_half_committed(attempt.row.command_id)
        elif store.find_half_committed(attempt.command_id) and store.mark_indeterminate(failure):
            attempt.announce(signals.became_indeterminate, reason=failure)


# How a reservation begins and ends


def _require_own_commits(attempt: Attempt) -> None:
    # A transaction on another database counts too: were it to commit after the result is
    # stored, and fail, a lost write would replay as a success.
    own = [attempt.alias] if in_transaction(attempt.alias) else []
    if open_on := own or transactions.aliases_in_transaction():
        fix = (
            "Put @idempotent on the routed view, any atomic() inside its handler, and "
            "functools.wraps on each decorator around it."
            if attempt.kind == "request"
            else "Call it after that transaction, as transaction.on_commit() does."
        )
        raise ImproperlyConfigured(
            f"In {attempt.rules.mode} mode the key must commit first, but {attempt.view_name} "
            f"is inside a transaction on {open_on[0]!r} that it cannot end. {fix}"
        )


def _may_have_claimed(error: BaseException) -> bool:
    """The claim may have committed unheard, or a time limit may have struck just after it."""
    cause = error.__cause__ if isinstance(error, Unavailable) else error
    return not (isinstance(cause, Completed | Refused | CannotDecrypt) or is_contention(cause))


def _withdraw(store: Store) -> None:
    with suppress(Error):  # The record then stays running, and is abandoned in time.
        with_retries(store.alias, store.end_lease if store.attempt.lease else store.release)


def _save_notes(store: Store) -> None:
    if not in_transaction(store.alias):
        with_retries(store.alias, store.save_notes)


def _settle(store: Store) -> None:
    """Whatever the database does here, the caller gets what the handler gave."""
    attempt = store.attempt
    try:
        attempt.is_late = not _write_outcome(store)
        # A resumable step may run twice at once, and its operation's entry tells of that.
        if attempt.is_late and not (attempt.kind == "step" and attempt.lease):
            if with_retries(store.alias, partial(audit_late_result, store)):
                attempt.announce(signals.became_indeterminate, reason=LATE_SUCCESS)
            attempt.log(
                "a handler ended after its key was reconciled or taken over; see the audit trail"
            )
    except Error as error:
        attempt.log(f"could not store the outcome ({dotted_name(error)})")
        status = attempt.result and attempt.result.status
        ending = f"HTTP {status}" if status else "returned"
        with suppress(Error):  # The record then stays running, and is abandoned in time.
            _mark_failed(store, attempt.failure or f"{ending}, {dotted_name(error)}")
    except BaseException:  # Such as a task's time limit, which must not cost the outcome.
        with suppress(Error):
            _write_outcome(store)
        raise


def _write_outcome(store: Store) -> bool:
    """False if the record was reconciled or taken over while the handler ran."""
    attempt = store.attempt
    attempt.no_effect = attempt.no_effect and not attempt.has_queued
    if attempt.no_effect or not attempt.has_begun:
        return _write_once(store, store.release, None)
    if attempt.failure or attempt.result is None:
        return _mark_failed(store, attempt.failure)
    hidden = with_retries(store.alias, attempt.is_object_hidden)
    if _write_once(store, partial(store.complete, attempt.result, hidden=hidden), State.COMPLETED):
        attempt.is_stored = True
        attempt.announce(signals.completed, attempt.result.status)
    return attempt.is_stored


def _mark_failed(store: Store, failure: str) -> bool:
    attempt = store.attempt
    if attempt.lease and attempt.may_resume:
        hidden = {"object_hidden": True} if attempt.is_object_hidden() else {}
        interrupt = partial(store.end_lease, failure, notes=attempt.notes, **hidden)
        if marked := with_retries(store.alias, interrupt):
            attempt.log(f"interrupted by {failure}; a retry will resume it", logging.WARNING)
    elif marked := _write_once(
        store, partial(store.mark_indeterminate, failure), State.INDETERMINATE
    ):
        attempt.announce(signals.became_indeterminate, reason=failure)
    return marked


def _write_once(store: Store, write: Callable[[], bool], state: State | None) -> bool:
    tries = 0

    def write_or_find() -> bool:
        nonlocal tries
        tries += 1
        # A write also changes nothing if an earlier try of it committed unheard.
        return write() or (tries > 1 and store.has_written(state))

    return with_retries(store.alias, write_or_find)
