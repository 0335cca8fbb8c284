"""Receipt mode: the key, the handler's writes and the response commit together or not at all."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from django.db import Error
from django.db.transaction import TransactionManagementError
from django.http import HttpResponseBase

from .. import signals
from .._adapters.drf.work import Exchange, as_server_error, unavailable_if_transient
from .._db.errors import is_contention
from .._db.hooks import when_committed, wrap_commit_hooks
from .._db.rows import Row
from .._db.store import Store
from .._db.transactions import Block, commits_at_once, with_retries
from .._db.watch import Watch, is_doomed
from .._http import refusals, responses
from .._http.policy import Policy
from .._text import dotted_name
from .context import Attempt
from .decision import claim_or_wait
from .events import log_hook_failure, log_store_failure


def run(exchange: Exchange, store: Store) -> HttpResponseBase:
    def write_receipt(response: HttpResponseBase) -> None:
        nonlocal is_written
        _write_receipt(exchange, store, response)
        is_written = True

    block, is_written = _block(exchange, store.alias), False
    try:
        with unavailable_if_transient():
            take_key = partial(_take_key, store, block, keep_open=block.is_open)
            if row := claim_or_wait(store, exchange.policy.wait, take_key):
                return exchange.replay(row)
            response = _run_in(block, exchange, write_receipt)
    except BaseException as error:
        block.rollback()
        _notice_early_commit(exchange, store, dotted_name(error))
        raise
    if not is_written:
        _notice_early_commit(exchange, store, f"HTTP {response.status_code}")
    return response


def run_without_key(exchange: Exchange, alias: str) -> HttpResponseBase:
    with _block(exchange, alias) as block:
        return _run_in(block, exchange, lambda response: None)


def commits(response: HttpResponseBase, policy: Policy, attempt: Attempt, watch: Watch) -> bool:
    """Whether the handler that returned this meant its writes to stand."""
    if attempt.no_effect or watch.deliberate or response.status_code >= 500:
        return False
    if response.status_code >= 400:
        return policy.commit_client_errors and not is_doomed(watch.connection)
    return True


def _block(exchange: Exchange, alias: str) -> Block:
    """The transaction of ATOMIC_REQUESTS if it is ours to end, else a new one."""
    block = exchange.blocks.get(alias)
    return block if block and block.is_innermost else Block(alias)


def _take_key(store: Store, block: Block, *, keep_open: bool) -> Row | None:
    can_start_over = commits_at_once(store.alias)
    try:
        block.begin()
        row = store.take_key()
    except Error as error:
        if can_start_over and is_contention(error):
            block.rollback()
            raise refusals.unavailable() from error
        raise
    if row and not keep_open:
        block.commit()
    return row


def _run_in(
    block: Block, exchange: Exchange, before_commit: Callable[[HttpResponseBase], None]
) -> HttpResponseBase:
    with Watch(block) as watch:
        response = exchange.run_handler()
    if not commits(response, exchange.policy, exchange.attempt, watch):
        block.rollback()
        return exchange.finalise(response)
    response = exchange.render(response)
    watch.require_intact()
    before_commit(response)
    block.commit()
    return response


def _notice_early_commit(exchange: Exchange, store: Store, ending: str) -> None:
    """If the handler committed some of its writes, an operator must settle the key."""
    failure = f"{ending}, after a statement had committed the receipt's transaction"
    # If this fails, the record stays running and is abandoned in time.
    with suppress(Error):
        if store.outlived_rollback() and store.mark_indeterminate(failure, exchange.attempt.notes):
            exchange.announce(signals.became_indeterminate, store.claim.command_id, None, failure)


def _write_receipt(exchange: Exchange, store: Store, response: HttpResponseBase) -> None:
    in_body = exchange.policy.dialect.meta_command_id
    responses.add_command_id(response, store.claim.command_id, in_body=in_body)
    hidden = exchange.object_is_hidden()
    if not store.complete(responses.to_stored(response), exchange.attempt.notes, hidden=hidden):
        raise TransactionManagementError(
            "The receipt's transaction was rolled back while the handler ran, "
            "so the handler's writes are lost."
        )
    wrap_commit_hooks(store.connection, partial(_saving_its_failure, store))
    announce = partial(
        exchange.announce, signals.completed, store.claim.command_id, response.status_code
    )
    when_committed(store.alias, announce)


def _saving_its_failure(store: Store, hook: Any, robust: bool) -> Callable[[], None]:
    @wraps(hook)
    def run_hook() -> None:
        try:
            hook()
        except Exception as error:
            if robust:
                raise  # Django logs it and goes on to the next hook.
            _save_hook_failure(store, hook, error)
            raise as_server_error(error)  # noqa: B904 (it is the error itself, or chained to it)
        except BaseException as error:  # Such as CancelledError, when an ASGI client hangs up.
            _save_hook_failure(store, hook, error)
            raise

    return run_hook


def _save_hook_failure(store: Store, hook: Any, error: BaseException) -> None:
    failure = f"{dotted_name(error)} ({dotted_name(getattr(hook, 'func', hook))})"
    try:
        with_retries(store.alias, partial(store.mark_hook_failed, failure))
    except Error as store_error:
        log_store_failure(store.claim, store_error)
    log_hook_failure(store.claim, failure)
