"""A step that is still running when its operation is closed, and then expires."""

import time
from datetime import timedelta

import pytest

from django_idempotency import reconciliation
from django_idempotency.maintenance import purge_expired
from django_idempotency.models import Reservation
from tests.app.models import Entry
from tests.support.api import let_time_pass
from tests.support.checkout import A_WHILE, operation, resumable, stalled, step, write

A_DAY = timedelta(days=1)


def stall_in_the_mail(stall):
    def checkout(op):
        op.step("order", write, mode="receipt")
        op.note(attempt="first")
        op.step("mail", stall, mode="reservation", abandon_after=A_DAY)

    resumable(checkout, retention=A_WHILE)()


def close_the_operation():
    reconciliation.complete(operation(), result=None, note="Cancelled.")


@pytest.mark.parametrize("purged_meanwhile", [True, False])
def test_it_is_purged_like_its_operation(purged_meanwhile):
    with stalled(stall_in_the_mail):
        let_time_pass(minutes=6)
        close_the_operation()
        let_time_pass(hours=1)
        if purged_meanwhile:
            assert purge_expired().deleted == 1
    let_time_pass(seconds=1)
    purge_expired()
    assert not Reservation.objects.exists()


def test_it_stays_for_as_long_as_its_operation():
    with stalled(stall_in_the_mail):
        let_time_pass(minutes=6)
        close_the_operation()
    let_time_pass(seconds=1)
    assert purge_expired().deleted == 0
    assert (step("mail").state, step("mail").expires_at) == ("completed", None)


@pytest.fixture
def waits_until_the_key_expires(monkeypatch):
    """Runs a retry that takes over, finds the mail being sent, and then claims the key afresh."""

    def meanwhile(seconds):
        close_the_operation()
        let_time_pass(hours=1)

    with stalled(stall_in_the_mail), monkeypatch.context() as patch:
        let_time_pass(minutes=6)
        patch.setattr(time, "sleep", meanwhile)
        yield resumable(None, wait=A_WHILE)


def test_a_waiter_that_starts_afresh_keeps_nothing_that_it_had_read(waits_until_the_key_expires):
    waits_until_the_key_expires(lambda op: op.step("order", write, mode="receipt"))
    assert (Entry.objects.count(), operation().step_names, operation().notes) == (2, ["order"], {})


def test_a_waiter_that_starts_afresh_can_free_its_key(waits_until_the_key_expires):
    waits_until_the_key_expires(lambda op: op.mark_no_effect())
    assert not Reservation.objects.filter(operation_id=None).exists()
