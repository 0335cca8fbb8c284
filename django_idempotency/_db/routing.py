"""Keeps a check from asking a replica, which may not have the operation's writes yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from django.db import router

_reading_own_writes = ContextVar("reading_own_writes", default=False)


class _OwnWritesRouter:
    @staticmethod
    def db_for_read(model: Any, **hints: Any) -> str | None:
        return router.db_for_write(model, **hints) if _reading_own_writes.get() else None


@contextmanager
def reading_own_writes() -> Iterator[None]:
    """Send this context's reads to the write database, whatever code makes them."""
    if router.routers and _OwnWritesRouter not in router.routers:
        router.routers = [_OwnWritesRouter, *router.routers]
    token = _reading_own_writes.set(True)
    try:
        yield
    finally:
        _reading_own_writes.reset(token)
