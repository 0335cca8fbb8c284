"""What functions and steps store. If one of these changes, a stored operation runs again."""

import hashlib
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

from django_idempotency import current, once
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import KEY


def as_digest(text):
    return UUID(hashlib.sha256(text.encode()).hexdigest()[:32], version=4)


def test_a_function_and_its_step():
    typed = [Decimal("1.10"), UUID(KEY), date(2026, 1, 2), datetime(2026, 1, 2, tzinfo=UTC)]

    @once("pay", key=lambda entry, amount, fee=0: (entry.pk, "é"), mode="resumable")
    def pay(entry, amount, fee=0):
        return current().step("charge", lambda: [*typed, {"$type": 1}], mode="receipt")

    arguments = (Entry(pk=7), Decimal("1.10"))
    pay(*arguments)
    record = pay.record(*arguments)
    assert record.digest == as_digest(r'["function", "pay", "7", "\u00e9"]')
    assert record.steps[0].digest == as_digest(f'["step", "{record.command_id}", "charge"]')
    compared = b'{"amount":"1.10","entry":["app.entry",7]}'
    assert record.fingerprint == f"f1:{hashlib.sha256(compared).hexdigest()}"
    assert bytes(record.response_body).decode() == (
        f'[{{"$type":"decimal","value":"1.10"}},{{"$type":"uuid","value":"{KEY}"}},'
        '{"$type":"date","value":"2026-01-02"},'
        '{"$type":"datetime","value":"2026-01-02T00:00:00+00:00"},'
        '{"$type":"dict","value":[["$type",1]]}]'
    )
    stored = Record.objects.values_list("kind", "mode", "state")
    assert sorted(stored) == [
        ("function", "resumable", "completed"),
        ("step", "receipt", "completed"),
    ]
