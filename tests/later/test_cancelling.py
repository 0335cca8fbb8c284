from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.db.transaction import TransactionManagementError

from django_idempotency import current, queues
from django_idempotency._calls import cancelling, lanes, taking
from django_idempotency.exceptions import GiveUp
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall
from django_idempotency.testing import advance
from tests.support.checkout import resumable as operation
from tests.support.checkout import stalled
from tests.support.concurrency import at_once, in_thread
from tests.support.servers import wait_until

from .functions import ordered, raising, receipt, run_after, sharded, the_call
from .test_order import keys


def test_it_deletes_that_keys_calls_and_leaves_the_key_free(function, body):
    function.later(1, "old")
    function.after(timedelta(days=1), 1, "old")
    function.later(2)
    assert function.cancel(1) is True
    assert function.cancel(1) is False
    function.later(1, "new")
    run_after(days=2)
    assert [args for args, _kwargs in body.runs] == [(2,), (1, "new")]


def test_it_rolls_back_with_its_transaction():
    receipt.later(1)
    with transaction.atomic():
        assert receipt.cancel(1)
        transaction.set_rollback(True)
    assert run_due() == 1


def test_it_follows_the_rules_of_later(shards):
    sharded.later(1, "other")
    with transaction.atomic(), pytest.raises(ImproperlyConfigured, match="cannot commit with"):
        sharded.cancel(1, "other")
    with pytest.raises(TransactionManagementError, match="is an effect"):
        operation(lambda context: sharded.cancel(1, "other") and context.mark_no_effect())()


def test_a_key_that_has_a_record_is_not_cancelled(function):
    function.later(1)
    function(1)
    assert function.cancel(1) is False
    assert QueuedCall.objects.count() == 1


@pytest.mark.parametrize("error", [OSError(), GiveUp()])
def test_after_a_failure_only_a_call_that_left_nothing_is_cancelled(mode, function, body, error):
    body.act = raising(error)
    function.later(1)
    run_due()
    assert function.cancel(1) is (mode == "receipt")


def test_a_running_call_is_not_cancelled(function, body):
    def start(stall):
        body.act = stall
        run_due()

    function.later(1)
    with stalled(start):
        assert function.cancel(1) is False


def test_nor_is_one_whose_attempt_never_reported_back(body):
    receipt.later(1)
    taking.take_batch(*lanes.due_lanes("default", ""), 1)
    advance(timedelta(hours=1))
    assert receipt.cancel(1) is False
    body.act = lambda: current().mark_no_effect()
    run_due()  # The first attempt may still wake up.
    assert receipt.cancel(1) is False


def test_nor_one_that_a_worker_runs_just_before_the_delete(body, monkeypatch):
    def no_record_yet(*args):
        in_thread(run_due).result()
        return False

    body.act = raising(OSError())
    receipt.later(1)
    monkeypatch.setattr(cancelling, "_has_record", no_record_yet)
    assert receipt.cancel(1) is False
    assert the_call().attempts == 1


@pytest.mark.parametrize("commits", [True, False])
def test_a_supervisor_passes_over_a_call_that_is_being_cancelled(row_locks, commits):
    def cancel_slowly(stall):
        with transaction.atomic():
            assert receipt.cancel(1)
            stall()
            transaction.set_rollback(not commits)

    receipt.later(1)
    receipt.later(2)
    [lane] = lanes.due_lanes("default", "")
    with stalled(cancel_slowly):
        assert [call.key for call in taking.take_batch(lane, 8)] == ["2"]
    assert [call.key for call in taking.take_batch(lane, 8)] == ([] if commits else ["1"])


def test_in_a_race_a_call_is_either_cancelled_or_run(body):
    body.act = bool
    for key in range(15):
        receipt.later(key)
        is_cancelled, _served = at_once(lambda: receipt.cancel(key), run_due)  # noqa: B023
        assert is_cancelled != (key in keys(body))


def test_a_message_for_a_cancelled_call_does_nothing(body, settings):
    messages = []
    settings.IDEMPOTENCY_QUEUE = lambda call_id: messages.append(call_id)
    receipt.later(1)
    receipt.cancel(1)
    queues.run(*messages)
    assert body.runs == []


@pytest.mark.parametrize(("cancelled", "after_it"), [(1, [2, 3]), (2, [1, 3])])
def test_a_line_goes_on_without_it(body, cancelled, after_it):
    body.act = raising(OSError())
    for key in (1, 2, 3):
        ordered.later(key)
    run_due()
    assert ordered.cancel(cancelled)
    body.reset()
    run_after(seconds=6)
    assert keys(body) == after_it


@pytest.mark.parametrize("commits", [True, False])
def test_the_turn_waits_for_a_cancel_of_the_next_call(body, row_locks, commits):
    def cancel_slowly(stall):
        with transaction.atomic():
            assert ordered.cancel(2)
            stall()
            transaction.set_rollback(not commits)

    def run_slowly(stall):
        body.act = lambda: stall() if len(body.runs) == 1 else None
        run_due()

    for key in (1, 2, 3):
        ordered.later(key)
    running = stalled(run_slowly)
    worker = running.__enter__()
    with stalled(cancel_slowly):
        finishing = in_thread(running.__exit__, None, None, None)
        wait_until(lambda: ordered.record(1), "the first call to commit")
    finishing.result()
    worker.result()
    assert keys(body) == ([1, 3] if commits else [1, 2, 3])
