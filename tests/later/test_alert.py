import json
from contextlib import suppress
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from django_idempotency import reconciliation
from django_idempotency.exceptions import GiveUp
from django_idempotency.maintenance import purge_expired, run_due
from django_idempotency.models import QueuedCall, Reconciliation, Reservation
from django_idempotency.testing import advance
from tests.support.checkout import stalled

from .functions import (
    impatient,
    patient,
    raising,
    receipt,
    reservation,
    resumable,
    run_after,
    the_call,
    unlimited,
    write,
)


def alarm():
    """The counts that are not zero, if the alert fails."""
    arguments, output = ["--json", "--fail-if-older-than=10"], StringIO()
    try:
        call_command("idempotency_status", *arguments, stdout=output)
    except CommandError:
        counts = json.loads(output.getvalue())
        return {name: n for name, n in counts.items() if n and name != "oldest_age_seconds"}
    return None


def test_a_missing_worker_is_noticed():
    receipt.after(timedelta(hours=1), 1)
    advance(timedelta(minutes=69))
    assert alarm() is None
    advance(timedelta(minutes=2))
    assert alarm() == {"overdue_calls": 1}


def test_so_it_is_once_the_record_that_a_call_waited_for_has_settled_itself(body):
    def run_directly(stall):
        body.act = stall
        reservation(1)

    with stalled(run_directly):
        advance(timedelta(minutes=6))
        reservation.later(1)
        run_due()
        advance(timedelta(minutes=11))
        assert alarm() == {"abandoned": 1}
    assert alarm() == {"overdue_calls": 1}


@pytest.mark.parametrize(("error", "count"), [(OSError, "failing"), (GiveUp, "given_up")])
def test_so_is_a_call_that_does_not_succeed(body, error, count):
    body.act = raising(error())
    receipt.later(1)
    run_due()
    assert alarm() is None
    run_after(minutes=11)
    assert alarm() == {f"{count}_calls": 1}


@pytest.mark.parametrize(("function", "limit"), [(patient, 30), (unlimited, 60)])
def test_a_running_call_fails_it_only_past_its_limit(body, function, limit):
    def act():
        advance(timedelta(minutes=limit - 1))
        before = alarm(), run_due()
        advance(timedelta(minutes=2))
        return [*before, alarm()]

    body.act = act
    function.later(1)
    run_due()
    assert function(1) == [None, 0, {"running": 1, "slow_calls": 1}]


def test_a_call_is_not_given_up_during_its_last_attempt_and_fails_it_afterwards(body):
    def last_attempt():
        assert not QueuedCall.objects.given_up()
        with pytest.raises(reconciliation.StateChanged):
            reconciliation.retry(the_call(), note="Try again")
        raise OSError

    body.act = raising(OSError())
    impatient.later(1)
    run_due()
    body.act = last_attempt
    run_after(minutes=11)
    assert the_call().failure == "OSError"
    assert alarm() == {"given_up_calls": 1}


def test_an_operation_that_fails_on_every_retry_is_noticed_even_during_one(body):
    body.act = raising(OSError())
    with suppress(OSError):
        resumable(1)
    advance(timedelta(minutes=11))
    assert alarm() == {"interrupted": 1}
    body.act = alarm
    assert resumable(1) == {"interrupted": 1}
    assert alarm() is None


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_late_success_after_a_release_needs_someone_to_note_it(body, settings, succeeds):
    def start(stall):
        body.act = lambda: stall() or (write() if succeeds else 1 / 0)
        reservation(1)

    with stalled(start):
        advance(timedelta(minutes=6))
        reconciliation.release(reservation.record(1), note="Gone", worker_stopped=True)
    advance(timedelta(days=2))
    settings.IDEMPOTENCY_AUDIT_RETENTION = timedelta(days=1)
    purge_expired()
    assert alarm() == ({"late_results": 1, "indeterminate": 1} if succeeds else None)
    for record in Reservation.objects.indeterminate():
        reconciliation.complete(record, result=None, note="Paid")
    for entry in Reconciliation.objects.filter(needs_attention=True):
        reconciliation.acknowledge(entry, note="Refunded")
        with pytest.raises(reconciliation.StateChanged):
            reconciliation.acknowledge(entry, note="Twice")
    assert alarm() is None
