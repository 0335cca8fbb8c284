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


def install_router(*, setting: str = "DATABASE_ROUTERS", **kwargs: Any) -> None:
    """At start-up, and when a test changes the routers. A project without any needs none.

    Only a router reaches the reads that a project's own permissions make.
    """
    if setting == "DATABASE_ROUTERS" and router.routers:
        router.routers = [_OwnWritesRouter, *router.routers]


@contextmanager
def reading_own_writes() -> Iterator[None]:
    """Send this context's reads to the write database, whatever code makes them."""
    token = _reading_own_writes.set(True)
    try:
        yield
    finally:
        _reading_own_writes.reset(token)
