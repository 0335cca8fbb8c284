"""A failure can be understood."""

import json
from asyncio import CancelledError

import pytest
from django.db import OperationalError

from django_idempotency import current, signals
from django_idempotency._encryption import Seal
from django_idempotency.exceptions import GiveUp
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Reservation
from tests.support.encryption import NEW_KEY, OLD_KEY, SECRET, reencrypt

from .functions import (
    brief_receipt,
    raising,
    receipt,
    reservation,
    resumable,
    run_after,
    the_call,
    two,
)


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


def details():
    call = the_call()
    return json.loads(Seal(call.digest, call.pk).open_failure_details(call.failure_details))


def test_a_call_keeps_its_last_exception(body):
    body.act = raising(ValueError("No such PaymentMethod: \0\ud800"))
    receipt.later("k")
    run_due()
    assert details()["message"].startswith("No such PaymentMethod")
    _heading, first_frame, *_rest = details()["traceback"].splitlines()
    assert first_frame.endswith("in _any_arguments")
    assert the_call().failed_at >= the_call().tried_at


def test_a_huge_exception_is_cut_short(body):
    body.act = raising(ValueError("x" * 5_000_000))
    receipt.later("k")
    run_due()
    assert len(the_call().failure_details) < 20_000


def test_the_exception_is_encrypted_and_follows_a_new_key(body, settings):
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [OLD_KEY]
    body.act = raising(ValueError(SECRET))
    receipt.later("k")
    run_due()
    assert SECRET not in str(QueuedCall.objects.values().get())
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY, OLD_KEY]
    reencrypt()
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY]
    assert details()["message"] == SECRET


def test_a_record_that_time_has_made_indeterminate_is_logged_once(body, caplog):
    body.act = raising(TimeoutError())
    resumable.later("k")
    run_due()
    caplog.clear()
    run_after(days=31)
    run_after(hours=1)
    [error] = [entry for entry in caplog.records if entry.levelname == "ERROR"]
    assert "indeterminate" in error.getMessage()


def test_a_refused_retry_keeps_a_records_real_failure(body):
    body.act = lambda: current().step("pay", raising(TimeoutError()), mode="reservation")
    resumable.later("k")
    run_due()
    run_after(minutes=1)
    assert resumable.record("k").failure == "TimeoutError"


@pytest.mark.parametrize("ending", [SystemExit(3), CancelledError()])
def test_a_call_that_exits_or_is_cancelled_ends_no_other(body, ending):
    body.act = raising(ending)
    reservation.later("k")
    two.later(1)
    assert run_due() == 2
    assert the_call().failure.endswith(type(ending).__name__)
    assert Reservation.objects.abandoned().get().failure == ""
