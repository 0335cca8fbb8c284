"""Errors as each server and driver really report them: a 503 only if a retry may succeed."""

from contextlib import closing

import pytest
from django.db import connection, transaction
from rest_framework.response import Response

from tests.app.models import Entry
from tests.support.api import create, refusal, replayed
from tests.support.concurrency import PATIENCE, in_thread

READ_ONLY = {
    "postgresql": "SET default_transaction_read_only = on",
    "mysql": "SET SESSION TRANSACTION READ ONLY",
}


def execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


def test_a_database_made_read_only_by_a_failover_is_unavailable(mode, serve, alice):
    if connection.vendor not in READ_ONLY:
        pytest.skip("SQLite has no failover")
    handler = serve()
    with closing(connection):
        execute(READ_ONLY[connection.vendor])
        assert refusal(alice.post()) == (503, "unavailable")
    assert handler.runs == 0
    assert alice.post().status_code == 201


def test_a_row_lock_that_is_not_granted_can_be_retried(row_locks, serve, alice):
    def lock(request=None):
        return Response(Entry.objects.select_for_update(nowait=True).get(pk=entry.pk).amount)

    entry = Entry.objects.create()
    serve(lock, mode="receipt")
    with transaction.atomic():
        lock()
        assert refusal(in_thread(alice.post).result(PATIENCE)) == (503, "unavailable")
    retry = alice.post()
    assert (retry.status_code, replayed(retry)) == (200, False)


@pytest.mark.parametrize(
    ("condition", "status"),
    [
        ("serialization_failure", 503),
        ("deadlock_detected", 503),
        ("disk_full", 503),
        ("query_canceled", 503),
        ("read_only_sql_transaction", 503),
        # The drivers raise OperationalError for these too.
        ("program_limit_exceeded", 500),
        ("object_not_in_prerequisite_state", 500),
    ],
)
def test_postgresqls_error_code_decides(postgresql, serve, alice, condition, status):
    handler = serve(lambda request: execute(f"DO 'BEGIN RAISE {condition}; END'"), mode="receipt")
    assert alice.post().status_code == status
    handler.act = create
    assert alice.post().status_code == 201
