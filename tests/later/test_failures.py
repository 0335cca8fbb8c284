"""A failure can be understood."""

import pytest
from django.db import OperationalError

from django_idempotency import signals
from django_idempotency.exceptions import GiveUp
from django_idempotency.maintenance import run_due

from .functions import brief_receipt, raising, receipt, reservation, run_after, the_call


@pytest.fixture
def failures():
    heard = []

    def listen(call, exception, given_up, **kwargs):
        heard.append((call.key, exception, given_up))

    signals.call_failed.connect(listen)
    yield heard
    signals.call_failed.disconnect(listen)


@pytest.mark.parametrize(("error", "given_up"), [(TimeoutError(), False), (GiveUp(), True)])
def test_receivers_hear_of_a_failure(function, body, failures, error, given_up):
    body.act = raising(error)
    function.later("k")
    run_due()
    assert failures == [("k", error, given_up)]


def test_a_call_that_is_given_up_without_running_has_no_exception(failures):
    brief_receipt.later("k")
    run_after(hours=3)
    assert failures == [("k", None, True)]


def test_waiting_for_a_person_is_no_failure(body, failures, caplog):
    body.act = raising(TimeoutError())
    reservation.later("k")
    run_due()
    caplog.clear()
    assert run_after(minutes=1) == 1
    assert len(failures) == 1
    assert [entry for entry in caplog.records if entry.levelname == "ERROR"] == []


@pytest.mark.parametrize("error", [KeyError("price"), OperationalError("no such table")])
def test_a_test_can_have_the_exception(body, error):
    body.act = raising(error)
    reservation.later("k")
    with pytest.raises(type(error)) as raised:
        run_due(raise_errors=True)
    assert raised.value is error
    assert the_call().failure.endswith(type(error).__name__)


def test_a_call_that_succeeds_raises_nothing(failures):
    receipt.later("k")
    assert run_due(raise_errors=True) == 1
    assert failures == []


def test_waiting_keeps_a_calls_real_failure(body):
    body.act = raising(TimeoutError())
    reservation.later("k")
    run_due()
    assert run_after(minutes=1) == 1
    assert the_call().failure == "TimeoutError"
