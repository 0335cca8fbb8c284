"""A protected request, from the end of DRF's own checks to the response."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.http import HttpResponseBase
from rest_framework.request import Request
from rest_framework.views import APIView

from .. import _settings
from .._adapters.drf.work import Exchange, as_server_error
from .._core import receipt, reservation
from .._core.context import Attempt
from .._db.hooks import raised_by_commit_hook
from .._db.mysql import MySQLStore
from .._db.postgres import PostgresStore
from .._db.store import Store
from .._db.transactions import Block
from .._db.watch import Watch
from . import identity
from .policy import Policy
from .refusals import Refused

_STORES: dict[str, type[Store]] = {"postgresql": PostgresStore, "mysql": MySQLStore}


def protect(
    view: APIView,
    request: Request,
    handler: Callable[[], Any],
    policy: Policy,
    attempt: Attempt,
    blocks: dict[str, Block],
) -> Any:
    id_header = policy.dialect.request_id_header or _settings.request_id_header()
    if policy.mode == "reservation" and identity.surely_has_no_key(request, policy):
        view.headers[id_header] = attempt.request_id
        return handler()

    handler = _explaining_durable_blocks(handler, policy)
    exchange = Exchange(view, request, handler, policy, attempt, blocks)
    try:
        response = _respond(exchange)
    except Exception as error:
        view.headers.update(exchange.id_headers(id_header))
        exchange.let_raise(error)
        raise
    finally:
        attempt.holding = None
    for name, value in exchange.id_headers(id_header).items():
        response[name] = value
    exchange.let_through(response)
    return response


def run_nested(
    request: Request, handler: Callable[[], Any], policy: Policy, attempt: Attempt
) -> Any:
    """A protected handler, called by one that holds the key and so answers for both."""
    outer = attempt.holding or policy
    alias = identity.database(request, policy)
    rolls_back_too = policy.mode == "receipt" and alias == identity.database(request, outer)
    if outer.mode == "receipt" and not rolls_back_too:
        raise ImproperlyConfigured(
            "A handler with a receipt calls one whose effects its rollback cannot undo: a "
            "reservation, or a receipt in another database. Give the caller a reservation."
        )
    vouched = attempt.no_effect
    try:
        if policy.mode == "reservation":
            return handler()
        with Block(alias) as block, Watch(block) as watch:
            response = _explaining_durable_blocks(handler, policy)()
            if receipt.commits(response, policy, attempt, watch):
                watch.require_intact()
            else:
                block.rollback()
            return response
    finally:
        attempt.no_effect = vouched  # It cannot vouch for what its caller did.


def _explaining_durable_blocks(handler: Callable[[], Any], policy: Policy) -> Callable[[], Any]:
    def explaining() -> Any:
        try:
            return handler()
        except RuntimeError as error:
            if not str(error).startswith("A durable atomic block"):
                raise
            raise RuntimeError(
                "A durable atomic block cannot run inside a receipt, whose transaction is around "
                "the whole handler. Remove durable=True, or give the view a reservation."
            ) from error

    return explaining if policy.mode == "receipt" else handler


def _respond(exchange: Exchange) -> HttpResponseBase:
    try:
        return exchange.for_caller(_run(exchange))
    except Refused as refused:
        return exchange.refuse(refused)
    except Exception as error:
        if raised_by_commit_hook(error):
            raise as_server_error(error)  # noqa: B904 (it is the error itself, or chained to it)
        raise


def _run(exchange: Exchange) -> HttpResponseBase:
    request, policy, attempt = exchange.request, exchange.policy, exchange.attempt
    attempt.claim = identity.claim(request, policy, attempt, exchange.view_name)
    if attempt.claim is None:
        if policy.mode == "receipt":
            return receipt.run_without_key(exchange, identity.database(request, policy))
        return exchange.finalise(exchange.run_handler())

    attempt.holding = policy
    exchange.alias = alias = identity.database(request, policy)
    store_class = _STORES.get(connections[alias].vendor, Store)
    mode = receipt if policy.mode == "receipt" else reservation
    return mode.run(exchange, store_class(alias, attempt.claim))
