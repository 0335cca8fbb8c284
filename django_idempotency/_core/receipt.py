"""Receipt mode: the key, the work's writes and its result commit together or not at all."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from django.db import Error
from django.db.transaction import TransactionManagementError

from .. import _codes, signals
from .._db.errors import is_contention
from .._db.hooks import when_committed
from .._db.rows import Result, Row
from .._db.store import KeyTaken, Store
from .._db.transactions import Block, commits_at_once
from .._db.watch import Watch
from .._text import dotted_name
from . import events, outcome
from .attempt import Attempt
from .commit_hooks import watch_hooks
from .decision import claim_or_wait
from .operation import Rules, TurnedAway
from .work import Work


def run(attempt: Attempt, rules: Rules, work: Work, store: Store) -> Row | None:
    block = _block(work, store.alias)
    take_key = partial(_take_key, store, block, keep_open=block.is_open)
    try:
        with outcome.unavailable_if_transient():
            if row := claim_or_wait(store, rules.wait, take_key):
                return row
            if result := _run_in(block, attempt, rules, work):
                try:
                    _write_receipt(attempt, work, store, result)
                except KeyTaken:
                    return _give_way(block, rules, store, take_key)
                block.commit()
                attempt.is_stored = True
                return None
    except BaseException as error:
        _roll_back(block, attempt, store, dotted_name(error))
        raise
    finally:
        store.let_go()
    _roll_back(block, attempt, store, work.summary)
    return None


def run_unrecorded(attempt: Attempt, rules: Rules, work: Work) -> None:
    with _block(work, rules.database) as block:
        if not _run_in(block, attempt, rules, work):
            block.rollback()


def _block(work: Work, alias: str) -> Block:
    """The caller's transaction if it is ours to end, else a new one."""
    block = work.blocks.get(alias)
    return block if block and block.is_innermost else Block(alias)


def _take_key(store: Store, block: Block, *, keep_open: bool) -> Row | None:
    can_start_over = commits_at_once(store.connection)
    try:
        block.begin()
        row = store.take_key()
    except Error as error:
        if can_start_over and is_contention(error):
            block.rollback()
            raise TurnedAway(_codes.UNAVAILABLE) from error
        raise
    if row and not keep_open:
        block.commit()
    return row


def _give_way(block: Block, rules: Rules, store: Store, take_key: Callable[[], Row | None]) -> Row:
    """Undo the work, and answer as the duplicate that this attempt turned out to be."""
    block.rollback()
    if row := claim_or_wait(store, rules.wait, take_key):
        return row
    raise TurnedAway(_codes.IN_PROGRESS)  # The key is free again, but the work has been used.


def _run_in(block: Block, attempt: Attempt, rules: Rules, work: Work) -> Result | None:
    """The result, or None if the work's writes are to be rolled back."""
    watch = Watch(block)
    try:
        ending = outcome.perform(work, attempt, [watch])
    except RuntimeError as error:
        if not str(error).startswith("A durable atomic block cannot be nested"):
            raise
        raise RuntimeError(
            "A durable atomic block cannot run inside a receipt, whose transaction is around "
            "the whole handler. Remove durable=True, or use a reservation."
        ) from error
    if not outcome.writes_stand(ending, attempt, rules, watch):
        return None
    result = work.result()
    watch.require_intact()  # Making the result can run the user's code too.
    return result


def _write_receipt(attempt: Attempt, work: Work, store: Store, result: Result) -> None:
    if not store.complete(result, attempt.notes, hidden=work.object_is_hidden()):
        raise TransactionManagementError(
            "The receipt cannot be stored with the handler's writes. Its transaction was rolled "
            "back or ended by raw SQL while the handler ran, or the connection was left on "
            "another schema."
        )
    watch_hooks(work, store)
    completed = partial(
        events.announce, signals.completed, store.claim, store.alias, result.status, attempt=attempt
    )
    when_committed(store.connection, completed)


def _roll_back(block: Block, attempt: Attempt, store: Store, ending: str) -> None:
    """If the work had committed some of its writes, an operator must settle the key."""
    block.rollback()
    failure = f"{ending}, after a statement had committed the receipt's transaction"
    # If this fails, the record stays running and is abandoned in time.
    with suppress(Error):
        if store.outlived_rollback() and store.mark_indeterminate(failure, attempt.notes):
            events.announce(
                signals.became_indeterminate,
                store.claim,
                store.alias,
                reason=failure,
                attempt=attempt,
            )
