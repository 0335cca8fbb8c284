"""Stands in for the providers of payouts, card charges and mail.

They have their own store, which no rollback of ours can reach.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend

# This stand-in never commits after a call to it has ended. A real provider may take minutes.
SETTLES_WITHIN = timedelta(0)

_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS payment (key, amount, destination);
CREATE INDEX IF NOT EXISTS payment_key ON payment (key);
CREATE TABLE IF NOT EXISTS transfer (key UNIQUE, amount, destination);
CREATE TABLE IF NOT EXISTS charge (key UNIQUE, order_id, amount, card, status);
CREATE TABLE IF NOT EXISTS refund (key UNIQUE, charge);
CREATE TABLE IF NOT EXISTS mail (recipient, subject);
"""


class Declined(Exception):
    """The provider says that it has moved no money and will not."""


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


def transfer(*, key: str, amount: int, destination: str) -> str:
    """Like `pay`, but a repeated key gives the first reference, and pays nothing."""
    if destination == "closed":
        raise Declined("The destination account is closed.")
    _run("INSERT OR IGNORE INTO transfer VALUES (?, ?, ?)", key, amount, destination)
    [(number,)] = _run("SELECT rowid FROM transfer WHERE key = ?", key)
    return f"tr_{number}"


def transfers() -> list[tuple[str, int]]:
    """Each one's destination and amount."""
    return _run("SELECT destination, amount FROM transfer")


def charge(*, key: str, order: int, amount: int, card: str) -> dict[str, str]:
    """A repeated key gives the first charge. Only the status "needs_confirmation" ever changes.

    A card whose token begins with "expired" is declined, and one with "3ds" needs 3-D Secure.
    """
    status = {"expired": "declined", "3ds": "needs_confirmation"}.get(card.split("-")[0], "paid")
    _run("INSERT OR IGNORE INTO charge VALUES (?, ?, ?, ?, ?)", key, order, amount, card, status)
    [(number, status)] = _run("SELECT rowid, status FROM charge WHERE key = ?", key)
    return {"id": f"ch_{number}", "status": status, "url": f"https://bank.example/3ds/{number}"}


def confirm(charge: str) -> str:
    """What the customer does at the bank. Gives the final status, as `cancel` does."""
    return _end(charge, "paid")


def cancel(charge: str) -> str:
    """The charge's final status, which is "cancelled" unless it had one already."""
    return _end(charge, "cancelled")


def _end(charge: str, status: str) -> str:
    number = int(charge.removeprefix("ch_"))
    sql = "UPDATE charge SET status = ? WHERE rowid = ? AND status = 'needs_confirmation'"
    _run(sql, status, number)
    return _run("SELECT status FROM charge WHERE rowid = ?", number)[0][0]


def charges(card: str) -> list[str]:
    """Those that took money from this card."""
    rows = _run("SELECT rowid FROM charge WHERE card = ? AND status = 'paid'", card)
    return [f"ch_{number}" for (number,) in rows]


def refund(*, key: str, charge: str) -> None:
    """A repeated key refunds nothing."""
    _run("INSERT OR IGNORE INTO refund VALUES (?, ?)", key, charge)


def refunds() -> list[str]:
    """Each one's charge."""
    return [charge for (charge,) in _run("SELECT charge FROM refund")]


class MailBackend(BaseEmailBackend):
    def send_messages(self, email_messages: Sequence[EmailMessage]) -> int:
        for message in email_messages:
            for recipient in message.recipients():
                _run("INSERT INTO mail VALUES (?, ?)", recipient, message.subject)
        return len(email_messages)


def mails(recipient: str) -> list[str]:
    """The subjects of what was sent to this address."""
    return [row[0] for row in _run("SELECT subject FROM mail WHERE recipient = ?", recipient)]


def _run(sql: str, *params: object) -> list[Any]:
    with closing(sqlite3.connect(settings.PROVIDER_STORE, timeout=20)) as store, store:
        store.executescript(_SCHEMA)
        return store.execute(sql, params).fetchall()
