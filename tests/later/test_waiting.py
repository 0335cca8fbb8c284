"""`RetryAfter`: what it vouches for, and who waits."""

import pickle
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.db.transaction import TransactionManagementError
from rest_framework.response import Response

from django_idempotency import current, idempotent, once, presets
from django_idempotency.exceptions import Indeterminate, Retryable, RetryAfter
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Record, Reservation
from tests.support.concurrency import PATIENCE, in_thread

from .functions import (
    charge,
    impatient,
    raising,
    receipt,
    reservation,
    run_after,
    the_call,
    two,
    write,
)
from .test_alert import alarm
from .test_running import assert_finished

HALF_AN_HOUR = timedelta(minutes=30)


def not_now(*args):
    raise RetryAfter(HALF_AN_HOUR)


def errors(caplog):
    return [entry for entry in caplog.records if entry.levelname == "ERROR"]


@once("waiting.inner", key=str, mode="reservation")
def inner(key):
    not_now()


@pytest.mark.parametrize("where", ["itself", "receipt", "reservation", "resumable"])
@pytest.mark.slow
def test_a_call_waits_through_a_long_outage_and_alarms_nobody(body, caplog, where):
    def act(work):
        return work() if where == "itself" else current().step("pay", work, mode=where)

    body.act = lambda: act(not_now)
    charge.later(1)
    run_due(raise_errors=True)
    for _ in range(12):
        assert run_after(minutes=29) == 0
        assert alarm() is None
        assert run_after(minutes=1) == 1
    assert not QueuedCall.objects.failing()
    assert errors(caplog) == []
    body.act = lambda: act(write)
    run_after(minutes=30)
    assert_finished()


def test_a_direct_caller_gets_it_and_the_key_is_free(function, body):
    body.act = raising(RetryAfter(HALF_AN_HOUR))  # One instance vouches each time it is raised.
    for _ in range(2):
        with pytest.raises(Retryable) as raised:
            function(1)
        assert raised.value.delay == HALF_AN_HOUR
        assert not Record.objects.exists()


@pytest.mark.parametrize(("given", "seconds"), [(90, 90), (1.5, 1.5), (timedelta(hours=-1), 0)])
def test_its_delay(given, seconds):
    assert pickle.loads(pickle.dumps(RetryAfter(given))).delay == timedelta(seconds=seconds)


def test_it_is_given_up_in_the_end(body):
    body.act = not_now
    impatient.later(1)
    run_due()
    run_after(minutes=30)
    assert "give_up_after" in QueuedCall.objects.given_up().get().failure
    assert alarm() == {"given_up_calls": 1}


def test_it_keeps_an_earlier_failure_but_ends_the_failing(body):
    body.act = raising(TimeoutError())
    charge.later(1)
    run_due()
    body.act = not_now
    run_after(minutes=1)
    assert the_call().failure == charge.record(1).failure == "TimeoutError"
    assert not QueuedCall.objects.failing()


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_to_a_reservation_around_it_it_is_a_failure(body, caplog, on_a_thread):
    body.act = lambda: in_thread(inner, 1).result(PATIENCE) if on_a_thread else inner(1)
    reservation.later(1)
    run_due()
    assert Reservation.objects.indeterminate().get().view_name == "reservation"
    assert the_call().waiting_for == "person"
    assert errors(caplog)
    run_after(hours=1)
    assert len(body.runs) == 1


def test_and_to_a_reservation_step_around_it(body):
    body.act = lambda: current().step("pay", inner, 1, mode="reservation")
    charge.later(1)
    run_due()
    assert Reservation.objects.indeterminate().get().step_name == "pay"
    assert the_call().waiting_for == "person"


def test_a_resumable_function_around_it_waits_but_stays_in_doubt(body):
    body.act = lambda: inner(1)
    charge.later(1)
    run_due()
    assert the_call().waiting_for == "retry_after"
    run_after(minutes=51)
    assert the_call().waiting_for == "person"


def test_a_step_that_only_waited_may_come_again_with_other_arguments(body):
    body.act = lambda: current().step("charge", not_now, "old card", mode="resumable")
    with pytest.raises(RetryAfter):
        charge(1)
    body.act = lambda: current().step("charge", str, "new card", mode="resumable")
    assert charge(1) == "new card"


def test_but_not_after_a_try_that_may_have_charged(body):
    for work, error in [(lambda card: 1 / 0, ZeroDivisionError), (not_now, RetryAfter)]:
        body.act = lambda: current().step("charge", work, "old card", mode="resumable")  # noqa: B023
        with pytest.raises(error):
            charge(1)
    body.act = lambda: current().step("charge", str, "new card", mode="resumable")
    with pytest.raises(Indeterminate):
        charge(1)


def test_it_is_refused_after_a_queued_call(body):
    body.act = lambda: two.later(1) or not_now()
    with pytest.raises(TransactionManagementError, match="is an effect"):
        reservation(1)
    assert Reservation.objects.indeterminate().exists()


@pytest.mark.parametrize("delay", [timedelta(0), HALF_AN_HOUR])
def test_a_function_cannot_queue_its_own_key(function, body, delay):
    body.act = lambda: function.after(delay, 1)
    with pytest.raises(ImproperlyConfigured, match="RetryAfter"):
        function(1)
    body.act = lambda: function.after(delay, 3)
    function(2)
    assert the_call().key == "3"


@pytest.mark.parametrize("preset", [presets.RECEIPT, presets.RESUMABLE])
@pytest.mark.parametrize("source", ["itself", "an inner call"])
def test_a_view_answers_503_with_the_delay(serve, alice, body, preset, source, atomic_requests):
    body.act = not_now
    handler = serve(not_now if source == "itself" else lambda request: receipt(1), preset)
    response = alice.post()
    assert response.status_code == 503
    assert response["Retry-After"] == "1800"
    handler.act = lambda request: Response(status=201)
    assert alice.post().status_code == 201


@pytest.mark.parametrize("act", [not_now, lambda request: inner(1)])
def test_a_reservation_view_fails(serve, alice, act):
    serve(act, presets.RESERVATION)
    assert alice.post().status_code == 500
    assert Reservation.objects.indeterminate().get().kind == "request"


def in_a_commit_hook():
    with transaction.atomic():
        transaction.on_commit(not_now)


def raised_anew():
    try:
        inner(1)
    except RetryAfter as wait:
        raise RetryAfter(wait.delay * 2)  # noqa: B904


@pytest.mark.parametrize("act", [in_a_commit_hook, raised_anew])
def test_one_that_comes_by_a_detour_frees_no_reservation(body, act):
    body.act = act
    with pytest.raises(RetryAfter):
        reservation(1)
    assert Reservation.objects.indeterminate().get().view_name == "reservation"


def test_nor_does_one_from_a_view_that_a_step_calls(mount, alice):
    for_anyone = {"scope": lambda request: "anyone"}
    inner_view = idempotent(presets.RESERVATION, **for_anyone)(lambda request: not_now())

    @idempotent(presets.RESUMABLE, **for_anyone)
    def outer(request):
        current().step("pay", lambda: inner_view(request), mode="reservation")

    mount(outer)
    alice.post()
    assert Reservation.objects.indeterminate().get().step_name == "pay"
