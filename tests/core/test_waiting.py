"""What a waiting duplicate holds meanwhile, and what it waits through."""

import threading
import time
from concurrent.futures import as_completed
from contextlib import contextmanager
from datetime import timedelta
from itertools import islice
from unittest import mock

import pytest
from django.db import connection, connections
from rest_framework.permissions import BasePermission
from rest_framework.response import Response

from tests.support.api import OTHER_KEY, refusal, replayed, write_then
from tests.support.concurrency import PATIENCE, held_in_handler, in_thread

A_WHILE = timedelta(seconds=PATIENCE)
MOST_WAITERS = 32


@contextmanager
def database_options(**options):
    connection.close()
    with mock.patch.dict(connections.settings["default"], OPTIONS=options, CONN_MAX_AGE=0):
        try:
            yield
        finally:
            connection.close()
            connection.close_pool()


@pytest.fixture
def pool_of_four(postgresql):
    pytest.importorskip("psycopg_pool")
    if connection.Database.__name__ != "psycopg":
        pytest.skip("Django's pool needs psycopg 3")
    with database_options(pool={"min_size": 4, "max_size": 4, "timeout": 10}):
        yield


class Sleepers:
    """Keeps waiting duplicates asleep until they are woken."""

    def __init__(self):
        self.asleep, self.woken = threading.Semaphore(0), threading.Event()

    def sleep(self, seconds):
        self.asleep.release()
        assert self.woken.wait(PATIENCE)

    def wait_for(self, count):
        assert all(self.asleep.acquire(timeout=15) for _ in range(count))


@pytest.fixture
def sleepers(monkeypatch):
    sleepers = Sleepers()
    monkeypatch.setattr(time, "sleep", sleepers.sleep)
    yield sleepers
    sleepers.woken.set()


def test_fifty_duplicates_leave_the_pool_to_others(
    mode, atomic_requests, serve, alice, pool_of_four, sleepers
):
    waiting = 2  # Each keeps its connection, so half the pool may wait.
    handler = serve(wait=A_WHILE)
    connection.close()
    with held_in_handler(handler, alice.post):
        duplicates = [in_thread(alice.post) for _ in range(50)]
        sleepers.wait_for(waiting)
        refused = set(islice(as_completed(duplicates, PATIENCE), 50 - waiting))
        assert {refusal(each.result()) for each in refused} == {(503, "in_progress")}
        assert in_thread(alice.post, key=OTHER_KEY).result(PATIENCE).status_code == 201
    sleepers.woken.set()
    assert all(replayed(each.result(PATIENCE)) for each in set(duplicates) - refused)
    assert handler.runs == 2


def test_the_limit_on_waiters_is_for_all_keys(serve, alice, sleepers):
    handler = serve(wait=A_WHILE)
    with held_in_handler(handler, alice.post):
        waiters = [in_thread(alice.post) for _ in range(MOST_WAITERS)]
        sleepers.wait_for(MOST_WAITERS)
        assert refusal(in_thread(alice.post).result(15)) == (503, "in_progress")
        with held_in_handler(handler, lambda: alice.post(key=OTHER_KEY)):
            assert refusal(in_thread(alice.post, key=OTHER_KEY).result(15)) == (503, "in_progress")
    sleepers.woken.set()
    assert all(replayed(waiter.result(PATIENCE)) for waiter in waiters)


def test_a_waiter_that_gives_up_makes_room_for_another(serve, alice, monkeypatch):
    pauses = []
    handler = serve(wait=timedelta(days=1))

    def interrupted(seconds):
        pauses.append(seconds)
        raise TimeoutError

    with held_in_handler(handler, alice.post):
        monkeypatch.setattr(time, "sleep", interrupted)
        for _ in range(MOST_WAITERS + 1):
            alice.post()
    assert len(pauses) == MOST_WAITERS + 1


def test_a_waiter_keeps_what_was_set_on_its_session(serve, alice, pool_of_four, sleepers):
    class Tenant(BasePermission):
        def has_permission(self, request, view):
            return connection.cursor().execute("SET search_path = public, " + request.headers["T"])

    def search_path(request):
        return Response(connection.cursor().execute("SHOW search_path").fetchone())

    handler = serve(
        search_path, mode="receipt", wait=A_WHILE, view={"permission_classes": [Tenant]}
    )
    connection.close()
    with held_in_handler(
        handler, lambda: alice.post(headers={"T": "a"}), then=write_then(KeyError())
    ):
        waiter = in_thread(alice.post, headers={"T": "b"})
        sleepers.wait_for(1)
    sleepers.woken.set()
    assert waiter.result(PATIENCE).json() == ["public, b"]


@pytest.mark.parametrize("isolation", [r"repeatable\ read", "serializable"])
def test_a_reservation_waits_through_a_serialisation_failure(
    postgresql, atomic_requests, serve, alice, isolation
):
    """The first claim commits after the duplicate's claim has taken its snapshot."""

    def stall_claim(execute, sql, *args):
        if "INSERT" in sql and not stalled:
            stalled.append(True)
            sql = sql.replace("WHERE", "WHERE pg_advisory_xact_lock(1) IS NOT NULL AND", 1)
        return execute(sql, *args)

    def duplicate():
        with connection.execute_wrapper(stall_claim):
            return alice.post()

    stalled = []
    handler = serve(wait=A_WHILE)
    with (
        database_options(options=f"-c default_transaction_isolation={isolation}"),
        connection.cursor() as cursor,
    ):
        cursor.execute("SELECT pg_advisory_lock(1)")
        waiter = in_thread(duplicate)
        while not (cursor.rowcount == 2 or waiter.done()):
            cursor.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND objid = 1")
        assert alice.post().status_code == 201
        cursor.execute("SELECT pg_advisory_unlock(1)")
        assert replayed(waiter.result(PATIENCE))
    assert handler.runs == 1
