"""Stand-ins for a card provider that limits its rate, and for a bank that takes no key.

They share the store of the ledger's providers, which no rollback of ours can reach.
"""

import sqlite3
from contextlib import closing
from typing import Any, Literal

from django.conf import settings

from example_project.ledger import provider

_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS rate_limit (seconds);
CREATE TABLE IF NOT EXISTS pix (pix_key, amount, description, is_committed);
CREATE TABLE IF NOT EXISTS pix_trouble (kind);
"""


class TooManyRequests(Exception):
    """A 429. The provider has done nothing."""

    def __init__(self, retry_after: int) -> None:
        super().__init__(retry_after)
        self.retry_after = retry_after


def charge(*, key: str, invoice: int, amount: int, card: str) -> str | None:
    """The charge's id, or None if the card was declined. A repeated key gives the first answer."""
    for (seconds,) in _run("SELECT seconds FROM rate_limit"):
        raise TooManyRequests(seconds)
    answer = provider.charge(key=key, order=invoice, amount=amount, card=card)
    return answer["id"] if answer["status"] == "paid" else None


def limit_rate(retry_after: int | None) -> None:
    """Answer every charge with a 429 from now on or, with None, stop doing so."""
    _run("DELETE FROM rate_limit")
    if retry_after is not None:
        _run("INSERT INTO rate_limit VALUES (?)", retry_after)


def send_pix(*, pix_key: str, amount: int, description: str) -> str:
    """The payment's end-to-end id. The bank pays every time that it is asked."""
    troubles = [kind for (kind,) in _run("DELETE FROM pix_trouble RETURNING kind")]
    if "lost request" not in troubles:
        is_committed = "late commit" not in troubles
        _run("INSERT INTO pix VALUES (?, ?, ?, ?)", pix_key, amount, description, is_committed)
    if troubles:
        raise TimeoutError("The bank did not answer.")
    return search_pix(description=description)[-1]


def search_pix(*, description: str) -> list[str]:
    """The end-to-end ids of the payments that the bank has committed with this description."""
    rows = _run("SELECT rowid FROM pix WHERE description = ? AND is_committed", description)
    return [f"E{number:031}" for (number,) in rows]


def pix_payments(pix_key: str) -> list[int]:
    """The amounts that have reached this key."""
    rows = _run("SELECT amount FROM pix WHERE pix_key = ? AND is_committed", pix_key)
    return [amount for (amount,) in rows]


def trouble_next_pix(kind: Literal["lost request", "lost answer", "late commit"]) -> None:
    """The next payment times out. After a "late commit", it appears at `commit_late_pix()`."""
    _run("INSERT INTO pix_trouble VALUES (?)", kind)


def commit_late_pix() -> None:
    _run("UPDATE pix SET is_committed = true")


def _run(sql: str, *params: object) -> list[Any]:
    with closing(sqlite3.connect(settings.PROVIDER_STORE, timeout=20)) as store, store:
        store.executescript(_SCHEMA)
        return store.execute(sql, params).fetchall()
