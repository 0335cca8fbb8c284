"""Transactions that can end in the middle of a request."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, TypeVar

from django.db import Error, connections, transaction

from .. import _internals
from .errors import is_passing

_Result = TypeVar("_Result")
_PAUSES_BETWEEN_TRIES = (0.02, 0.2)


class Block:
    """An `atomic()` block that is begun and ended by calls, as often as needed."""

    def __init__(self, alias: str) -> None:
        self.connection = connections[alias]
        self.is_open = False
        self._atomic = transaction.Atomic(alias, savepoint=True, durable=False)

    @property
    def is_innermost(self) -> bool:
        return self.is_open and _internals.open_blocks(self.connection)[-1] is self._atomic

    def begin(self) -> None:
        if not self.is_open:
            self._atomic.__enter__()
            self.is_open = True

    def commit(self) -> None:
        if self.is_open:
            self.is_open = False
            self._atomic.__exit__(None, None, None)

    def rollback(self) -> None:
        if self.is_open:
            self.is_open = False
            # Django reconnects after a lost connection. If that fails, the first error counts.
            with suppress(Error):
                self._atomic.__exit__(Exception, None, None)

    def __enter__(self) -> Block:
        self.begin()
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is None:
            self.commit()
        else:
            self.rollback()


class Watch(_internals.RollbackWatch):
    """Entered around a handler, to learn what it did to a block's transaction."""

    def __init__(self, block: Block) -> None:
        super().__init__(block.connection)
        # MySQL rolls back at a deadlock and carries on, and SQLite on a full disk. If raw SQL
        # swallowed that error, only a lost savepoint tells.
        is_postgresql = block.connection.vendor == "postgresql"
        self._savepoint = None if is_postgresql else block.connection.savepoint()

    def require_intact(self) -> None:
        if _internals.is_doomed(self.connection):
            raise transaction.TransactionManagementError(
                "The handler returned a success, but its transaction cannot commit because an "
                "error inside it was swallowed. Put the code that may fail in its own atomic()."
            )
        try:
            if self._savepoint:
                self.connection.savepoint_commit(self._savepoint)
        except Error as error:
            if is_passing(error):
                raise
            raise transaction.TransactionManagementError(
                "The handler returned a success, but its transaction had already ended. Either it "
                "swallowed an error that rolled back, or it ran a statement that commits, as "
                "TRUNCATE and ALTER TABLE do on MySQL and MariaDB."
            ) from error


def with_request_blocks(view: Callable[..., Any]) -> Callable[..., Any]:
    """Open the transactions of ATOMIC_REQUESTS in Django's place, so that we can end them.

    Django opens none around a view that is called directly, so there they are left unbegun.
    """

    @wraps(view)
    def atomic_view(request: Any, *args: Any, **kwargs: Any) -> Any:
        aliases = _internals.atomic_request_aliases(atomic_view)
        if not aliases:
            return view(request, *args, **kwargs)
        request._idempotency_blocks = blocks = {alias: Block(alias) for alias in aliases}
        try:
            with ExitStack() as stack:
                for block in reversed(blocks.values()):
                    stack.push(block)
                    if getattr(request, "resolver_match", None):
                        block.begin()
                return view(request, *args, **kwargs)
        finally:
            take_request_blocks(request)

    _internals.take_over_atomic_requests(atomic_view)
    return atomic_view


def take_request_blocks(request: Any) -> dict[str, Block]:
    """They go to the view that they were opened for, and to no view that it calls."""
    return request.__dict__.pop("_idempotency_blocks", {})


def commits_at_once(alias: str, after_ending: Block | None = None) -> bool:
    """Whether a write would be durable at once. A TestCase's transaction does not count."""
    connection = connections[alias]
    if not connection.in_atomic_block:
        # Asking a closed connection would open it.
        if connection.connection is None:
            return bool(connection.settings_dict["AUTOCOMMIT"])
        return connection.get_autocommit()
    ours = 1 if after_ending and after_ending.is_open else 0
    return connection.commit_on_exit and len(_internals.open_blocks(connection)) == ours


def with_retries(alias: str, write: Callable[[], _Result]) -> _Result:
    """Try a write again after a transient error. It must be safe to repeat if it committed."""
    for pause in _PAUSES_BETWEEN_TRIES:
        try:
            reconnect_if_lost(alias)
            return write()
        except Error as error:
            if not (is_passing(error) and commits_at_once(alias)):
                raise
        time.sleep(pause)
    reconnect_if_lost(alias)
    return write()


def reconnect_if_lost(alias: str) -> None:
    connection = connections[alias]
    suspect = connection.errors_occurred and not connection.in_atomic_block
    if suspect and connection.connection is not None and not connection.is_usable():
        connection.close()
