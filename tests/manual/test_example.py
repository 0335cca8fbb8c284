"""The example project, through its API."""

import hmac
import json
import os
import re
import signal
import subprocess
import sys
from datetime import date
from io import StringIO
from unittest import mock
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest
from django.core import mail
from django.core.management import call_command
from model_bakery import baker

from django_idempotency.models import Reservation
from django_idempotency.testing import assert_idempotent
from example_project.ledger import provider, tasks
from example_project.ledger.models import (
    Account,
    Company,
    CreditBatch,
    Customer,
    Deposit,
    Membership,
    Payout,
    Transfer,
)
from tests.support.api import OTHER_KEY, Caller, refusal, replayed
from tests.support.servers import ROOT

CUSTOMER = {"name": "Ana", "email": "ana@example.com"}


@pytest.fixture
def bob(new_caller):
    return new_caller("bob")


@pytest.fixture
def ledger(alice, bob):
    class Ledger:
        source = baker.make(Account, owner=alice.user, balance=1000)
        target = baker.make(Account, owner=bob.user)

        def balances(self):
            return list(Account.objects.order_by("pk").values_list("balance", flat=True))

        def transfer(self, amount=10, caller=alice, **options):
            body = {"source": self.source.pk, "target": self.target.pk, "amount": amount}
            return caller.post(body, path="/transfers/", **options)

        def payout(self, destination="bank", **options):
            body = {"account": self.source.pk, "amount": 10, "destination": destination}
            return alice.post(body, path="/payouts/", **options)

        def deposit(self, event="evt_1", secret=b"only-for-the-example", **metadata):
            body = json.dumps({"id": event, "account": self.source.pk, "amount": 10, **metadata})
            signature = {"X-Signature": hmac.new(secret, body.encode(), "sha256").hexdigest()}
            return Caller().post(body, path="/webhooks/deposits/", key=None, headers=signature)

    baker.make(Membership, user=alice.user)
    return Ledger()


def test_a_transfer_moves_money_once(ledger, alice):
    first, second = ledger.transfer(), ledger.transfer()
    assert (first.content, ledger.balances()) == (second.content, [990, 10])
    assert first.json()["meta"]["command_id"] == str(Transfer.objects.get().command_id)
    assert refusal(ledger.transfer(key=None)) == (400, "key_required")
    assert [each["balance"] for each in alice.send("GET", "/accounts/").json()] == [990]


def test_an_overdraft_or_a_strangers_account_moves_nothing(ledger, bob):
    assert ledger.transfer(1001).status_code == ledger.transfer(caller=bob).status_code == 400
    assert ledger.balances() == [1000, 0]
    assert ledger.transfer(1000).status_code == 201


def test_a_transfer_replays_only_to_the_owner_of_its_source(ledger, bob):
    ledger.transfer()
    Account.objects.update(owner=bob.user)
    assert ledger.transfer().status_code == 403


def test_only_the_payee_refunds_and_only_once(ledger, alice, bob):
    path = f"/transfers/{ledger.transfer().json()['id']}/refund/"
    assert alice.post(path=path, key=OTHER_KEY).status_code == 403
    assert [replayed(bob.post(path=path)) for _ in range(2)] == [False, True]
    assert bob.post(path=path, key=OTHER_KEY).status_code == 400
    assert ledger.balances() == [1000, 0]


def test_a_declined_payout_frees_its_key(ledger):
    assert ledger.payout("closed").status_code == 400
    assert ledger.balances() == [1000, 0]
    assert ledger.payout().json()["provider_reference"] == "pay_1"


@pytest.mark.parametrize("paid", [True, False])
def test_the_reconciler_settles_a_payout_both_ways(ledger, paid):
    def time_out(pay=provider.pay, **payment):
        if paid:
            pay(**payment)
        raise TimeoutError

    with mock.patch.object(provider, "pay", time_out):
        assert ledger.payout().status_code == 500
    key = Reservation.objects.get().downstream_key("payout")
    assert refusal(ledger.payout()) == (503, "indeterminate")
    call_command("reconcile_reservations", stdout=StringIO())
    assert ledger.balances() == [990 if paid else 1000, 0]
    retry = ledger.payout()
    assert (retry.status_code, replayed(retry)) == (201, paid)
    assert provider.references(key) == [retry.json()["provider_reference"]]
    assert ledger.balances() == [990, 0]


def test_interest_is_paid_once_a_month(ledger):
    months = [date(2030, month, 1) for month in (1, 1, 2)]
    assert [tasks.pay_interest(ledger.source.pk, month) for month in months] == [10, 10, 10]
    assert ledger.balances() == [1020, 0]


def test_a_credit_batch_speaks_liqi(alice):
    alice.key_header = "X-Idempotency-Key"
    batch = {"body": {"contracts": ["c-1"]}, "path": "/credit-batches/"}
    assert alice.post(**batch, key=None).json()["statusCode"] == 400
    alice.post(**batch, key="batch-001")
    assert alice.post(**batch, key="batch-001")["X-Idempotent-Replayed"] == "true"
    assert CreditBatch.objects.count() == 1


def test_a_mucanda_key_belongs_to_the_company(alice, bob, new_caller):
    rival, company = new_caller("rival"), baker.make(Company)
    for caller in (alice, bob):
        baker.make(Membership, user=caller.user, company=company)
    baker.make(Membership, user=rival.user)
    ids = [caller.post(CUSTOMER, path="/clientes/").json()["id"] for caller in (alice, bob, rival)]
    assert ids[0] == ids[1] != ids[2]
    for _ in range(2):
        assert alice.post(path=f"/clientes/{ids[0]}/email/").status_code == 204
    assert len(mail.outbox) == 2


def test_a_forged_webhook_cannot_use_up_an_event_id(ledger):
    assert ledger.deposit(secret=b"forged").status_code == 403
    assert [ledger.deposit(attempt=number).status_code for number in (1, 2)] == [204, 204]
    assert ledger.deposit(event=None).status_code == 400
    assert ledger.balances() == [1010, 0]


@pytest.mark.parametrize("view", ["transfer", "payout", "customer", "cliente", "batch", "deposit"])
@pytest.mark.slow
def test_the_views_survive_a_crash_anywhere(ledger, alice, view):
    def post(body, path, header="Idempotency-Key"):
        return lambda key: alice.post(body, path=path, key=None, headers={header: key})

    def payments():
        keys = Payout.objects.values_list("provider_key", flat=True)
        return sum(len(provider.references(str(key))) for key in keys)

    send, effects = {
        "transfer": (lambda key: ledger.transfer(1, key=key), lambda: ledger.balances()[1]),
        "payout": (lambda key: ledger.payout(key=key), payments),
        "customer": (post(CUSTOMER, "/customers/"), Customer.objects.count),
        "cliente": (post(CUSTOMER, "/clientes/"), Customer.objects.count),
        "batch": (
            post({"contracts": ["c"]}, "/credit-batches/", "X-Idempotency-Key"),
            CreditBatch.objects.count,
        ),
        "deposit": (ledger.deposit, Deposit.objects.count),
    }[view]
    assert_idempotent(send, effects)
    assert effects() > 2


def page_after_login(url, **login):
    browser = build_opener(ProxyHandler({}), HTTPCookieProcessor())
    with browser.open(url) as page:
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.read().decode())[1]
    with browser.open(
        page.url, urlencode({"csrfmiddlewaretoken": token, **login}).encode()
    ) as page:
        return page.read().decode()


@pytest.mark.any_database
@pytest.mark.slow
def test_the_demo_runs_twice_and_serves(tmp_path, program):
    environment = {**os.environ, "EXAMPLE_DATA_DIR": str(tmp_path), "DATABASE_URL": ""}
    del environment["DJANGO_SETTINGS_MODULE"]
    demo = {"cwd": ROOT, "env": environment, "text": True}
    command = [sys.executable, "manage.py", "demo"]
    story = subprocess.check_output(command, **demo)
    assert story.count("1 order (paid), 1 charge, 1 mail") == 2
    assert "1 payment, payout closed" in story
    assert story.endswith("happened exactly once.\n")
    with subprocess.Popen([*command, "--serve"], stdout=subprocess.PIPE, **demo) as serving:
        try:
            curl = next(line for line in serving.stdout if "curl" in line)
            form = next(line for line in serving.stdout if "/send/" in line).split()[-1]
            _, username, _, password = next(serving.stdout).split()
            assert "savings" in page_after_login(form, username=username, password=password)
            program("curl")
            assert b"idempotency_indeterminate" in subprocess.check_output(curl, shell=True)
        finally:
            serving.send_signal(signal.SIGTERM)
