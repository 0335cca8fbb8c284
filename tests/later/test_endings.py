"""An operation that will not finish ends in a way that is true."""

from contextlib import suppress
from datetime import timedelta

import pytest

from django_idempotency import current, once, reconciliation
from django_idempotency.exceptions import Discarded, GiveUp, Indeterminate, RetryAfter
from django_idempotency.maintenance import purge_expired, run_due
from django_idempotency.models import QueuedCall, Reconciliation, Record, Reservation
from django_idempotency.reconciliation import StateChanged
from django_idempotency.testing import advance, assert_idempotent
from tests.app.models import Entry

from .functions import charge, raising, run_after, the_call, write
from .test_alert import alarm


def order_and_then(work, mode="resumable"):
    current().step("order", write, mode="receipt")
    current().step("charge", work, mode=mode)


@pytest.mark.parametrize("days_later", [0, 2])
def test_a_discard_ends_an_interrupted_operation_for_good(body, days_later):
    body.act = lambda: order_and_then(raising(GiveUp()))
    charge.later(1)
    run_due()
    advance(timedelta(days=days_later))
    reconciliation.discard(the_call(), note="The customer has left")
    assert Reconciliation.objects.get().notes == {"steps_in_doubt": ["charge"]}
    assert [step.state for step in charge.record(1).steps] == ["completed", "discarded"]
    advance(timedelta(days=400))
    purge_expired()
    assert alarm() is None
    with pytest.raises(Discarded):
        charge(1)
    charge.later(1)
    run_due()
    assert QueuedCall.objects.given_up().get().failure.endswith("Discarded")
    reconciliation.discard(the_call(), note="Again")
    assert len(body.runs) == Entry.objects.count() == 1


def test_a_call_around_a_discarded_one_is_given_up(body):
    body.act = lambda: order_and_then(raising(GiveUp()))
    charge.later(1)
    run_due()
    reconciliation.discard(the_call(), note="Gone")
    body.act = lambda: charge(1)
    charge.later(2)
    run_due()
    assert QueuedCall.objects.given_up().get().key == "2"


def test_a_reservation_step_must_be_settled_first(body):
    body.act = lambda: order_and_then(raising(GiveUp()), "reservation")
    charge.later(1)
    run_due()
    with pytest.raises(StateChanged, match="Settle"):
        reconciliation.discard(the_call(), note="Too soon")
    assert charge.record(1).state == "running"
    reconciliation.release(Reservation.objects.indeterminate().get(), note="Not charged")
    assert run_after(days=1) == 0
    reconciliation.discard(the_call(), note="Now")


@pytest.mark.parametrize("end", ["by hand", "by a waiver"])
def test_an_operations_end_closes_its_resumable_steps(body, end):
    body.act = lambda: order_and_then(raising(TimeoutError()))
    with suppress(TimeoutError):
        charge(1)
    if end == "by hand":
        reconciliation.complete(charge.record(1), result=None, note="Done by hand")
    else:
        reconciliation.release(charge.record(1), reached=["order", "charge"], note="Removed")
        body.act = bool
        charge(1)
    advance(timedelta(days=1))
    assert alarm() is None


@pytest.mark.parametrize("new_mode", ["receipt", "reservation"])
@pytest.mark.parametrize("hours_later", [0, 2, 3])
def test_after_a_change_of_mode_it_asks_a_person_once(new_mode, hours_later):
    def old(key):
        current().downstream_key("outside")
        current().step("order", bool, mode="receipt")
        raise TimeoutError

    with suppress(TimeoutError):
        once("changed", key=str, mode="resumable")(old)(1)
    advance(timedelta(hours=hours_later))
    if hours_later == 3:  # Whoever released it then meant it to resume.
        reconciliation.release(Reservation.objects.indeterminate().get(), note="Go on")
    new = once("changed", key=str, mode=new_mode)(lambda key: "ran")
    for _ in range(2):
        with pytest.raises(Indeterminate):
            new(1)
    reconciliation.release(Reservation.objects.indeterminate().get(), note="Checked")
    assert new(1) == "ran"
    purge_expired()
    assert Record.objects.get().mode == new_mode


def test_assert_idempotent_fails_for_an_early_return_past_an_unfinished_step(body):
    def act():
        key = current().key
        if not Entry.objects.filter(owner=key).exists():
            current().step("mail", lambda: Entry.objects.create(owner=key).pk, mode="resumable")

    body.act = act
    start = once("early return", key=str, mode="receipt")(lambda key: charge.later(key))
    with pytest.raises(AssertionError, match="its first step"):
        assert_idempotent(start, Entry.objects.count)


def test_discarding_a_call_with_other_arguments_leaves_the_operation_alone(body):
    body.act = lambda: order_and_then(raising(RetryAfter(3600)))
    charge.later(1, 100)
    charge.later(1, 999)
    run_due()
    reconciliation.discard(QueuedCall.objects.given_up().get(), note="A mistake")
    body.act = lambda: order_and_then(bool)
    run_after(hours=1)
    assert charge.record(1).state == "completed"
