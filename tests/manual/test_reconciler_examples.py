"""The manual's reconciler and the example project's are safe to copy."""

from contextlib import suppress
from datetime import timedelta
from unittest import mock

import pytest
from model_bakery import baker

from django_idempotency.models import Record, Reservation
from django_idempotency.reconciliation import WorkerMayBeRunning
from django_idempotency.testing import advance
from example_project.ledger import provider, reconciler
from example_project.ledger.models import Account, Payout
from tests.support.api import replayed
from tests.support.manual import examples


@pytest.fixture(params=["manual", "example project"])
def reconcile(request, monkeypatch):
    if request.param == "example project":
        monkeypatch.setattr(provider, "SETTLES_WITHIN", timedelta(minutes=10))
        return reconciler.reconcile
    (code,) = [code for code in examples("docs/reconciliation.md") if "def reconcile" in code]
    exec(code, names := {"provider": provider})
    return names["reconcile"]


@pytest.fixture
def pay_out(alice):
    account = baker.make(Account, owner=alice.user, balance=100)
    body = {"account": account.pk, "amount": 10, "destination": "bank-7"}
    return lambda: alice.post(body, path="/payouts/")


@pytest.fixture
def stuck(pay_out):
    """A payout that held the money, and then heard nothing from the provider."""
    with mock.patch.object(provider, "pay", side_effect=TimeoutError):
        pay_out()
    return Reservation.objects.get()


def pay(reservation):
    provider.pay(key=reservation.downstream_key("payout"), amount=10, destination="bank-7")


def abandon(**since):
    Record.objects.update(state="running", failure="", failed_at=None)
    advance(timedelta(**since))
    return Reservation.objects.indeterminate().get()


def test_a_provider_that_commits_after_the_time_out_is_not_asked_twice(reconcile, stuck, pay_out):
    reconcile(stuck)
    pay(stuck)
    assert pay_out().status_code == 503
    reconcile(stuck)
    assert replayed(pay_out())


def test_a_release_undoes_what_the_view_saved(reconcile, stuck, pay_out):
    advance(timedelta(minutes=11))
    reconcile(Reservation.objects.get())
    assert (Payout.objects.count(), Account.objects.get().balance) == (0, 100)
    assert (pay_out().status_code, Account.objects.get().balance) == (201, 90)


def test_a_completion_finishes_what_the_view_began(reconcile, stuck, pay_out):
    pay(stuck)
    reconcile(stuck)
    retry = pay_out()
    assert replayed(retry)
    assert retry.json()["provider_reference"] == Payout.objects.get().provider_reference == "pay_1"


def test_an_abandoned_payout_is_released_once_no_worker_can_be_alive(reconcile, stuck):
    with suppress(WorkerMayBeRunning):
        reconcile(abandon(minutes=6))
    assert Reservation.objects.exists()
    reconcile(abandon(hours=2))
    assert not Reservation.objects.exists()


def test_a_slow_worker_that_pays_and_fails_just_after_the_question(reconcile, stuck):
    def answer_then_pay(key):
        asking.stop()
        pay(stuck)
        Record.objects.update(state="indeterminate", failure="TimeoutError")
        return []

    asking = mock.patch.object(provider, "references", answer_then_pay)
    asking.start()
    reconcile(abandon(minutes=6))
    asking.stop()
    assert Reservation.objects.exists()


def test_another_view_is_left_to_a_person(reconcile, make_stuck):
    reconcile(make_stuck())
    assert Reservation.objects.indeterminate().exists()
