"""Transactions that can end in the middle of a request."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from django.db import Error, connections, transaction

from .errors import is_transient

_Result = TypeVar("_Result")
_PAUSES_BETWEEN_TRIES = (0.02, 0.2)


class Block:
    """An `atomic()` block that is begun and ended by calls, as often as needed."""

    def __init__(self, alias: str) -> None:
        self.connection = connections[alias]
        self.is_open = False
        self._atomic = transaction.Atomic(alias, savepoint=True, durable=False)

    @classmethod
    def adopt(cls, alias: str) -> Block | None:
        """The open `atomic()` block, if there is just one."""
        block = cls(alias)
        if len(found := open_blocks(block.connection)) != 1:
            return None
        block._atomic, block.is_open = found[0], True
        return block

    @property
    def is_innermost(self) -> bool:
        return self.is_open and open_blocks(self.connection)[-1] is self._atomic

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


def commits_at_once(connection: Any, after_ending: Block | None = None) -> bool:
    """Whether a write would be durable at once. A TestCase's transaction does not count."""
    if not connection.in_atomic_block:
        # Asking a closed connection would open it.
        if connection.connection is None:
            return bool(connection.settings_dict["AUTOCOMMIT"])
        return connection.get_autocommit()
    ours = 1 if after_ending and after_ending.is_open else 0
    return connection.commit_on_exit and len(open_blocks(connection)) == ours


def with_retries(alias: str, write: Callable[[], _Result]) -> _Result:
    """Try a write again after a transient error. It must be safe to repeat if it committed."""
    for pause in _PAUSES_BETWEEN_TRIES:
        try:
            reconnect_if_lost(alias)
            return write()
        except Error as error:
            if not (is_transient(error) and commits_at_once(connections[alias])):
                raise
        time.sleep(pause)
    reconnect_if_lost(alias)
    return write()


def reconnect_if_lost(alias: str) -> None:
    connection = connections[alias]
    suspect = connection.errors_occurred and not connection.in_atomic_block
    if suspect and connection.connection is not None and not connection.is_usable():
        connection.close()


def open_blocks(connection: Any) -> list[transaction.Atomic]:
    """The open `atomic()` blocks, less those that a TestCase wraps around a whole test."""
    return [block for block in connection.atomic_blocks if not block._from_testcase]


def aliases_in_transaction() -> list[str]:
    """Where this thread's writes would not be durable at once."""
    in_use = connections.all(initialized_only=True)
    return [each.alias for each in in_use if each.in_atomic_block and not commits_at_once(each)]
