"""The examples of the pages on functions and on resumable operations."""

from datetime import date

import pytest
from django.core.management import call_command
from django.urls import path
from model_bakery import baker

from example_project.ledger.models import Account
from tests import urls
from tests.app.models import Entry
from tests.support.api import let_time_pass, replayed
from tests.support.checkout import write
from tests.support.manual import examples

pytestmark = pytest.mark.any_database


def test_interest_is_credited_once_a_day():
    exec(examples("docs/tasks.md")[0], names := {})
    account = baker.make(Account, balance=100)
    days = [date(2026, 1, 1), date(2026, 1, 1), date(2026, 1, 2)]
    assert [names["credit_interest"](account, day, 5) for day in days] == [105, 105, 110]


@pytest.fixture
def checkout(mount, settings):
    """The page's checkout, whose provider times out after its first charge."""
    calls = []

    def charge_card(total, key):
        calls.append(key)
        if len(calls) == 1:
            raise TimeoutError
        return "ch_1"

    names = {
        "place_order": lambda request: {"id": write("order"), "total": request.data["amount"]},
        "charge_card": charge_card,
        "mark_paid": lambda order, charge: write("paid"),
        "send_confirmation": lambda order: write("mail"),
    }
    for code in examples("docs/resumable.md"):
        exec(code, names)
    urls.urlpatterns.insert(0, path("x/", names["Checkout"].as_view(), name="checkout"))
    settings.IDEMPOTENCY_RECONCILER = names["reconcile"]
    return calls


@pytest.mark.parametrize("by_cron", [False, True])
def test_the_checkout_is_finished(checkout, alice, by_cron):
    assert alice.post().status_code == 500
    if by_cron:
        let_time_pass(minutes=2)
        call_command("reconcile_reservations")
    retry = alice.post()
    assert (retry.status_code, retry.json()["charge"], replayed(retry)) == (201, "ch_1", by_cron)
    assert [entry.owner for entry in Entry.objects.order_by("pk")] == ["order", "paid", "mail"]
    assert checkout == [checkout[0]] * 2
