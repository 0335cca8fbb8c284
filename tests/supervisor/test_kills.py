"""SIGKILL before each statement of a runner or a clerk, and on both sides of each commit."""

import os
import signal
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import count
from unittest import mock

import psutil
import pytest
from django.db import connection

from django_idempotency import current, once, reconciliation
from django_idempotency._worker.clerk import Clerk
from django_idempotency._worker.runner import Runner
from django_idempotency.models import QueuedCall, Record, Reservation
from django_idempotency.testing import advance
from tests.app.models import Entry
from tests.faults.kills import dying_at
from tests.support.servers import wait_until

from .functions import folder, lines, log
from .worker import Worker, is_alive

pytestmark = pytest.mark.slow


@once("killed.order", key=str, mode="receipt")
def order(key):
    Entry.objects.create()
    check_out.later(key)


@once("killed.check_out", key=str, mode="resumable")
def check_out(key):
    current().step("pay", log, "payments", key, mode="reservation")
    current().step("queue", mail.later, key, mode="receipt")


@once("killed.mail", key=str, mode="reservation")
def mail(key):
    log("mails", key)


def kill(victim, supervisor):
    """It strikes once, from the child that has reached the moment."""
    if lines("struck"):
        return
    parent = psutil.Process(supervisor)
    family = [child.pid for child in parent.children() if child.pid != os.getpid()]
    (folder() / "family").write_text(" ".join(map(str, [*family, os.getpid()])))
    log("struck", victim)
    victims = {
        "child": [os.getpid()],
        "supervisor": [supervisor],
        "all": [supervisor, *family, os.getpid()],
    }
    for pid in victims[victim]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@contextmanager
def striking(role, moment, victim):
    """Moments are counted through all of one child's messages. A mere poll has none."""
    moments = count()
    serve = role.__call__
    strike = partial(kill, victim, os.getpid())

    def serve_and_die(child, message):
        if role is Clerk and not (message.take or message.done):
            return serve(child, message)
        with dying_at(moment, moments=moments, die=strike):
            return serve(child, message)

    with mock.patch.object(role, "__call__", serve_and_die):
        yield


def settle_as_a_person_would(key):
    for record in Reservation.objects.indeterminate():
        has_happened = key in lines("payments" if record.step_name else "mails")
        if has_happened:
            reconciliation.complete(record, result=None, note="Found")
        else:
            reconciliation.release(record, worker_stopped=True, note="Not found")


def is_at_rest():
    return not QueuedCall.objects.due().exists() and not QueuedCall.objects.exclude(report_by=None)


def finish(key):
    for _ in range(4):
        if not QueuedCall.objects.exists():
            return
        advance(timedelta(minutes=6))
        settle_as_a_person_would(key)
        with Worker("--processes=1") as worker:
            wait_until(is_at_rest, "the worker to rest")
            worker.stop()


@pytest.mark.parametrize("victim", ["child", "supervisor", "all"])
@pytest.mark.parametrize("role", [Runner, Clerk])
def test_no_call_is_lost_and_no_reservation_runs_twice(postgresql, monkeypatch, role, victim):
    monkeypatch.setitem(connection.settings_dict, "CONN_MAX_AGE", None)
    for moment in count():
        key = str(moment)
        (folder() / "struck").unlink(missing_ok=True)
        order.later(key)
        with Worker("--processes=1", around=partial(striking, role, moment, victim)) as worker:
            wait_until(lambda: lines("struck") or not QueuedCall.objects.exists(), "the moment")
            if not lines("struck"):
                break
            if victim == "child":
                worker.stop()
            family = [int(pid) for pid in lines("family")[0].split()]
            wait_until(lambda: not any(map(is_alive, family)), "the children to end")  # noqa: B023
        finish(key)
        assert not QueuedCall.objects.exists(), moment
        assert lines("payments").count(key) == 1, moment
        assert lines("mails").count(key) == 1, moment
        assert Entry.objects.count() == moment + 1
        assert not Record.objects.filter(completed_at=None), moment
    assert moment > 12
    print(f"{moment} kills")
