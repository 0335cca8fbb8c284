"""Stands in for a payout provider. It has its own store, which no rollback of ours can reach."""

import sqlite3
from contextlib import closing
from typing import Any

from django.conf import settings


class Declined(Exception):
    """The provider says that it has not paid and will not."""


def pay(*, key: str, amount: int, destination: str) -> str:
    """The payment's reference.

    Most providers drop a repeated key for a day or so. This one pays every time that it is
    asked, so that a duplicate of ours would show.
    """
    if destination == "closed":
        raise Declined("The destination account is closed.")
    _run("INSERT INTO payment VALUES (?, ?, ?)", key, amount, destination)
    return references(key)[-1]


def references(key: str) -> list[str]:
    """The payments made under this key."""
    return [f"pay_{row[0]}" for row in _run("SELECT rowid FROM payment WHERE key = ?", key)]


def _run(sql: str, *params: object) -> list[Any]:
    with closing(sqlite3.connect(settings.PROVIDER_STORE, timeout=20)) as store, store:
        store.execute("CREATE TABLE IF NOT EXISTS payment (key, amount, destination)")
        return store.execute(sql, params).fetchall()
