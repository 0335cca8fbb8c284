"""Simulates a server that is killed at a chosen SQL statement or commit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from textwrap import shorten
from typing import Any

from django.db import connections

_WRITES = ("INSERT", "UPDATE", "DELETE", "REPLACE", "MERGE", "WITH")


class _Killed(BaseException):
    """It is not an Exception, so that no `except Exception` catches it."""


class Crash:
    """Counts the moments around statements and commits, and dies at one of them.

    From then on every statement fails, so clean-up code gets to write nothing.
    """

    def __init__(self, at: int) -> None:
        self._at = at
        self._moments_passed = 0
        # Where it died, in words. It stays None if the operation ended before that moment.
        self.point: str | None = None
        # The name of the queued function that had begun last, if any had.
        self.call = ""
        self.databases_written: set[str] = set()
        self._uncommitted: set[str] = set()

    @contextmanager
    def armed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for connection in connections.all():
                stack.enter_context(connection.execute_wrapper(self._execute))
            with suppress(_Killed):
                yield

    def _execute(self, execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
        connection = context["connection"]
        text = str(sql).strip()
        excerpt = shorten(text[:300], 100, placeholder=" ...")
        statement = f"`{excerpt}` on {connection.alias!r}"
        self._reach(f"before {statement}")
        result = execute(sql, params, many, context)
        if text.upper().startswith(_WRITES):
            self.databases_written.add(connection.alias)
            if connection.in_atomic_block:
                self._uncommitted.add(connection.alias)
                connection.on_commit(partial(self._committed, connection.alias))
            self._reach(f"after {statement}")
        return result

    def _committed(self, alias: str) -> None:
        if alias in self._uncommitted:
            self._uncommitted.remove(alias)
            self._reach(f"after COMMIT on {alias!r}")

    def _reach(self, moment: str) -> None:
        if self.point is None and self._moments_passed == self._at:
            self.point = moment
        self._moments_passed += 1
        if self.point is not None:
            raise _Killed
