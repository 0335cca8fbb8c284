"""`resume_within` limits a doubt, and not an operation's age."""

from contextlib import suppress
from datetime import timedelta

import pytest
from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.http import HttpResponse

from django_idempotency import current, idempotent, presets, reconciliation
from django_idempotency.exceptions import Indeterminate, RetryAfter
from django_idempotency.models import Record, Reservation
from django_idempotency.testing import advance
from tests.support.concurrency import PATIENCE, die, start_process

from .functions import charge, raising, webhook

time_out = raising(TimeoutError())
not_now = raising(RetryAfter(60))


def step(name, work=bool, mode="resumable"):
    return current().step(name, work, mode=mode)


def take_key():
    return current().downstream_key("outside")


@pytest.fixture
def attempt(body):
    """After so many minutes, try these in turn. Gives whether the function was let in."""

    def make(minutes, *acts, function=charge):
        advance(timedelta(minutes=minutes))
        body.act = lambda: [act() for act in acts]
        runs = len(body.runs)
        with suppress(TimeoutError, RetryAfter, Indeterminate):
            function(1)
        return len(body.runs) > runs

    return make


@pytest.mark.parametrize(("minutes", "may_resume"), [(49, True), (51, False)])
@pytest.mark.parametrize(
    "acts",
    [
        [time_out],
        [lambda: step("charge", time_out)],
        [take_key, lambda: step("order", mode="receipt"), time_out],
        [lambda: step("order", mode="receipt"), take_key, time_out],
        [lambda: step("order", lambda: take_key() and time_out(), mode="receipt")],
    ],
)
def test_a_doubt_lasts_fifty_minutes(attempt, acts, minutes, may_resume):
    attempt(0, *acts)
    assert attempt(minutes, *acts) == may_resume
    assert Reservation.objects.indeterminate().count() == (not may_resume)


@pytest.mark.parametrize(
    "acts",
    [
        [lambda: step("charge"), time_out],
        [lambda: step("charge", lambda: current().downstream_key()), time_out],
        [lambda: step("mail", mode="reservation"), time_out],
        [lambda: step("order", time_out, mode="receipt")],
        [lambda: step("charge", not_now)],
    ],
)
def test_with_nothing_in_doubt_it_resumes_at_any_time(attempt, acts):
    attempt(0, *acts)
    assert attempt(60 * 24 * 365, *acts)


def test_a_doubt_begins_when_its_step_first_runs(attempt):
    attempt(0, lambda: step("charge", not_now))
    attempt(600, lambda: step("charge", time_out))
    assert attempt(49, lambda: step("charge", time_out))
    assert not attempt(2, lambda: step("charge"))


@pytest.mark.parametrize("run", [lambda work: work(), lambda work: step("charge", work)])
def test_a_time_out_and_then_a_429_is_still_in_doubt(attempt, run):
    attempt(0, lambda: run(time_out))
    assert attempt(30, lambda: run(not_now))
    assert not attempt(30, lambda: run(bool))


def test_a_key_that_is_taken_outside_is_committed_before_it_is_used(attempt):
    acts = [lambda: step("order", mode="receipt"), take_key]
    start_process(lambda: attempt(0, *acts, die)).join(PATIENCE)
    assert not attempt(51, *acts)


def test_a_later_step_does_not_end_that_doubt(attempt):
    attempt(0, lambda: step("order", mode="receipt"), take_key, time_out)
    attempt(30, lambda: step("order", mode="receipt"), lambda: step("charge"), time_out)
    assert not attempt(30)


def test_it_cannot_be_committed_inside_a_transaction(attempt):
    with pytest.raises(ImproperlyConfigured, match="before the atomic"):
        attempt(0, lambda: step("order", mode="receipt"), transaction.atomic()(take_key))


def test_before_the_first_step_the_claim_has_committed_it(attempt):
    attempt(0, transaction.atomic()(take_key), time_out)
    assert attempt(1, transaction.atomic()(take_key))


@pytest.mark.parametrize("acts", [[take_key, time_out], [lambda: step("send", time_out)]])
def test_none_lets_it_repeat_at_any_time(attempt, acts):
    attempt(0, *acts, function=webhook)
    assert attempt(60 * 24 * 365, *acts, function=webhook)
    assert not Record.objects.filter(resume_until=None)


def test_settling_the_step_is_enough(attempt):
    attempt(0, lambda: step("charge", time_out))
    advance(timedelta(days=2))
    reconciliation.complete(Reservation.objects.indeterminate().get(), result="ch_1", note="Found")
    attempt(600, lambda: step("charge", time_out))
    assert charge(1) == ["ch_1"]


def test_an_operation_from_before_3_0_keeps_its_deadline(attempt):
    attempt(0, time_out)
    Record.objects.update(keeps_deadline=None)
    attempt(30, lambda: step("order", mode="receipt"), time_out)
    assert not attempt(30)


@pytest.mark.parametrize("key", [take_key, transaction.atomic()(take_key)])
def test_a_key_from_before_the_first_step_counts_for_later_attempts(attempt, key):
    attempt(0, key, time_out)
    attempt(30, lambda: step("order", mode="receipt"), time_out)
    assert not attempt(30)


def test_an_async_view_may_take_a_key_on_the_event_loop(mount, alice):
    @idempotent(presets.RESUMABLE, scope=lambda request: "anyone")
    async def view(request):
        await sync_to_async(step)("order", mode="receipt")
        return HttpResponse(take_key(), status=502)

    mount(view)
    assert alice.post().status_code == 502
    advance(timedelta(hours=1))
    assert Reservation.objects.indeterminate().count() == 1
