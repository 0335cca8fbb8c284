"""The examples of docs/tasks.md. The one for Celery is in tests/workers."""

from datetime import date

import pytest
from django.core.mail import EmailMessage
from model_bakery import baker
from rest_framework.serializers import ModelSerializer

from django_idempotency.maintenance import run_due
from example_project.ledger.models import Account
from tests.app.models import Entry
from tests.support.api import replayed
from tests.support.manual import examples

from .functions import run_after

pytestmark = pytest.mark.any_database


class TransferSerializer(ModelSerializer):
    class Meta:
        model = Entry
        fields = ["amount"]


def example(number):
    names = {"__name__": "manual", "Account": Account, "TransferSerializer": TransferSerializer}
    exec(examples("docs/tasks.md")[number], names)
    return names


def test_interest_is_credited_once_a_day():
    credit_interest, account = example(0)["credit_interest"], baker.make(Account, balance=100)
    days = [date(2026, 1, 1), date(2026, 1, 1), date(2026, 1, 2)]
    assert [credit_interest(account, day, 5) for day in days] == [105, 105, 110]


def test_a_transfer_is_confirmed_once_the_mail_server_is_back(mount, alice, monkeypatch):
    sent = []

    def send(message, *args, **kwargs):
        if is_down:
            raise ConnectionRefusedError
        sent.append(message.body)

    monkeypatch.setattr(EmailMessage, "send", send)
    mount(example(1)["Transfers"])
    assert [replayed(alice.post({"amount": 5})) for _ in range(2)] == [False, True]
    is_down = True
    assert (run_due(), run_after(days=1)) == (1, 1)
    is_down = False
    assert (run_after(days=1), run_after(days=1)) == (1, 0)
    assert sent == [f"Its number is {Entry.objects.get().pk}."]
