"""Stands in for the providers of payouts, card charges and mail.

They have their own store, which no rollback of ours can reach.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from django.conf import settings
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend

_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS payment (key, amount, destination);
CREATE INDEX IF NOT EXISTS payment_key ON payment (key);
CREATE TABLE IF NOT EXISTS charge (key UNIQUE, amount, card);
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


def charge(*, key: str, amount: int, card: str) -> str:
    """The charge's reference. A repeated key gives the first charge's, and charges nothing."""
    if card == "expired":
        raise Declined("The card has expired.")
    _run("INSERT OR IGNORE INTO charge VALUES (?, ?, ?)", key, amount, card)
    [(number,)] = _run("SELECT rowid FROM charge WHERE key = ?", key)
    return f"ch_{number}"


def charges(card: str) -> list[str]:
    return [f"ch_{row[0]}" for row in _run("SELECT rowid FROM charge WHERE card = ?", card)]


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
