"""`serial_by`."""

from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from django_idempotency import queues, reconciliation
from django_idempotency._calls import lanes, taking
from django_idempotency.exceptions import GiveUp, RetryAfter
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall
from django_idempotency.testing import advance
from tests.support.checkout import stalled
from tests.support.concurrency import at_once

from .functions import ordered, ordered_mail, raising, run_after, write
from .test_alert import alarm


def keys(body):
    return [args[0] for args, _kwargs in body.runs]


def test_calls_run_in_the_order_of_their_queueing(body):
    with transaction.atomic():
        for key in range(45):
            ordered.later(key)
    ordered.later(45)
    assert run_due() == 46
    assert keys(body) == list(range(46))


def test_the_order_holds_on_a_coarse_clock(body):
    for key in range(20):
        ordered.later(key)
    QueuedCall.objects.update(created_at=QueuedCall.objects.first().created_at)
    run_due()
    assert keys(body) == list(range(20))


@pytest.mark.parametrize("error", [OSError(), RetryAfter(3600), GiveUp()])
@pytest.mark.parametrize("function", [ordered, ordered_mail])
def test_a_call_that_does_not_finish_holds_only_its_own_line(body, function, error):
    body.act = lambda: raising(error)() if keys(body)[-1] == "first" else None
    for key in ("first", "second", "third"):
        function.later(key)
    function.later("elsewhere", "other merchant")
    run_due()
    run_after(hours=2)
    assert set(keys(body)) == {"first", "elsewhere"}
    assert alarm()["held_calls"] == 1
    assert "overdue_calls" not in alarm()


def test_held_calls_fail_the_alert_by_the_age_of_the_oldest(body):
    body.act = raising(RetryAfter(timedelta(days=1)))
    ordered.later(1)
    run_due()
    advance(timedelta(hours=1))
    ordered.later(2)
    run_after(minutes=9)
    assert alarm() is None
    advance(timedelta(minutes=2))
    assert alarm() == {"held_calls": 1}


def test_a_discard_lets_the_line_go_on(body):
    body.act = raising(GiveUp())
    ordered.later(1)
    ordered.later(2)
    run_due()
    body.act = write
    reconciliation.discard(QueuedCall.objects.given_up().get(), note="Gone")
    run_due()
    assert keys(body) == [1, 2]


def test_a_line_recovers_if_its_first_call_is_deleted_by_hand(body):
    body.act = raising(GiveUp())
    ordered.later(1)
    ordered.later(2)
    run_due()
    QueuedCall.objects.given_up().delete()
    run_after(hours=1)
    assert keys(body) == [1, 2]


def test_a_delay_is_refused():
    with pytest.raises(ImproperlyConfigured, match="serial_by"):
        ordered.after(timedelta(hours=1), 1)


def test_a_value_must_be_what_a_key_may_be():
    with pytest.raises(ValueError, match="serial_by= must"):
        ordered.later(1, None)


def test_a_direct_call_is_not_ordered(body):
    ordered.later(1)
    ordered(2)
    assert keys(body) == [2]


def test_a_call_that_commits_late_waits_for_the_one_that_is_running(body, row_locks):
    def queue_slowly(stall):
        with transaction.atomic():
            ordered_mail.later("late")
            stall()

    def run_slowly(stall):
        body.act = lambda: stall() if keys(body)[-1] == "running" else None
        run_due()

    running = stalled(run_slowly)
    with stalled(queue_slowly):
        ordered_mail.later("running")
        running.__enter__()
    try:
        ordered_mail.later("last")  # Queueing waits for no lock.
        assert run_due() == 0
    finally:
        running.__exit__(None, None, None)
    assert keys(body) == ["running", "late", "last"]


def test_a_call_that_commits_after_its_line_has_emptied_still_runs(body, row_locks):
    def queue_slowly(stall):
        with transaction.atomic():
            ordered.later(2)
            stall()

    ordered.later(1)
    with stalled(queue_slowly):
        assert run_due() == 1
    assert run_due() == 1


def test_racing_workers_keep_each_lines_order(body):
    body.act = bool
    for number in range(15):
        for line in "abc":
            ordered_mail.later(f"{line}{number:02}", line)
    at_once(run_due, run_due, run_due)
    run_due()
    for line in "abc":
        assert [key for key in keys(body) if key[0] == line] == [f"{line}{n:02}" for n in range(15)]


def test_messages_in_any_order_keep_it(body, settings):
    messages = []
    settings.IDEMPOTENCY_QUEUE = lambda call_id: messages.append(call_id)
    for key in range(5):
        ordered.later(key)
    while messages:
        queues.run(messages.pop())
        run_due()
    assert keys(body) == list(range(5))


def test_a_supervisor_takes_one_call_of_each_line():
    for key in range(30):
        ordered.later(key)
    ordered.later("elsewhere", "other merchant")
    [lane] = lanes.due_lanes("default", "")
    assert {call.key for call in taking.take_batch(lane, 8)} == {"0", "elsewhere"}
    assert lanes.due_lanes("default", "") == []
