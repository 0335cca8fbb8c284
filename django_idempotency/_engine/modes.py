"""The three modes. Each is a context manager around a handler, which leaves its result in the
attempt's `work`. Entering one claims the key, or raises: `Completed`, or the attempt's refusal.

    free --claim--> running --result stored---------> completed --retention passes--> free
                       |----rollback or no effect---> free
                       '----failure or abandonment--> indeterminate --release--> free
                                                                  '--complete--> completed

A receipt is running only inside its own transaction, so it is never indeterminate. If its handler
commits that transaction halfway, the record goes on as a reservation.

A resumable record that fails or is abandoned stays running, as "interrupted", and the next attempt
takes it over. It is indeterminate once a doubt has lasted for `resume_within`.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial

from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from .._phases import Kind
from ..exceptions import Indeterminate, InProgress, Refused, Unavailable
from . import duplicates, mode_changes, settling, tenants, transactions, watching
from .attempt import Attempt, Completed
from .duplicates import Claim
from .steps import Steps
from .store import Store

# Hands a receipt a transaction that is open already, to commit as its own.
SharedTransaction = Callable[[], ExitStack]


def claim(store: Store, shared: SharedTransaction | None = None) -> ExitStack:
    """Enter the attempt's mode, waiting for a duplicate if its rules say so.

    Closing the stack that this returns leaves the mode.
    """
    stack = ExitStack()
    if store.tenant is None:
        _enter(stack, store, shared)
        return stack
    # The handler may switch tenants. The stack unwinds in reverse: it switches to the record's
    # tenant, leaves the mode, and switches back.
    around_leaving = stack.enter_context(ExitStack())
    _enter(stack, store, shared)
    stack.callback(lambda: around_leaving.enter_context(tenants.back_in(store.alias, store.tenant)))
    return stack


def _enter(stack: ExitStack, store: Store, shared: SharedTransaction | None) -> None:
    with closing(duplicates.pauses(store.attempt)) as pauses:
        while True:
            try:
                stack.enter_context(_mode_of(store, shared))
                return
            except Refused as refusal:
                with store.attempt.unavailable_if_transient():
                    if isinstance(refusal, Indeterminate) and mode_changes.free_if_released(store):
                        continue
                if not duplicates.may_clear(refusal, store.attempt):
                    raise
                has_waited = next(pauses, False)
                if not has_waited:
                    raise


def _mode_of(store: Store, shared: SharedTransaction | None) -> AbstractContextManager[None]:
    match store.operation.rules.mode:
        case "receipt":
            return receipt(store, shared)
        case "reservation":
            return reservation(store)
        case "resumable":
            return resumable(store)


@contextmanager
def receipt(store: Store, shared: SharedTransaction | None = None) -> Iterator[None]:
    """The key, the handler's writes and its result commit together, or not at all."""
    attempt = store.attempt
    is_claimed = False
    is_written = False
    try:
        with ExitStack() as writes:
            if shared is None:
                writes.enter_context(transaction.atomic(store.alias))
            is_claimed = duplicates.take_key(attempt, store.claim)
            if is_claimed:
                if shared is not None:
                    writes.push(shared())
                with _in_receipts_transaction(store):
                    yield
                is_written = settling.write_receipt(store)
        # Outside `atomic()`, since a rollback would make Django scan every pending commit hook.
        if not is_claimed:
            raise Completed
        if is_written:
            settling.confirm_receipt(store)
    except Completed:
        raise
    except BaseException as error:
        if is_claimed:
            attempt.ending.raised(error)
        transactions.explain_durable_block(error)
        if transactions.is_transient(error):
            raise attempt.refuse(Unavailable) from error
        raise
    finally:
        if not attempt.ending.is_stored:
            settling.block_if_half_committed(store, is_claimed=is_claimed)


@contextmanager
def _in_receipts_transaction(store: Store) -> Iterator[None]:
    """Around the handler, which must leave the transaction as it found it."""
    savepoint = store.savepoint()
    try:
        yield
        _require_no_misuse(store.attempt)
        if settling.is_to_commit(store.attempt):
            transactions.require_intact(store.alias, savepoint)
    except Exception as error:
        transactions.require_open(store.alias)
        if savepoint:
            store.check_transaction(savepoint, error)
        raise


@contextmanager
def reservation(store: Store, claim: Claim | None = None) -> Iterator[None]:
    """The key commits before the handler runs, so the handler runs at most once."""
    _require_own_commits(store.attempt)
    with watching.holding(store.as_held()), _claimed_and_settled(store, claim or store.claim):
        yield


@contextmanager
def _claimed_and_settled(store: Store, claim: Claim) -> Iterator[None]:
    attempt = store.attempt
    with attempt.unavailable_if_transient():  # If this fails, there is no claim to withdraw.
        store.connection.ensure_connection()
    is_claimed = False
    try:
        with attempt.unavailable_if_transient():
            is_claimed = duplicates.take_key(attempt, claim)
        if not is_claimed:
            raise Completed
        attempt.services.save_notes = partial(settling.save_notes, store)
        # The outcome would be written inside such a transaction, and be lost with it.
        with transactions.leaving_nothing_open():
            yield
        _require_no_misuse(attempt)
    except BaseException as error:  # Also SystemExit, which a worker's time-out raises.
        if is_claimed:
            attempt.ending.raised(error)
        else:
            settling.withdraw_if_claimed(store, error)
        raise
    finally:
        if is_claimed:
            attempt.services.save_notes = None
            settling.settle(store)


@contextmanager
def resumable(store: Store, reached: Collection[str] = ()) -> Iterator[None]:
    """A reservation that the next attempt takes over if this one fails.

    The handler need not call the steps in `reached` again.
    """
    attempt = store.attempt
    ending = attempt.ending
    steps = Steps(store, reached, receipt, reservation)
    try:
        with reservation(store, steps.claim), steps.around_handler():
            attempt.services.steps = steps
            yield
    except Exception as error:
        if ending.is_late:
            raise attempt.refuse(InProgress) from error
        raise
    finally:
        if ending.is_late:
            steps.expire_orphans()
    if ending.is_late:
        raise attempt.refuse(InProgress)
    if ending.is_stored:
        steps.close_waived()
    if not (ending.is_stored or ending.had_no_effect or attempt.failure):
        # Our result was not stored. A retry may store another, so the caller must not get ours.
        raise attempt.refuse(Unavailable)


def _require_no_misuse(attempt: Attempt) -> None:
    if attempt.work.misuse:
        raise attempt.work.misuse


def _require_own_commits(attempt: Attempt) -> None:
    """No transaction may be open, on any database.

    If another database's committed after the result was stored, and failed, a lost write would
    replay as a success.
    """
    operation = attempt.operation
    left_open = transactions.aliases_left_open()
    if left_open:
        raise ImproperlyConfigured(
            f"In {operation.rules.mode} mode the key must commit first, but {left_open[0]!r} has a "
            f"raw BEGIN open, or autocommit off. End that before {operation.view_name}."
        )
    if transactions.in_transaction(operation.alias):
        open_on = [operation.alias]
    else:
        open_on = transactions.aliases_in_transaction()
    if not open_on:
        return
    if operation.kind == Kind.REQUEST:
        fix = (
            "Put @idempotent on the routed view, any atomic() inside its handler, and "
            "functools.wraps on each decorator around it."
        )
    else:
        fix = "Call it after that transaction, as transaction.on_commit() does."
    raise ImproperlyConfigured(
        f"In {operation.rules.mode} mode the key must commit first, but {operation.view_name} "
        f"is inside a transaction on {open_on[0]!r} that it cannot end. {fix}"
    )
