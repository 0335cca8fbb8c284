"""The example's subscriptions, under the faults that the manual says they survive."""

import hmac
import json
import random
import threading
from contextlib import suppress
from datetime import date, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from django.core import mail
from django.core.management import call_command
from django.db import connection
from model_bakery import baker

from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Reconciliation, Reservation
from django_idempotency.testing import advance, assert_idempotent
from example_project.billing import payouts, providers, renewals, webhooks
from example_project.billing.models import Invoice, Merchant, MerchantPayout, Subscription
from example_project.ledger import provider
from tests.later.functions import run_after
from tests.later.test_alert import alarm
from tests.supervisor.worker import Worker
from tests.support.concurrency import PATIENCE
from tests.support.servers import wait_until


def subscribe(card="visa", **merchant):
    return baker.make(
        Subscription, card=card, amount=990, merchant=baker.make(Merchant, **merchant)
    )


def test_a_renewal_honours_a_429_and_takes_a_new_card():
    subscribe("old")
    providers.limit_rate(3600)
    call_command("renew_subscriptions")
    call_command("renew_subscriptions")
    run_due()
    for _ in range(6):
        assert run_after(minutes=59) == 0
        assert alarm() is None
        run_after(minutes=1)
    Subscription.objects.update(card="new")
    providers.limit_rate(None)
    run_after(hours=1)
    assert provider.charges("new") == [Invoice.objects.get().charge]
    assert not QueuedCall.objects.exists()


def test_a_payment_cancels_the_remaining_reminders():
    subscribe("expired")
    call_command("renew_subscriptions")
    run_due()
    run_after(days=2)
    renewals.record_payment(Invoice.objects.get().pk, "by boleto")
    assert not QueuedCall.objects.exists()
    assert len(mail.outbox) == 1


@pytest.mark.parametrize("trouble", ["lost request", "lost answer", "late commit"])
def test_a_pix_is_paid_once_and_nobody_is_asked(trouble):
    payout = baker.make(MerchantPayout, amount=500, merchant__pix_key="key")
    providers.trouble_next_pix(trouble)
    payouts.pay_out.later(payout.pk)
    run_due()
    run_after(minutes=9)
    providers.commit_late_pix()
    run_after(minutes=2)
    assert providers.pix_payments("key") == [500]
    assert MerchantPayout.objects.get().end_to_end_id
    assert Reconciliation.objects.get().operator == "lookup"


@pytest.mark.slow
def test_a_renewal_charges_once_whatever_crashes():
    def renew(key):
        subscription = Subscription.objects.filter(email=key).first()
        subscription = subscription or baker.make(Subscription, email=key, card="visa", amount=1)
        return renewals.renew(subscription.pk, date(2030, 1, 1))

    assert_idempotent(renew, lambda: len(provider.charges("visa")))


class Merchants(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        time, signature = (part.partition("=")[2] for part in self.headers["Signature"].split(","))
        assert signature == hmac.new(b"secret", f"{time}.".encode() + body, "sha256").hexdigest()
        if self.path == "/hangs" and not self.server.has_recovered.is_set():
            self.server.has_recovered.wait(PATIENCE)
            return
        self.server.events.append((self.path, json.loads(body)["kind"]))
        self.send_response(204)
        self.end_headers()


@pytest.fixture
def merchants():
    with ThreadingHTTPServer(("127.0.0.1", 0), Merchants) as server:
        server.events = []
        server.has_recovered = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.has_recovered.set()
        server.shutdown()


@pytest.mark.slow
def test_merchants_get_signed_events_in_order_though_one_hangs(merchants, monkeypatch):
    def in_order(path):
        return [(path, "invoice.declined"), (path, "invoice.paid")]

    monkeypatch.setattr(webhooks, "TIMEOUT_SECONDS", 1)
    for path in ("hangs", "answers"):
        url = f"http://127.0.0.1:{merchants.server_port}/{path}"
        subscription = subscribe("expired", webhook_url=url, webhook_secret="secret")
        renewals.renew(subscription.pk, date(2030, 1, 1))
        renewals.record_payment(subscription.invoice_set.get().pk, "by boleto")
    run_due()
    assert merchants.events == in_order("/answers")
    merchants.has_recovered.set()
    run_after(minutes=1)
    assert merchants.events == in_order("/answers") + in_order("/hangs")


def work_and_be_killed(dice):
    """Until nothing is due. Gives the number of kills."""
    kills = 0
    while QueuedCall.objects.due().exists():
        with Worker() as worker:  # Leaving the block kills it whole.
            for _ in range(4):
                target = max(QueuedCall.objects.due().count() - 250, 0)
                wait_until(lambda: QueuedCall.objects.due().count() <= target, "some calls")  # noqa: B023
                with suppress(psutil.NoSuchProcess, IndexError):
                    dice.choice(worker.children()).kill()
        kills += 5
    return kills


@pytest.mark.slow
def test_2000_renewals_outlast_an_outage_and_killed_workers(postgresql, monkeypatch, tmp_path):
    monkeypatch.setenv("MEETING_PLACE", str(tmp_path))
    monkeypatch.setitem(connection.settings_dict, "CONN_MAX_AGE", None)
    merchant = baker.make(Merchant)
    Subscription.objects.bulk_create(
        Subscription(merchant=merchant, card=f"visa-{number}", amount=990) for number in range(2000)
    )
    dice = random.Random(0)
    providers.limit_rate(3 * 3600)
    call_command("renew_subscriptions")
    call_command("renew_subscriptions")
    kills = 0
    for _ in range(2):
        kills += work_and_be_killed(dice)
        advance(timedelta(hours=3))
    providers.limit_rate(None)
    kills += work_and_be_killed(dice)
    for _ in range(3):
        run_after(hours=1)
    charged = sorted(card for (card,) in provider._run("SELECT card FROM charge"))
    assert charged == sorted(Subscription.objects.values_list("card", flat=True))
    assert Invoice.objects.exclude(charge="").count() == Invoice.objects.count() == 2000
    assert not QueuedCall.objects.exists()
    assert not Reservation.objects.filter(completed_at=None).exists()
    assert not Reconciliation.objects.exists()
    print(f"{kills} kills")
