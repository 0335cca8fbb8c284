import os
import signal
import sys
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import OperationalError, connection, connections, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from django_idempotency import current, reconciliation
from django_idempotency._calls.registry import registry
from django_idempotency.exceptions import GiveUp
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Reconciliation, Record, Reservation
from django_idempotency.reconciliation import StateChanged
from tests.app.models import Entry
from tests.support.checkout import stalled
from tests.support.concurrency import PATIENCE, at_once, die, start_process

from . import functions
from .functions import (
    brief_receipt,
    brief_reservation,
    impatient,
    inner,
    raising,
    receipt,
    reservation,
    resumable,
    run_after,
    sharded,
    the_call,
    two,
    write,
)


def assert_finished(effects=1):
    assert (Entry.objects.count(), QueuedCall.objects.count()) == (effects, 0)


def run_a_worker_that_dies():
    (process := start_process(run_due)).join(PATIENCE)
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.django_db
def test_it_works_inside_a_tests_transaction(function):
    function.later(1)
    assert run_due() == 1
    assert_finished()


def test_any_other_transaction_is_refused():
    receipt.later(1)
    with transaction.atomic(), pytest.raises(ImproperlyConfigured, match="commit by itself"):
        run_due()


def test_calls_that_calls_queue_run_too(body):
    body.act = lambda: two.later(1)
    receipt.later(1)
    assert run_due() == 2
    assert two.record(1).parent == receipt.record(1)


# Failures


def test_the_pause_doubles_from_seconds_to_an_hour(body):
    body.act = raising(TimeoutError("a secret"))
    receipt.later(1)
    run_due()
    for pause in [5 * 2**n for n in range(10)] + [3600, 3600]:
        assert (run_after(seconds=pause * 0.6), run_after(seconds=pause * 0.4 + 0.01)) == (0, 1)
    assert (the_call().attempts, the_call().failure) == (13, "TimeoutError")
    body.act = write
    run_after(hours=1)
    assert_finished()


def test_the_log_has_a_failures_exception_and_no_argument(body, caplog):
    secret = "4111" * 4
    error = ValueError("No such PaymentMethod")
    body.act = raising(error)
    receipt.later(secret)
    run_due()
    [entry] = [entry for entry in caplog.records if entry.levelname == "ERROR"]
    assert entry.exc_info[1] is error
    assert secret not in caplog.text


def test_no_effect_is_tried_again(function, body):
    body.act = lambda: current().mark_no_effect()
    function.later(1)
    run_due()
    assert the_call().failure == "mark_no_effect()"
    body.act = write
    run_after(minutes=1)
    assert_finished()


def test_a_call_that_kills_every_worker_holds_up_no_other_and_is_given_up(body):
    body.act = die
    impatient.later(1)
    two.later(1)
    run_a_worker_that_dies()
    run_due()
    assert Entry.objects.count() == 1
    functions.advance(timedelta(minutes=11))
    run_a_worker_that_dies()
    assert not QueuedCall.objects.given_up()  # Its last attempt may be alive.
    assert run_after(minutes=6) == 1
    assert QueuedCall.objects.given_up().get().failure == "its worker never reported back"


def test_a_failed_commit_hook_does_not_run_it_again(body):
    body.act = lambda: transaction.on_commit(raising(ValueError())) or write()
    receipt.later(1)
    run_due()
    assert_finished()


def test_a_result_that_was_erased_still_ends_the_call():
    receipt(1)
    reconciliation.erase_response(receipt.record(1), note="Asked for")
    receipt.later(1)
    run_due()
    assert_finished()


def test_a_call_in_progress_elsewhere_is_tried_again(function, body, row_locks):
    def start(stall):
        body.act = lambda: stall() or write()
        function(1)

    function.later(1)
    with stalled(start):
        run_due()
        assert the_call().waiting_for == "duplicate"
        assert not QueuedCall.objects.failing()
    run_after(minutes=1)
    assert_finished()


def test_a_function_is_found_by_its_name_and_waited_for(monkeypatch):
    receipt.later(1)
    QueuedCall.objects.update(module="moved.away")
    with monkeypatch.context() as old_deploy:
        old_deploy.delitem(registry, "receipt")
        run_due()
    assert "no function of this name" in the_call().failure
    run_after(minutes=1)
    assert_finished()


def test_the_module_that_queued_a_call_is_imported(monkeypatch, tmp_path):
    source = "from django_idempotency import once\n@once('far', key=str, mode='receipt')\n"
    (tmp_path / "far_away.py").write_text(source + "def far(key): return 5")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("far_away").far.later(1)
    del sys.modules["far_away"], registry["far"]
    run_due()
    assert bytes(Record.objects.get().response_body) == b"5"


def test_arguments_that_a_deploy_made_unfit_block_no_key(monkeypatch):
    reservation.later(1, 2)
    QueuedCall.objects.update(name="inner", arguments='[["","",""],[[1,2,3],{}]]')
    run_due()
    assert (the_call().failure, Record.objects.count()) == ("TypeError", 0)


# Waiting for a person


@pytest.mark.parametrize("decision", ["release", "complete"])
def test_an_indeterminate_call_waits_for_as_long_as_it_takes(body, decision):
    body.act = raising(TimeoutError())
    brief_reservation.later(1)
    run_due()
    for _ in range(3):
        run_after(days=30)
    assert (len(body.runs), QueuedCall.objects.given_up().count()) == (1, 0)
    body.act = write
    functions.advance(timedelta(days=30))
    QueuedCall.objects.update(due_at=F("due_at") + timedelta(days=31))
    given = {"result": None} if decision == "complete" else {}
    getattr(reconciliation, decision)(brief_reservation.record(1), note="Checked", **given)
    run_due()
    assert_finished(effects=int(decision == "release"))


def test_a_reservation_whose_worker_died_goes_on_after_its_release(body):
    body.act = die
    reservation.later(1)
    run_a_worker_that_dies()
    body.act = write
    run_after(days=4)
    assert not QueuedCall.objects.given_up()
    reconciliation.release(reservation.record(1), note="Checked", worker_stopped=True)
    run_due()
    assert_finished()


@pytest.mark.parametrize("blocked", ["step", "inner call"])
def test_so_does_one_that_is_blocked_further_in(body, blocked):
    def act(fails):
        if blocked == "step":
            return current().step("pay", raising(OSError()) if fails else write, mode="reservation")
        return inner(1, fails)

    body.act = lambda: act(fails=True)
    resumable.later(1)
    run_due()
    body.act = lambda: act(fails=False)
    run_after(days=4)
    run_after(days=4)
    assert not QueuedCall.objects.given_up()
    reconciliation.release(Reservation.objects.indeterminate().get(), note="Checked")
    run_due()
    assert_finished()


# Giving up


@pytest.fixture
def given_up(body):
    body.act = raising(GiveUp())
    receipt.later(1)
    run_due()
    body.act = write
    return QueuedCall.objects.given_up().get()


def test_a_given_up_call_is_kept_until_a_person_retries_it(given_up):
    assert (given_up.failure, run_after(days=400)) == ("django_idempotency.exceptions.GiveUp", 0)
    reconciliation.retry(given_up, note="Mended", by="ana")
    with pytest.raises(StateChanged):
        reconciliation.retry(given_up, note="Twice")
    run_due()
    assert_finished()
    entry = Reconciliation.objects.get()
    assert (entry.action, entry.operator, entry.key) == ("retried", "ana", "1")


def test_a_discard_needs_a_note_and_is_audited(given_up):
    with pytest.raises(ValueError, match="note"):
        reconciliation.discard(given_up, note=" ")
    reconciliation.discard(given_up, note="Cancelled")
    assert_finished(effects=0)
    assert Reconciliation.objects.get().action == "discarded"


def test_only_a_given_up_call_without_an_unresolved_record_is_discarded(body):
    body.act = raising(GiveUp())
    reservation.later(1)
    with pytest.raises(StateChanged, match="not given up"):
        reconciliation.discard(the_call(), note="Too soon")
    run_due()
    with pytest.raises(StateChanged, match="Settle its record"):
        reconciliation.discard(the_call(), note="Too soon")
    reconciliation.release(reservation.record(1), note="Checked")
    assert run_due() == 0
    reconciliation.discard(the_call(), note="Now")


@pytest.mark.parametrize("where", ["itself", "an inner call"])
def test_a_conflict_gives_up(body, where):
    two(1, "first")
    body.act = lambda: two(1, "second")
    two.later(1, "second") if where == "itself" else receipt.later(1)
    run_due()
    assert QueuedCall.objects.given_up().get().failure.endswith("Conflict")


def test_long_failure_gives_up_and_a_retry_starts_the_count_again(body):
    body.act = raising(TimeoutError())
    impatient.later(1)
    run_after(days=5)  # Waiting is not failing.
    run_after(minutes=9)
    assert not QueuedCall.objects.given_up()
    run_after(minutes=2)
    reconciliation.retry(QueuedCall.objects.given_up().get(), note="Try again")
    run_due()
    assert QueuedCall.objects.failing().count() == 1


def test_a_call_older_than_its_retention_does_not_run(body):
    brief_receipt(1)
    brief_receipt.later(1)
    run_after(hours=3)
    assert len(body.runs) == 1
    assert "retention" in QueuedCall.objects.given_up().get().failure


# Workers


def test_workers_share_the_calls(row_locks, body):
    for key in range(60):
        receipt.later(key)
    at_once(run_due, run_due, run_due)
    assert len(body.runs) == 60
    assert_finished(effects=60)


def test_a_call_costs_two_statements_beyond_its_functions():
    with CaptureQueriesContext(connection) as direct:
        receipt(0)
    for key in range(1, 11):
        receipt.later(key)
    with CaptureQueriesContext(connection) as queued:
        run_due()
    assert len(queued) == 10 * (len(direct) + 2) + 3


def test_a_database_that_is_down_holds_up_no_other(shards):
    def down(*args):
        raise OperationalError

    sharded.later(1, "other")
    with connections["default"].execute_wrapper(down), pytest.raises(OperationalError):
        functions.body.act = bool
        run_due()
    assert not QueuedCall.objects.using("other").exists()


def test_on_sigterm_a_single_pass_finishes_the_call_in_hand(body):
    body.act = lambda: os.kill(os.getpid(), signal.SIGTERM) or write()
    receipt.later(1)
    receipt.later(2)
    process = start_process(lambda: call_command("idempotency_worker", "--once"))
    process.join(PATIENCE)
    assert process.exitcode == 0
    assert Entry.objects.count() == 1
    assert the_call().attempts == 0


def test_a_backlog_of_one_function_does_not_come_before_anothers_call(body):
    for key in range(50):
        receipt.later(key)
    reservation.later("urgent")
    run_due()
    assert body.runs.index((("urgent",), {})) <= 20


@pytest.mark.parametrize(
    ("queues", "left"),
    [(["default"], {"hook"}), (["hooks"], {"plain"}), (["hooks", "default"], set()), ([], set())],
)
def test_a_worker_serves_only_its_queues(queues, left):
    receipt.later("plain")
    functions.hook.later("hook")
    call_command("idempotency_worker", "--once", *(f"--queue={name}" for name in queues))
    assert {call.key for call in QueuedCall.objects.all()} == left


def test_long_arguments_arrive_whole(body):
    receipt.later(1, "ã" * 100_000)
    run_due()
    assert body.runs == [((1, "ã" * 100_000), {})]
