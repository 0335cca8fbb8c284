import threading
import time
from collections import Counter
from datetime import timedelta

import pytest
from django.db import connection, connections
from django.test.utils import CaptureQueriesContext
from rest_framework.response import Response

from django_idempotency import maintenance, presets, reconciliation, scopes
from django_idempotency.models import Reconciliation, Record, Reservation
from tests.app.models import Entry
from tests.support.api import create, let_time_pass, refusal, replayed, write_then
from tests.support.concurrency import (
    PATIENCE,
    at_once,
    fork,
    held_in_handler,
    in_thread,
    start_process,
)

A_WHILE = timedelta(seconds=PATIENCE)


def send_32_duplicates(serve, caller):
    """From four processes. Gives the handler's runs and the statuses."""
    runs, barrier, statuses = fork.Value("i"), fork.Barrier(32), fork.SimpleQueue()

    def act(request):
        with runs.get_lock():
            runs.value += 1
        return create(request)

    def send():
        connection.ensure_connection()
        barrier.wait(PATIENCE)
        statuses.put(caller.post().status_code)

    serve(act)
    processes = [start_process(lambda: at_once(*[send] * 8)) for _ in range(4)]
    for process in processes:
        process.join(PATIENCE)
        assert process.exitcode == 0
    return runs.value, Counter(statuses.get() for _ in range(32))


def test_32_simultaneous_duplicates_run_once(mode, atomic_requests, serve, alice):
    runs, statuses = send_32_duplicates(serve, alice)
    assert (runs, Entry.objects.count()) == (1, 1)
    assert {201} <= set(statuses) <= {201, 503}


@pytest.mark.any_database  # So that it runs on SQLite, and only there.
def test_sqlite_needs_no_options_to_be_safe(mode, serve, alice, monkeypatch):
    monkeypatch.delitem(connections.settings["default"]["OPTIONS"], "transaction_mode")
    runs, statuses = send_32_duplicates(serve, alice)
    assert (runs, Entry.objects.count()) == (1, 1)
    assert {201} <= set(statuses) <= {201, 503}


def test_an_expired_key_that_is_being_reused_is_in_progress(side_by_side, serve, alice):
    handler = serve()
    alice.post()
    let_time_pass(days=2)
    with held_in_handler(handler, alice.post):
        assert refusal(alice.post()) == (503, "in_progress")
        assert maintenance.purge_expired().deleted == 0
    assert replayed(alice.post())


@pytest.fixture
def wait_for_waiters(monkeypatch):
    """Blocks until that many threads have paused to wait for a key."""
    waiters, changed, sleep = set(), threading.Condition(), time.sleep

    def pause(seconds):
        with changed:
            waiters.add(threading.current_thread())
            changed.notify_all()
        sleep(seconds)

    def wait_for(count):
        with changed:
            assert changed.wait_for(lambda: len(waiters) >= count, PATIENCE)

    monkeypatch.setattr(time, "sleep", pause)
    return wait_for


def test_waiting_duplicates_all_get_the_one_result(side_by_side, serve, alice, wait_for_waiters):
    handler = serve(wait=A_WHILE)
    with held_in_handler(handler, alice.post) as first:
        waiters = [in_thread(alice.post) for _ in range(5)]
        wait_for_waiters(5)
    assert {waiter.result(PATIENCE).content for waiter in waiters} == {first.result().content}
    assert handler.runs == 1


def test_if_the_first_fails_exactly_one_waiter_runs(
    row_locks, atomic_requests, serve, alice, wait_for_waiters
):
    handler = serve(policy=presets.MUCANDA, scope=scopes.per_user)
    with held_in_handler(handler, alice.post, then=write_then(KeyError())):
        waiters = [in_thread(alice.post) for _ in range(5)]
        wait_for_waiters(5)
    responses = [waiter.result(PATIENCE) for waiter in waiters]
    assert [response.json() for response in responses] == [{"id": Entry.objects.get().pk}] * 5
    assert sum("Idempotency-Replayed" in response for response in responses) == 4
    assert handler.runs == 2


def test_simultaneous_waiters_agree_on_every_database(atomic_requests, serve, alice):
    handler = serve(policy=presets.MUCANDA, scope=scopes.per_user)
    responses = at_once(*[alice.post] * 8)
    assert [response.json() for response in responses] == [{"id": Entry.objects.get().pk}] * 8
    assert handler.runs == 1


def test_a_waiter_asks_seldom_and_gives_up_on_time(side_by_side, serve, alice, monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    handler, clock = serve(wait=timedelta(seconds=30)), Clock()
    with held_in_handler(handler, alice.post), CaptureQueriesContext(connection) as queries:
        monkeypatch.setattr(time, "monotonic", clock.monotonic)
        monkeypatch.setattr(time, "sleep", clock.sleep)
        assert refusal(alice.post()) == (503, "in_progress")
    assert clock.now == pytest.approx(30)
    assert sum("idempotency_record" in query["sql"] for query in queries) <= 30 * 16


def test_waiting_leaves_the_handlers_time_outs_alone(
    row_locks, atomic_requests, serve, alice, wait_for_waiters
):
    def time_outs(request=None):
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT current_setting('lock_timeout'), current_setting('statement_timeout')"
                if connection.vendor == "postgresql"
                else "SELECT @@innodb_lock_wait_timeout, @@lock_wait_timeout"
            )
            return Response(list(cursor.fetchone()))

    configured = time_outs().data
    handler = serve(time_outs, mode="receipt", wait=A_WHILE)
    with held_in_handler(handler, alice.post, then=write_then(KeyError())):
        waiter = in_thread(alice.post)
        wait_for_waiters(1)
    assert waiter.result(PATIENCE).json() == configured


@pytest.fixture
def reservations_side_by_side(request, atomic_requests):
    if atomic_requests:
        request.getfixturevalue("row_locks")


def test_a_late_worker_may_complete_its_own_reservation(reservations_side_by_side, serve, alice):
    with held_in_handler(serve(), alice.post):
        let_time_pass(minutes=6)
        assert refusal(alice.post()) == (503, "indeterminate")
    assert replayed(alice.post())
    assert not Reconciliation.objects.exists()


def late_success(request):
    request.idempotency.note(late=True)
    return Response({"late": True}, status=201)


def late_no_effect(request):
    request.idempotency.mark_no_effect()
    return Response(status=400)


@pytest.mark.parametrize(
    ("ending", "audited"),
    [
        (late_success, (201, "", {"late": True})),
        (write_then(KeyError()), (None, "KeyError", {})),
        (late_no_effect, (400, "mark_no_effect()", {})),
    ],
)
@pytest.mark.parametrize("reconciled_as", ["released", "completed"])
def test_a_stale_owner_overwrites_nothing(
    reservations_side_by_side, serve, alice, ending, audited, reconciled_as
):
    with held_in_handler(serve(), alice.post, then=ending):
        let_time_pass(minutes=6)
        stalled = Reservation.objects.get()
        if reconciled_as == "released":
            reconciliation.release(stalled, note="gone", worker_stopped=True)
        else:
            reconciliation.complete(stalled, status=201, body={"id": 0}, note="paid")
        second = alice.post()
        record = Record.objects.values().get()
    assert Record.objects.values().get() == record
    assert alice.post().content == second.content
    late = Reconciliation.objects.get(action="late_result")
    assert (late.response_status, late.failure, late.notes) == audited
    assert late.command_id == stalled.command_id


def test_a_stale_owner_leaves_a_running_successor_alone(reservations_side_by_side, serve, alice):
    handler = serve()
    first = held_in_handler(handler, alice.post, then=late_success)
    first.__enter__()
    let_time_pass(minutes=6)
    reconciliation.release(Reservation.objects.get(), note="gone", worker_stopped=True)
    with held_in_handler(handler, alice.post) as second:
        first.__exit__(None, None, None)
        assert Reservation.objects.running().get().notes == {}
    assert alice.post().content == second.result().content


@pytest.mark.parametrize("erased", ["before", "after"])
def test_erasing_covers_a_late_result(serve, alice, erased):
    def erase():
        reconciliation.erase_response(Reservation.objects.get(), note="privacy request")

    with held_in_handler(serve(), alice.post, then=late_success):
        let_time_pass(minutes=6)
        reconciliation.complete(Reservation.objects.get(), status=201, body={}, note="paid")
        if erased == "before":
            erase()
    if erased == "after":
        assert bytes(Reconciliation.objects.get(action="late_result").response_body)
        erase()
    late = Reconciliation.objects.get(action="late_result")
    assert (late.response_body, late.response_headers, late.notes) == (None, "", {})


def test_of_two_operators_one_wins(make_stuck):
    def attempt(settle, **arguments):
        try:
            return settle(stuck, note="checked", **arguments) or "won"
        except reconciliation.StateChanged:
            return "told"

    for round_number in range(5):
        stuck = make_stuck(f"key-{round_number}")
        results = at_once(
            lambda: attempt(reconciliation.release),
            lambda: attempt(reconciliation.complete, status=201),
        )
        assert sorted(results) == ["told", "won"]
        assert Reconciliation.objects.filter(key=stuck.key).count() == 1
