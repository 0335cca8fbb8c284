"""Ends a request at a chosen moment, the way that a killed process would."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from textwrap import shorten
from typing import Any
from unittest import mock

from django.db import connections

_WRITES = ("INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE")


class _Killed(BaseException):
    """Not an Exception, so that no error handling mistakes it for something to handle."""


class Crash:
    """Counts the moments around statements and commits, and dies at one of them.

    From then on every statement and commit fails, so clean-up code gets to write nothing.
    """

    def __init__(self, at: int) -> None:
        self._at = at
        self.moments_passed = 0
        self.point: str | None = None
        self.databases_written: set[str] = set()

    @contextmanager
    def armed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for connection in connections.all():
                stack.enter_context(connection.execute_wrapper(self._execute))
                commit = partial(self._commit, connection, connection.commit)
                stack.enter_context(mock.patch.object(connection, "commit", commit))
            with suppress(_Killed):
                yield

    def _execute(self, execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
        connection = context["connection"]
        text = str(sql).strip()
        statement = f"`{shorten(text[:300], 100, placeholder=' ...')}` on {connection.alias!r}"
        self._pass(f"before {statement}")
        result = execute(sql, params, many, context)
        if text.upper().startswith(_WRITES):
            self.databases_written.add(connection.alias)
            if not connection.in_atomic_block:
                self._pass(f"after {statement}")
        return result

    def _commit(self, connection: Any, commit: Callable[[], None]) -> None:
        try:
            self._pass(f"before COMMIT on {connection.alias!r}")
            commit()
            self._pass(f"after COMMIT on {connection.alias!r}")
        except _Killed:
            connection.rollback()  # As the server would. It also drops the on_commit hooks.
            raise

    def _pass(self, moment: str) -> None:
        if self.point is None and self.moments_passed == self._at:
            self.point = moment
        self.moments_passed += 1
        if self.point is not None:
            raise _Killed
