"""Reservation mode: the key commits before the handler runs, so it runs at most once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections
from django.http import HttpResponseBase

from .. import signals
from .._adapters.drf.work import Exchange, unavailable_if_transient
from .._db.errors import is_contention
from .._db.rows import Result, Row
from .._db.store import Store
from .._db.transactions import commits_at_once, with_retries
from .._db.watch import Watch
from .._http import refusals, responses
from .._text import dotted_name
from ..models import State
from .decision import claim_or_wait
from .events import log_late_result, log_store_failure


def run(exchange: Exchange, store: Store) -> HttpResponseBase:
    _require_own_commits(exchange, store.alias)
    with unavailable_if_transient():
        if row := _reserve(exchange, store):
            return exchange.replay(row)

    exchange.attempt.save_notes = partial(_save_notes, exchange, store)
    try:
        response, failure = _run_handler(exchange)
    except BaseException as error:  # Also SystemExit, which a worker's time-out raises.
        for block in exchange.blocks.values():
            block.rollback()
        _settle(exchange, store, None, dotted_name(error))
        raise
    _settle(exchange, store, response, failure)
    return response


def _require_own_commits(exchange: Exchange, alias: str) -> None:
    # A transaction on another database counts too: were it to commit after the response is
    # stored, and fail, a lost write would replay as a success.
    in_use = connections.all(initialized_only=True)
    for each in (alias, *(other.alias for other in in_use if other.in_atomic_block)):
        if not commits_at_once(each, after_ending=exchange.blocks.get(each)):
            raise ImproperlyConfigured(
                f"A reservation must commit before its handler runs, but {exchange.view_name} "
                f"is inside a transaction on {each!r} that it cannot end. Put @idempotent on the "
                "class or above @api_view, and any atomic() inside the handler."
            )


def _reserve(exchange: Exchange, store: Store) -> Row | None:
    block = exchange.blocks.get(store.alias)
    if block:
        block.commit()
    store.connection.ensure_connection()
    row = claim_or_wait(store, exchange.policy.wait, partial(_take_key, store))
    if block:
        try:
            block.begin()
        except Error:
            _take_back(store)
            raise
    return row


def _take_key(store: Store) -> Row | None:
    try:
        return store.take_key()
    except Error as error:
        # Under REPEATABLE READ, this is how a duplicate learns of a claim newer than its snapshot.
        if is_contention(error):
            raise refusals.unavailable() from error
        _take_back(store)  # The claim may have committed unheard.
        raise


def _take_back(store: Store) -> None:
    """Free the key of a handler that has not run."""
    with suppress(Error):
        with_retries(store.alias, store.free_key)


def _run_handler(exchange: Exchange) -> tuple[HttpResponseBase, str]:
    """The rendered response, once the request's transactions have ended, and any failure."""
    blocks = list(exchange.blocks.values())
    failure = ""
    try:
        with ExitStack() as stack:
            watches = [stack.enter_context(Watch(block)) for block in blocks]
            response = exchange.run_handler()
    except Exception as error:
        if not exchange.is_client_error(error):
            raise
        response = exchange.answer_client_error(error)
    else:
        status = response.status_code
        response = exchange.finalise(response)
        if status >= 500:
            failure = f"HTTP {status}"
        elif status < 400:
            for watch in watches:
                if not watch.deliberate:
                    watch.require_intact()
    for block in blocks:
        block.commit()
    return exchange.render(response), failure


def _settle(
    exchange: Exchange, store: Store, response: HttpResponseBase | None, failure: str
) -> None:
    """Store the outcome. Whatever goes wrong here, the client gets what the handler gave."""
    exchange.attempt.save_notes = None
    try:
        stored = None if response is None else responses.to_stored(response)
        if not _write_outcome(exchange, store, stored, failure):
            no_effect = "mark_no_effect()" if exchange.attempt.no_effect else ""
            log_late_result(store.claim)
            store.audit_late_result(stored, no_effect or failure, exchange.attempt.notes)
    except Exception as error:
        log_store_failure(store.claim, error)
        # If this fails too, the reservation stays running and is abandoned in time.
        with suppress(Error):
            failure = failure or f"HTTP {response and response.status_code}, {dotted_name(error)}"
            _mark_indeterminate(exchange, store, failure)


def _write_outcome(exchange: Exchange, store: Store, response: Result | None, failure: str) -> bool:
    """False if the reservation was reconciled while the handler ran."""
    if exchange.attempt.no_effect:
        return _end_as(None, store, store.free_key)
    if response is None or failure:
        return _mark_indeterminate(exchange, store, failure)
    hidden = with_retries(store.alias, exchange.object_is_hidden)
    complete = partial(store.complete, response, exchange.attempt.notes, hidden=hidden)
    if not _end_as(State.COMPLETED, store, complete):
        return False
    exchange.announce(signals.completed, store.claim.command_id, response.status)
    return True


def _mark_indeterminate(exchange: Exchange, store: Store, failure: str) -> bool:
    mark = partial(store.mark_indeterminate, failure, exchange.attempt.notes)
    marked = _end_as(State.INDETERMINATE, store, mark)
    if marked:
        exchange.announce(signals.became_indeterminate, store.claim.command_id, None, failure)
    return marked


def _end_as(state: State | None, store: Store, write: Callable[[], bool]) -> bool:
    # A write also changes nothing if an earlier try of it committed unheard.
    return with_retries(store.alias, lambda: write() or store.left_it_as(state))


def _save_notes(exchange: Exchange, store: Store) -> None:
    if commits_at_once(store.alias):
        with_retries(store.alias, partial(store.save_notes, exchange.attempt.notes))
