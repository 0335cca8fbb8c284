"""Many receipts in one transaction, as a batch job makes them."""

import sys

import pytest
from django.db import transaction

from django_idempotency import once
from django_idempotency.models import Record
from tests.support.checkout import fail, write


@once("many.credit", key=lambda number: number, mode="receipt")
def credit(number):
    return write()


@pytest.mark.slow
def test_their_hooks_run_however_many_there_are():
    count, sent = sys.getrecursionlimit() + 1, []
    with transaction.atomic():
        transaction.on_commit(lambda: sent.append("mail"))
        for number in range(count):
            credit(number)
    assert (sent, Record.objects.filter(state="hook_failed").count()) == (["mail"], 0)


def test_a_failed_hook_is_recorded_on_each_receipt_that_ended_after_it_was_added():
    with pytest.raises(TimeoutError), transaction.atomic():
        credit(1)
        transaction.on_commit(fail)
        credit(2)
        credit(3)
    states = [credit.record(number).state for number in (1, 2, 3)]
    assert states == ["completed", "hook_failed", "hook_failed"]
