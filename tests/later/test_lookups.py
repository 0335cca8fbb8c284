"""A step whose outcome is unknown asks its provider."""

from contextlib import suppress
from datetime import timedelta

import pytest
from rest_framework.response import Response

from django_idempotency import current, presets, reconciliation
from django_idempotency.exceptions import Indeterminate, InProgress, RetryAfter
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Reconciliation, Reservation
from django_idempotency.reconciliation import DidNotHappen, Happened
from django_idempotency.testing import advance
from tests.support.checkout import stalled
from tests.support.concurrency import PATIENCE, die, start_process

from .functions import charge, raising, run_after, the_call, two
from .test_alert import alarm


class Bank:
    def __init__(self):
        self.payments = []
        self.requests = []
        self.questions = []
        self.answer = None
        self.trouble = None

    def send(self, amount):
        self.requests.append(current().downstream_key())
        if self.trouble in (None, "lost answer"):
            self.payments.append(amount)
        trouble, self.trouble = self.trouble, None
        if callable(trouble):
            return trouble()
        if trouble:
            raise TimeoutError
        return "paid"

    def find(self, amount):
        self.questions.append((current().downstream_key(), amount))
        if self.answer:
            return self.answer()
        return Happened("found") if self.payments else DidNotHappen()

    def step(self, mode="reservation", amount=10):
        options = {"lookup": self.find, "settles_within": timedelta(minutes=20)}
        return current().step("pix", self.send, amount, mode=mode, **options)


@pytest.fixture
def bank(body):
    bank = Bank()
    body.act = bank.step
    return bank


def fail_once(bank, trouble="no answer"):
    bank.trouble = trouble
    with pytest.raises(TimeoutError):
        charge(1)


def test_what_happened_completes_the_step(bank, events):
    bank.trouble = "lost answer"
    charge.later(1)
    run_due()
    run_after(seconds=6)
    assert not QueuedCall.objects.exists()
    assert charge(1) == "found"
    assert bank.payments == [10]
    assert bank.questions == [(bank.requests[0], 10)]
    entry = Reconciliation.objects.get()
    assert (entry.action, entry.operator) == ("completed", "lookup")
    assert "reconciled" in dict(events)


@pytest.mark.parametrize("commits_late", [True, False])
def test_a_no_counts_only_once_the_provider_has_settled(bank, commits_late):
    bank.trouble = "no answer"
    charge.later(1)
    run_due()
    run_after(seconds=6)
    assert run_after(minutes=19) == 0
    assert alarm() is None
    assert len(bank.requests) == 1
    if commits_late:
        bank.payments.append(10)
    assert run_after(minutes=1) == 1
    assert bank.payments == [10]
    assert charge(1) == ("found" if commits_late else "paid")


def test_the_time_is_taken_before_the_question(bank):
    """The provider may act after it has answered, and before the answer arrives."""
    fail_once(bank)
    bank.answer = lambda: advance(timedelta(minutes=30)) or DidNotHappen()
    with pytest.raises(RetryAfter):
        charge(1)
    assert len(bank.requests) == 1


def test_the_wait_vouches_for_nothing_around_it(bank, body):
    body.act = lambda: two.later(1) or bank.step()
    fail_once(bank)
    with pytest.raises(RetryAfter):
        charge(1)


@pytest.mark.parametrize("has_paid", [True, False])
def test_a_no_does_not_count_while_its_worker_may_be_alive(bank, has_paid):
    bank.trouble = die
    start_process(lambda: charge(1)).join(PATIENCE)
    with pytest.raises(InProgress):
        charge(1)
    advance(timedelta(days=1))
    if has_paid:
        bank.payments.append(10)
        assert charge(1) == "found"
        return
    charge.later(1)
    run_due()
    assert bank.requests == []
    assert the_call().waiting_for == "person"


@pytest.mark.parametrize(
    "answer",
    [
        *(lambda value=value: value for value in (None, False, "paid", DidNotHappen)),
        lambda: Happened(object()),
        raising(OSError()),
        raising(RetryAfter(60)),
        lambda: current().mark_no_effect(),
    ],
)
def test_any_other_answer_is_a_failure_and_is_asked_for_again(bank, answer):
    fail_once(bank)
    bank.answer = answer
    charge.later(1)
    run_after(hours=1)
    assert QueuedCall.objects.failing().count() == 1
    assert Reservation.objects.indeterminate().get().step_name == "pix"
    bank.answer = None
    run_after(minutes=1)
    assert bank.payments == [10]


def test_it_is_not_asked_about_other_arguments(bank, body):
    fail_once(bank)
    advance(timedelta(hours=1))
    body.act = lambda: bank.step(amount=99)
    with pytest.raises(Indeterminate):
        charge(1)
    assert bank.questions == []


@pytest.mark.parametrize("trouble", ["lost answer", "no answer"])
def test_past_resume_within_only_a_yes_counts(bank, body, trouble):
    body.act = lambda: bank.step("resumable")
    fail_once(bank, trouble)
    advance(timedelta(hours=1))
    with suppress(Indeterminate):
        charge(1)
    assert len(bank.requests) == len(bank.questions) == 1
    assert (charge.record(1).state == "completed") == (trouble == "lost answer")


def test_a_bank_that_never_pays_is_given_up(bank):
    charge.later(1)
    for _ in range(20):
        bank.trouble = "no answer"
        run_after(hours=6)
    assert QueuedCall.objects.given_up().count() == 1


@pytest.mark.parametrize("meanwhile", ["a person completes it", "another attempt pays"])
def test_a_stale_answer_changes_nothing(bank, meanwhile):
    def start(stall):
        bank.answer = lambda: stall() or DidNotHappen()
        charge(1)

    fail_once(bank)
    advance(timedelta(hours=1))
    with stalled(start) as stale:
        bank.answer = None
        if meanwhile == "a person completes it":
            bank.payments.append(10)
            reconciliation.complete(charge.record(1).steps.get(), result="seen", note="Seen")
        else:
            advance(timedelta(minutes=6))
            charge(1)
    assert isinstance(stale.exception(), InProgress)
    charge(1)
    assert bank.payments == [10]


def test_a_clients_retry_asks_too(bank, serve, alice):
    serve(lambda request: Response(bank.step(), status=201), presets.RESUMABLE)
    bank.trouble = "no answer"
    assert alice.post().status_code == 500
    waiting = alice.post()
    assert waiting.status_code == 503
    assert 1100 < int(waiting["Retry-After"]) <= 1200
    bank.payments.append(10)
    assert alice.post().json() == "found"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": "reservation", "lookup": bool}, "needs settles_within"),
        ({"mode": "reservation", "settles_within": timedelta(0)}, "has a lookup"),
        ({"mode": "reservation", "lookup": bool, "settles_within": 600}, "timedelta"),
        ({"mode": "receipt", "lookup": bool, "settles_within": timedelta(0)}, "takes no lookup"),
    ],
)
def test_odd_options_are_refused(body, options, words):
    body.act = lambda: current().step("pix", pytest.fail, **options)
    with pytest.raises(ValueError, match=words):
        charge(1)
