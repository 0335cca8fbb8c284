"""Reservation mode: the key commits before the work runs, so it runs at most once."""

from collections.abc import Callable
from functools import partial

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections

from .. import _codes
from .._db.errors import is_contention
from .._db.rows import Result, Row
from .._db.store import Store
from .._db.transactions import aliases_in_transaction, commits_at_once, with_retries
from .._db.watch import Watch
from .._text import dotted_name
from . import outcome
from .attempt import Attempt
from .decision import claim_or_wait
from .operation import Rules, TurnedAway
from .settling import settle
from .work import Ending, Work

_TakeKey = Callable[[], Row | None]


def run(
    attempt: Attempt, rules: Rules, work: Work, store: Store, take_key: _TakeKey | None = None
) -> Row | None:
    require_own_commits(work, store)
    with outcome.unavailable_if_transient():
        if row := _reserve(rules, work, store, take_key or store.take_key):
            return row

    attempt.save_notes = partial(_save_notes, attempt, store)
    try:
        result, failure = _run_work(attempt, work)
    except BaseException as error:  # Also SystemExit, which a worker's time-out raises.
        _roll_back(work)
        settle(attempt, work, store, None, dotted_name(error))
        raise
    settle(attempt, work, store, result, failure)
    return None


def require_own_commits(work: Work, store: Store) -> None:
    # A transaction on another database counts too: were it to commit after the result is
    # stored, and fail, a lost write would replay as a success.
    claim = store.claim
    for alias in (store.alias, *aliases_in_transaction()):
        if not commits_at_once(connections[alias], after_ending=work.blocks.get(alias)):
            fix = (
                "Put @idempotent on the class or above @api_view, and any atomic() inside the "
                "handler."
                if claim.method
                else "Call it after that transaction, as transaction.on_commit() does."
            )
            raise ImproperlyConfigured(
                f"In {claim.mode} mode the key must commit first, but {claim.view_name} "
                f"is inside a transaction on {alias!r} that it cannot end. {fix}"
            )


def _reserve(rules: Rules, work: Work, store: Store, take_key: _TakeKey) -> Row | None:
    block = work.blocks.get(store.alias)
    if block:
        block.commit()
    store.connection.ensure_connection()
    row = claim_or_wait(store, rules.wait, partial(_try_to_take, store, take_key))
    if block:
        try:
            block.begin()
        except Error:
            store.give_back()
            raise
    return row


def _try_to_take(store: Store, take_key: _TakeKey) -> Row | None:
    try:
        return take_key()
    except Error as error:
        # Under REPEATABLE READ, this is how a duplicate learns of a claim newer than its snapshot.
        if is_contention(error):
            raise TurnedAway(_codes.UNAVAILABLE) from error
        store.give_back()  # The claim may have committed unheard.
        raise


def _run_work(attempt: Attempt, work: Work) -> tuple[Result, str]:
    """The result, once the caller's transactions have ended, and any failure."""
    try:
        ending = outcome.perform(work, attempt, [Watch(block) for block in work.blocks.values()])
    except Exception as error:
        if not outcome.is_client_error(error, work):
            raise
        ending = Ending.CLIENT_ERROR
        if not work.answer(error):
            _roll_back(work)
    for block in work.blocks.values():
        block.commit()
    return work.result(), work.summary if ending is Ending.FAILURE else ""


def _roll_back(work: Work) -> None:
    for block in work.blocks.values():
        block.rollback()


def _save_notes(attempt: Attempt, store: Store) -> None:
    if commits_at_once(connections[store.alias]):  # The note may come from another thread.
        with_retries(store.alias, partial(store.save_notes, attempt.notes))
