"""One call cannot harm another, on real processes."""

import multiprocessing
import os
import signal
from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.db import connection, connections

from django_idempotency._clock import UtcNow
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Reservation
from django_idempotency.testing import advance
from tests.app.models import Entry
from tests.later.test_alert import alarm
from tests.support.servers import wait_until

from . import functions
from .functions import (
    BY_MODE,
    WITH_SHORT_LEASE,
    lines,
    open_gate,
    other,
    process_of,
    receipt,
    reservation,
    resumable,
    started,
)
from .worker import Worker, failed_call, is_alive, wait_for_log, wait_for_start, wait_until_left

pytestmark = pytest.mark.slow

DEATHS = {
    "exit": "SystemExit",
    "be cancelled": "asyncio.exceptions.CancelledError",
    "exit hard": "its process exited with status 3",
    "be killed": "its process was killed by SIGKILL",
}


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_it_runs_a_backlog_and_outlives_a_death(start_method):
    reservation.later("doomed", "be killed")
    for key in range(100):
        receipt.later(key, "write")
    with Worker("--processes=2", start_method=start_method) as worker:
        wait_until_left("doomed")
        assert failed_call().failure == DEATHS["be killed"]
        worker.stop()
    assert Entry.objects.count() == len(started()) - 1 == 100


def test_each_call_starts_clean(settings):
    for key in "ab":
        receipt.later(key, "soil")
    with Worker("--processes=1"):
        wait_until_left()
    assert process_of("a") == process_of("b")
    assert lines("seen") == [str([settings.LANGUAGE_CODE, settings.TIME_ZONE, None])] * 2


@pytest.mark.parametrize(("age", "is_kept"), [(0, False), (None, True)])
@pytest.mark.parametrize("option", ["--processes=1", "--once"])
def test_connections_follow_their_age(monkeypatch, age, is_kept, option):
    monkeypatch.setitem(connections["other"].settings_dict, "CONN_MAX_AGE", age)
    for key in "ab":
        receipt.later(key, "note connection")
    with Worker(option):
        wait_until_left()
    assert lines("connected") == ["False", str(is_kept)]


def test_an_open_transaction_fails_only_its_own_call(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "CONN_MAX_AGE", None)
    reservation.later("careless", "begin")
    for key in range(5):
        reservation.later(key)
    with Worker("--processes=1"):
        wait_until_left("careless")
    assert failed_call().failure.endswith("TransactionManagementError")
    assert Reservation.objects.filter(state="completed").count() == 5


@pytest.mark.parametrize("act", DEATHS)
def test_a_call_that_dies_says_how_and_ends_its_record_at_once(mode, act):
    BY_MODE[mode].later("doomed", act)
    other.later("other")
    with Worker():
        call = failed_call()
        wait_until_left("doomed")
        wait_for_log(f"failed: {DEATHS[act]}")
    assert call.failure == DEATHS[act]
    assert timedelta(seconds=4) < call.due_at - call.failed_at <= timedelta(seconds=6)
    records = Reservation.objects.with_phase().filter(key="doomed")
    phases = {"receipt": [], "reservation": ["abandoned"], "resumable": ["interrupted"]}
    assert [record.phase for record in records] == phases[mode]
    assert not records.exclude(failure="")


def test_a_step_that_dies_blocks_its_operation_at_once():
    resumable.later("doomed", "wait in a step")
    with Worker():
        wait_until(Reservation.objects.filter(step_name="pay").exists, "the step")
        os.kill(process_of("doomed"), signal.SIGKILL)
        failed_call()
    assert Reservation.objects.abandoned().get().step_name == "pay"
    assert Reservation.objects.with_phase().get(key="doomed").phase == "blocked"


def test_a_call_that_always_dies_is_given_up():
    functions.impatient.later("doomed", "be killed")
    with Worker():
        failed_call()
        advance(timedelta(minutes=11))
        wait_until(QueuedCall.objects.given_up().exists, "it to be given up")
    assert started() == ["doomed"] * 2
    assert alarm() == {"given_up_calls": 1}


def test_a_call_that_hangs_is_killed_with_its_children():
    functions.limited.later("hangs", "hang with a child")
    with Worker():
        assert "time_limit" in failed_call().failure
        wait_until(lambda: not is_alive(int(lines("children")[0])), "its child to end", seconds=10)
        assert not is_alive(process_of("hangs"))
    assert Reservation.objects.abandoned().count() == 1


def test_a_slow_call_is_running_for_as_long_as_it_lives(mode, side_by_side_calls):
    act = "wait in a step" if mode == "resumable" else "wait"
    WITH_SHORT_LEASE[mode].later("slow", act)
    long_ago = QueuedCall.objects.filter(tried_at__lt=UtcNow() - timedelta(seconds=2.5))
    with Worker(), Worker():
        wait_for_start("slow")
        first_hold = QueuedCall.objects.get().due_at
        wait_until(long_ago.exists, "its lease to pass twice")
        assert QueuedCall.objects.with_phase().get().phase == "running"
        assert QueuedCall.objects.get().due_at > first_hold
        assert Reservation.objects.running().count() == Reservation.objects.count()
        assert run_due() == 0
        open_gate()
        wait_until_left()
    assert started() == ["slow"]


@pytest.fixture
def side_by_side_calls(request, mode):
    if mode == "receipt":
        request.getfixturevalue("row_locks")


@pytest.mark.parametrize("processes", [1, 4])
def test_calls_that_hang_hold_up_no_other_function(processes):
    for key in range(50):
        reservation.later(key, "wait")
    with Worker(f"--processes={processes}"):
        wait_until(lambda: len(started()) == processes, "every process to hang")
        for key in "abc":
            other.later(key)
        wait_for_start(*"abc")
        assert len(started()) == processes + 3


def test_nor_do_two_functions_that_hang():
    for key in range(20):
        reservation.later(key, "wait")
        resumable.later(f"r{key}", "wait")
    with Worker("--processes=4"):
        wait_until(lambda: len(started()) >= 4, "every process to hang")
        other.later("urgent")
        wait_for_start("urgent")


def test_a_backlog_holds_up_no_other_function():
    for key in range(600):
        receipt.later(key)
    other.later("urgent")
    with Worker():
        wait_for_start("urgent")
    assert started().index("urgent") < 50


def test_calls_that_were_taken_ahead_are_given_back_to_other_workers():
    for key in range(100):
        reservation.later(key)
    for key in range(30):
        reservation.later(f"slow{key}", "wait")
    untouched = QueuedCall.objects.due().filter(attempts=0)
    with Worker("--processes=2"):
        wait_until(lambda: len(started()) == 102, "both processes to hang")
        wait_until(lambda: untouched.count() == 28, "the rest to be given back", seconds=10)


@pytest.mark.parametrize("arguments", [[], ["--once"]])
def test_a_call_may_use_multiprocessing(arguments):
    reservation.later("k", "use multiprocessing")
    with Worker(*arguments, around=as_no_daemon):
        wait_until_left()
    assert reservation("k", "use multiprocessing") == 1


@contextmanager
def as_no_daemon():
    multiprocessing.current_process().daemon = False
    yield


def test_a_failure_is_logged_with_its_traceback():
    receipt.later("k", "raise")
    with Worker():
        wait_for_log("ValueError: No such PaymentMethod")
    assert "No such PaymentMethod" in failed_call().failure_details


def test_it_serves_every_shard(settings):
    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    for database in settings.IDEMPOTENCY_DATABASES:
        functions.sharded.later(database, "be killed", database)
    with Worker():
        for database in settings.IDEMPOTENCY_DATABASES:
            wait_until(Reservation.objects.using(database).abandoned().exists, "its death")
