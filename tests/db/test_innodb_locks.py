"""On MySQL and MariaDB, an attempt locks its own record alone, and no duplicate queues for it."""

from contextlib import closing
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
from django.db import connection, connections, transaction
from rest_framework.response import Response

from django_idempotency import current, once, reconciliation
from django_idempotency.models import Record, Reservation
from django_idempotency.testing import advance
from tests.support.api import refusal, replayed
from tests.support.checkout import fail
from tests.support.concurrency import PATIENCE, at_once, held_in_handler, in_thread

pytestmark = pytest.mark.usefixtures("atomic_requests")


@pytest.fixture(autouse=True)
def mysql():
    if connection.vendor != "mysql":
        pytest.skip("needs MySQL or MariaDB")


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()


@pytest.fixture(params=["read committed", "repeatable read"])
def isolation(request):
    """Of the connections that other threads open."""
    with mock.patch.dict(connections.settings["default"]["OPTIONS"], isolation_level=request.param):
        yield


def test_a_duplicate_is_refused_and_other_keys_go_on(serve, alice, isolation):
    with held_in_handler(serve(mode="receipt"), alice.post):
        others = [lambda key=key: alice.post(key=key) for key in "abcdef"]
        first, second, *unrelated = at_once(alice.post, alice.post, *others)
    assert refusal(first) == refusal(second) == (503, "in_progress")
    assert [response.status_code for response in unrelated] == [201] * 6
    assert replayed(alice.post())


@once("innodb-receipt", key=lambda key: key, mode="receipt", retention=timedelta(hours=1))
def receipt(key):
    return key


def another_key_before_the_commit_of(write):
    def hold_open():
        with transaction.atomic():
            write()
            return in_thread(receipt, "another").result(PATIENCE)

    return in_thread(hold_open).result(PATIENCE)


@pytest.mark.parametrize("replaces_expired", [False, True])
def test_other_keys_go_on_before_a_written_receipt_commits(isolation, replaces_expired):
    if replaces_expired:
        receipt("first")
        advance(timedelta(hours=2))
    assert another_key_before_the_commit_of(lambda: receipt("first")) == "another"


@pytest.mark.parametrize(
    "decide", [reconciliation.release, partial(reconciliation.complete, status=201, body={})]
)
def test_other_keys_go_on_before_a_decision_commits(isolation, make_stuck, decide):
    make_stuck()
    stuck = Reservation.objects.get()
    assert another_key_before_the_commit_of(lambda: decide(stuck, note="Checked.")) == "another"


@pytest.mark.parametrize("mode", ["receipt", "reservation", "resumable"])
def test_an_attempts_writes_can_use_only_the_primary_key(mode):
    def explain(execute, sql, params, many, context):
        if sql.startswith(("UPDATE", "DELETE")) and "`key_digest` =" in sql:
            with connection.cursor() as cursor:
                cursor.execute(f"EXPLAIN {sql}", params)
                columns = [column[0] for column in cursor.description]
                indexes.append(cursor.fetchone()[columns.index("possible_keys")])
        return execute(sql, params, many, context)

    def work(ending):
        current().note(begun=True)
        return ending()

    @once("pay", key=lambda key, _: key, fingerprint=lambda *_: None, mode=mode)
    def pay(key, ending):
        if mode == "resumable":
            return current().step("work", lambda: work(ending), mode="resumable")
        return work(ending)

    indexes = []
    with connection.execute_wrapper(explain):
        pay("released", lambda: current().mark_no_effect() if mode != "resumable" else None)
        with pytest.raises(TimeoutError):
            pay("failed", fail)
        pay("failed" if mode == "resumable" else "completed", dict)
        Record.objects.filter(operation_id=None).update(expires_at="2000-01-01T00:00Z")
        pay("released", dict)
    assert set(indexes) == {"PRIMARY"}


def test_a_duplicate_never_queues_for_the_lock(serve, alice):
    if connection.mysql_is_mariadb:
        pytest.skip("MariaDB counts a wait of no time as a wait")
    with held_in_handler(serve(mode="receipt"), alice.post):
        waits = ask("SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_waits'")
        assert refusal(alice.post()) == (503, "in_progress")
        assert ask("SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_waits'") == waits


def test_the_sessions_own_time_out_is_kept(mode, serve, alice):
    serve(lambda request: Response(ask("SELECT @@innodb_lock_wait_timeout")))
    with closing(connection):
        ask("SET innodb_lock_wait_timeout = 17")
        assert alice.post().json() == [17]
        assert replayed(alice.post())
        assert ask("SELECT @@innodb_lock_wait_timeout") == (17,)
