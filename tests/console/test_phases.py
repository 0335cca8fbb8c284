"""The console names a record's phase as the engine defines it."""

import pytest
from django.db import connection

from django_idempotency.models import Record
from tests.support.api import KEY, let_time_pass
from tests.support.concurrency import killed_in_handler
from tests.support.console import RECEIPTS, listed, text, url


@pytest.fixture
def half_committed_receipt(postgresql, serve, alice):
    def commit(request):
        with connection.cursor() as cursor:
            cursor.execute("COMMIT")

    killed_in_handler(serve(mode="receipt"), alice.post, after=commit)
    return Record.objects.get()


def test_a_half_committed_receipt_is_running(half_committed_receipt, operator):
    page = text(operator.get(url(half_committed_receipt)))
    assert 'is-running">Running<' in page
    assert "It completed" not in page


def test_a_half_committed_receipt_is_abandoned_in_time(half_committed_receipt, operator):
    let_time_pass(minutes=6)
    assert "never reported back" in text(operator.get(url(half_committed_receipt)))
    assert 'is-abandoned">Abandoned<' in text(operator.get(RECEIPTS))


def test_a_half_committed_receipt_is_not_listed_as_completed(half_committed_receipt, operator):
    assert listed(operator, RECEIPTS, state="completed") == []
    assert listed(operator, RECEIPTS, state="all") == [KEY]


@pytest.fixture
def expired_receipt_with_a_failed_hook(one_of_each):
    Record.objects.filter(key="hook_failed").update(expires_at=one_of_each[KEY].created_at)
    Record.objects.filter(key=KEY).update(expires_at=one_of_each["expired"].created_at)
    return one_of_each["hook_failed"]


def test_a_receipt_whose_hook_failed_expires(expired_receipt_with_a_failed_hook, operator):
    page = text(operator.get(url(expired_receipt_with_a_failed_hook)))
    assert 'is-expired">Expired<' in page
    assert "retention has passed" in page


def test_it_is_then_listed_only_as_expired(expired_receipt_with_a_failed_hook, operator):
    assert listed(operator, RECEIPTS, state="hook_failed") == []
    assert listed(operator, RECEIPTS, state="expired") == [KEY, "hook_failed"]
