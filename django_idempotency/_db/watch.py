"""Learns what the user's code did to the transaction around it."""

from __future__ import annotations

import sys
from typing import Any, Self

from django.db import Error, transaction

from .errors import is_transient
from .transactions import Block

_PQTRANS_INTRANS = 2


class Watch:
    """Tells a deliberate `set_rollback(True)` from a transaction doomed by a swallowed error.

    Both leave the same flag and nothing else: `rollback_exc` outlives errors that were handled,
    and `atomic(savepoint=False)` does not set it. So while it is entered, this stands in for
    `set_rollback` on this thread's connection.
    """

    def __init__(self, block: Block) -> None:
        self.connection: Any = block.connection
        self.deliberate = False
        # MySQL rolls back at a deadlock and carries on, and SQLite on a full disk. If raw SQL
        # swallowed that error, only a lost savepoint tells.
        is_postgresql = block.connection.vendor == "postgresql"
        self._savepoint = None if is_postgresql else block.connection.savepoint()

    def __enter__(self) -> Self:
        self._depth = self._savepoints()
        self._set_rollback, self.connection.set_rollback = self.connection.set_rollback, self._note
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.connection.set_rollback = self._set_rollback

    def _note(self, rollback: bool) -> None:
        if self._savepoints() == self._depth and not _a_view_is_handling_an_error():
            self.deliberate = rollback and (self.deliberate or not is_doomed(self.connection))
        self._set_rollback(rollback)

    def _savepoints(self) -> int:
        return sum(name is not None for name in self.connection.savepoint_ids)

    def require_intact(self) -> None:
        if is_doomed(self.connection):
            raise transaction.TransactionManagementError(
                "The handler returned a success, but its transaction cannot commit because an "
                "error inside it was swallowed. Put the code that may fail in its own atomic()."
            )
        try:
            if self._savepoint:
                self.connection.savepoint_commit(self._savepoint)
                self._savepoint = None
        except Error as error:
            if is_transient(error):
                raise
            raise transaction.TransactionManagementError(
                "The handler returned a success, but its transaction had already ended. Either it "
                "swallowed an error that rolled back, or it ran a statement that commits, as "
                "TRUNCATE and ALTER TABLE do on MySQL and MariaDB."
            ) from error


def _a_view_is_handling_an_error() -> bool:
    """DRF sets the flag for an error in a view that the user's code called. That is no dry run."""
    traceback = getattr(sys.exception(), "__traceback__", None)
    caught_in = traceback.tb_frame.f_code.co_name if traceback else ""
    return caught_in.endswith("dispatch")


def is_doomed(connection: Any) -> bool:
    """An error in raw SQL sets no flag, yet PostgreSQL answers the COMMIT with a rollback."""
    return connection.needs_rollback or (
        connection.vendor == "postgresql"
        and connection.connection.info.transaction_status > _PQTRANS_INTRANS
    )
