"""The example's checkout and its batch of payouts, which a worker finishes."""

import hmac
import json
from datetime import timedelta
from itertools import count, permutations
from unittest import mock

import pytest
from django.core import mail
from model_bakery import baker

from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Reservation
from django_idempotency.testing import advance, assert_idempotent
from example_project.ledger import checkout, provider
from example_project.ledger.models import Account, BatchPayout, Order, Product
from tests.support.api import KEY, OTHER_KEY, Caller, replayed
from tests.support.concurrency import at_once

STOCK = 1000
# The status, the stock that is gone, and the numbers of charges, transfers, refunds and mails.
HELD = ("pending", 2, 0, 0, 0, 0)
PAID = ("paid", 2, 1, 1, 0, 1)
DECLINED = ("declined", 0, 0, 0, 0, 1)
CANCELLED = ("cancelled", 0, 0, 0, 0, 1)
REFUNDED = ("refunded", 0, 1, 0, 1, 1)


@pytest.fixture
def order(alice):
    product = baker.make(Product, price=15, stock=STOCK, seller="seller-1")

    def place(card="visa", key=KEY, quantity=2):
        body = {"product": product.pk, "quantity": quantity, "card": card, "email": "a@example.com"}
        return alice.post(body, path="/orders/", key=key)

    return place


def webhook(status, event="evt_1", secret=b"only-for-the-example"):
    order_id = Order.objects.get().pk
    body = json.dumps({"id": event, "order": order_id, "charge": "ch_1", "status": status})
    signature = {"X-Signature": hmac.new(secret, body.encode(), "sha256").hexdigest()}
    return Caller().post(body, path="/webhooks/charges/", key=None, headers=signature).status_code


def state():
    order = Order.objects.get()
    effects = provider.charges(order.card), provider.transfers(), provider.refunds(), mail.outbox
    return order.status, STOCK - order.product.stock, *map(len, effects)


def in_the_end():
    for pause in [timedelta(minutes=1), checkout.TIME_TO_CONFIRM] * 2:
        advance(pause)
        run_due()
    assert not QueuedCall.objects.exists()
    return state()


def timing_out_once(name):
    """The provider does as it is asked, but the first answer is lost."""
    real, calls = getattr(provider, name), count()

    def time_out(*args, **kwargs):
        answer = real(*args, **kwargs)
        if next(calls) == 0:
            raise TimeoutError
        return answer

    return mock.patch.object(provider, name, time_out)


def test_an_order_holds_its_stock_and_the_worker_finishes_it(order, alice, new_caller):
    first, second = order(), order()
    assert (first.status_code, first.content, state()) == (201, second.content, HELD)
    run_due()
    assert (state(), provider.transfers()) == (PAID, [("seller-1", 30)])
    path = f"/orders/{first.json()['id']}/"
    assert alice.send("GET", path).json()["charge"] == "ch_1"
    assert new_caller("bob").send("GET", path).status_code == 404


def test_the_last_items_are_sold_once(order):
    Product.objects.update(stock=3)
    answers = at_once(order, lambda: order(key=OTHER_KEY))
    assert sorted(answer.status_code for answer in answers) == [201, 400]
    assert (Product.objects.get().stock, QueuedCall.objects.count()) == (1, 1)


def test_a_declined_card_frees_the_stock(order):
    order("expired")
    assert in_the_end() == DECLINED


def test_a_refused_payout_is_refunded(order):
    Product.objects.update(seller="closed")
    order()
    assert in_the_end() == REFUNDED


def test_a_customer_who_never_confirms_loses_the_stock(order):
    order("3ds")
    run_due()
    assert webhook("needs_confirmation") == 204
    advance(timedelta(minutes=59))
    run_due()
    assert (state(), Order.objects.get().confirm_at) == (HELD, "https://bank.example/3ds/1")
    assert in_the_end() == CANCELLED


def test_a_payment_whose_webhook_is_lost_is_found_by_the_time_limit(order):
    order("3ds")
    run_due()
    provider.confirm("ch_1")
    assert in_the_end() == PAID


def test_a_forged_webhook_settles_nothing(order):
    order("3ds")
    run_due()
    assert webhook("paid", secret=b"forged") == 403
    assert in_the_end() == CANCELLED


@pytest.mark.parametrize("turns", [*permutations(["customer", "answer", "limit"])], ids="-".join)
def test_the_customer_the_answer_and_the_time_limit_in_any_order(order, turns):
    order_id = order("3ds").json()["id"]
    with timing_out_once("charge"):
        run_due()
    for turn in turns:
        if turn == "customer":
            assert webhook(provider.confirm("ch_1")) == 204
        elif turn == "answer":
            checkout.collect(order_id)
        else:
            checkout.expire(order_id, "ch_1")
        run_due()
    assert in_the_end() == (PAID if turns.index("customer") < turns.index("limit") else CANCELLED)
    assert Order.objects.get().confirm_at == ""


def test_two_workers_race_the_customer_at_the_time_limit(order, row_locks):
    order("3ds")
    run_due()
    advance(checkout.TIME_TO_CONFIRM)
    at_once(run_due, run_due, lambda: (webhook(provider.confirm("ch_1")), run_due()))
    assert in_the_end() == (PAID if provider.charges("3ds") else CANCELLED)


def test_the_webhook_and_the_answer_settle_once(order):
    order()
    run_due()
    assert [webhook("paid", event) for event in ("evt_1", "evt_1", "evt_2")] == [204] * 3
    assert in_the_end() == PAID


@pytest.mark.parametrize(
    ("call", "card", "seller", "ending"),
    [
        ("charge", "visa", "seller-1", PAID),
        ("transfer", "visa", "seller-1", PAID),
        ("refund", "visa", "closed", REFUNDED),
        ("cancel", "3ds", "seller-1", CANCELLED),
    ],
)
def test_a_lost_answer_from_the_provider_is_asked_for_again(order, call, card, seller, ending):
    Product.objects.update(seller=seller)
    order(card)
    with timing_out_once(call):
        run_due()
        assert state()[0] == "pending"
        assert in_the_end() == ending


def test_a_mail_that_may_have_gone_out_is_left_to_a_person(order):
    order()
    with mock.patch.object(checkout, "send_mail", side_effect=TimeoutError):
        run_due()
    advance(timedelta(hours=1))
    run_due()
    assert (state(), Reservation.objects.indeterminate().get().view_name) == (
        (*PAID[:-1], 0),
        "order.notify",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "seller", "status", "expect"),
    [
        ("visa", "seller-1", "paid", 4),
        ("visa", "closed", "refunded", 4),
        ("expired", "seller-1", "declined", 2),
        ("3ds", "seller-1", "cancelled", 2),
    ],
)
def test_a_checkout_survives_a_crash_anywhere(order, card, seller, status, expect):
    Product.objects.update(seller=seller)

    def effects():
        closed = Order.objects.filter(status=status).count()
        assert Product.objects.get().stock == STOCK - (closed if status == "paid" else 0)
        money = provider.charges(card), provider.transfers(), provider.refunds()
        return closed + sum(map(len, money)) + len(mail.outbox)

    assert_idempotent(lambda key: order(card, key, quantity=1), effects, expect=expect)


@pytest.fixture
def batch(alice):
    account = baker.make(Account, owner=alice.user, balance=5000)

    def send(destinations, key=KEY, amount=10, caller=alice):
        payouts = [{"amount": amount, "destination": each} for each in destinations]
        body = {"account": account.pk, "payouts": payouts}
        return caller.post(body, path="/payout-batches/", key=key)

    return send


@pytest.mark.parametrize("size", [4, pytest.param(500, marks=pytest.mark.slow)])
def test_a_batch_reports_its_progress(batch, alice, size):
    destinations = [*(f"bank-{number}" for number in range(1, size)), "closed"]
    first = batch(destinations).json()

    def progress():
        return alice.send("GET", f"/payout-batches/{first['id']}/").json()["progress"]

    assert first["progress"] == {"pending": size, "paid": 0, "refused": 0}
    assert replayed(batch(destinations))
    with timing_out_once("transfer"):
        run_due()
    assert progress() == {"pending": 1, "paid": size - 2, "refused": 1}
    advance(timedelta(minutes=1))
    run_due()
    assert progress() == {"pending": 0, "paid": size - 1, "refused": 1}
    assert sorted(provider.transfers()) == sorted((each, 10) for each in destinations[:-1])
    assert Account.objects.get().balance == 5000 - 10 * (size - 1)


def test_a_batch_that_is_refused_queues_nothing(batch, new_caller):
    answers = [
        batch([]),
        batch(["bank"] * 501, amount=1),
        batch(["bank"] * 2, amount=2501),
        batch(["bank"], caller=new_caller("bob")),
    ]
    assert [answer.status_code for answer in answers] == [400] * 4
    assert (QueuedCall.objects.count(), Account.objects.get().balance) == (0, 5000)


@pytest.mark.slow
def test_a_batch_survives_a_crash_anywhere(batch):
    def effects():
        paid = len(provider.transfers())
        assert Account.objects.get().balance == 5000 - 10 * paid
        return paid + BatchPayout.objects.exclude(status="pending").count()

    assert_idempotent(lambda key: batch(["bank", "closed"], key), effects, expect=3)
