import os
import signal
from contextlib import contextmanager
from unittest import mock

import pytest

from django_idempotency.models import QueuedCall, Reservation
from tests.support.servers import wait_until

from . import functions
from .functions import open_gate, process_of, reservation, started
from .worker import Worker, is_alive, wait_for_log, wait_for_start, wait_until_left

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("to_every_process", [False, True])
def test_sigterm_lets_the_call_in_hand_finish(to_every_process):
    reservation.later("in-hand", "wait")
    reservation.later("next")
    with Worker("--processes=1") as worker:
        wait_for_start("in-hand")
        for child in worker.children() if to_every_process else []:
            child.terminate()
        worker.process.terminate()
        wait_for_log("Stopping after 1 call(s)")
        open_gate()
        worker.wait_for_exit()
        assert worker.children() == []
    assert reservation.record("in-hand").state == "completed"
    assert list(QueuedCall.objects.due().values_list("key", "attempts")) == [("next", 0)]


def test_sigterm_in_a_backlog_leaves_no_call_taken():
    for key in range(1000):
        reservation.later(key)
    with Worker() as worker:
        wait_until(lambda: len(started()) > 100, "it to get going")
        worker.stop()
    assert QueuedCall.objects.due().filter(attempts=0).count() == 1000 - len(started())
    assert QueuedCall.objects.count() == 1000 - len(started())


def test_a_second_signal_ends_the_call_in_hand():
    reservation.later("in-hand", "wait")
    with Worker() as worker:
        wait_for_start("in-hand")
        worker.process.terminate()
        wait_for_log("A second signal")
        os.kill(worker.process.pid, signal.SIGINT)
        worker.wait_for_exit()
        assert not is_alive(process_of("in-hand"))
    assert "its worker was stopped" in QueuedCall.objects.get().failure
    assert Reservation.objects.abandoned().count() == 1


def test_children_outlive_a_killed_supervisor_only_by_the_call_in_hand():
    reservation.later("in-hand", "wait")
    with Worker() as worker:
        wait_for_start("in-hand")
        assert len(worker.children()) > 1
        worker.process.kill()
        wait_until(lambda: len(worker.children()) == 1, "the idle ones to exit", seconds=10)
        open_gate()
        wait_until(lambda: not worker.children(), "the last one to exit", seconds=10)
    assert reservation.record("in-hand").state == "completed"


def test_an_orphan_that_hangs_ends_itself_after_its_time_limit():
    functions.limited.later("hangs", "hang with a child")
    with Worker() as worker:
        wait_until(lambda: functions.lines("children"), "its child")
        assert worker.children()
        worker.process.kill()
        wait_until(lambda: not worker.children(), "the orphan to end", seconds=20)


def test_a_thread_that_a_call_has_left_holds_up_no_shutdown():
    reservation.later("k", "leave a thread")
    with Worker() as worker:
        wait_until_left()
        worker.stop()
        assert worker.children() == []


def test_a_machine_without_room_for_a_process_costs_no_call():
    @contextmanager
    def room_for_two():
        forks = iter([os.fork, os.fork])
        with mock.patch.object(os, "fork", lambda: next(forks, no_room)()):
            yield

    def no_room():
        raise BlockingIOError

    reservation.later("in-hand", "wait")
    with Worker(around=room_for_two):
        wait_for_log("could not start")
        open_gate()
        wait_until_left()
