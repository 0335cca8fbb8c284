"""On MySQL and MariaDB, a duplicate does not sit in InnoDB's queue for a running receipt's row."""

from contextlib import closing
from unittest import mock

import pytest
from django.db import connection, connections
from rest_framework.response import Response

from tests.support.api import refusal, replayed
from tests.support.concurrency import at_once, held_in_handler

pytestmark = pytest.mark.usefixtures("atomic_requests")


@pytest.fixture(autouse=True)
def mysql():
    if connection.vendor != "mysql":
        pytest.skip("needs MySQL or MariaDB")


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
def test_a_duplicate_is_refused_and_other_keys_go_on(serve, alice, isolation):
    handler = serve(mode="receipt")
    options = connections.settings["default"]["OPTIONS"]
    with mock.patch.dict(options, isolation_level=isolation), held_in_handler(handler, alice.post):
        others = [lambda key=key: alice.post(key=key) for key in "abcdef"]
        first, second, *unrelated = at_once(alice.post, alice.post, *others)
    assert refusal(first) == refusal(second) == (503, "in_progress")
    assert [response.status_code for response in unrelated] == [201] * 6
    assert replayed(alice.post())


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
