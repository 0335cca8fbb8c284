"""Keeps duplicates that wait from using up a process's threads and connections."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections

_MOST_WAITERS = 32

_waiters: Counter[tuple[str, str]] = Counter()
_waiters_lock = threading.Lock()


@contextmanager
def place_among_waiters(alias: str, digest: str) -> Iterator[bool]:
    """Whether this process has room for one more duplicate to wait for that key."""
    key, limit = (alias, digest), _most_waiters()
    with _waiters_lock:
        has_room = _waiters[key] < limit
        if has_room:
            _waiters[key] += 1
    try:
        yield has_room
    finally:
        if has_room:
            with _waiters_lock:
                _waiters[key] -= 1
                if not _waiters[key]:
                    del _waiters[key]


@contextmanager
def pooled_connections_given_back() -> Iterator[None]:
    """The pool may hand out others afterwards, which must not be on another tenant's schema."""
    paths = {each: _search_path(each) for each in _pooled() if not _is_pinned(each)}
    for connection in paths:
        connection.close()
    yield
    for connection, path in paths.items():
        if _search_path(connection) != path:
            with connection.cursor() as cursor:
                cursor.execute("SELECT set_config('search_path', %s, false)", [path])


def _most_waiters() -> int:
    halves = (max(each.pool.max_size // 2, 1) for each in _pooled() if _is_pinned(each))
    return min([_MOST_WAITERS, *halves])


def _pooled() -> list[Any]:
    """The connections that this thread has taken from Django's PostgreSQL pool."""
    return [
        each
        for each in connections.all(initialized_only=True)
        if each.connection is not None and getattr(each, "pool", None)
    ]


def _is_pinned(connection: Any) -> bool:
    return connection.in_atomic_block or not connection.get_autocommit()


def _search_path(connection: Any) -> str:
    with connection.cursor() as cursor:
        cursor.execute("SHOW search_path")
        return cursor.fetchone()[0]
