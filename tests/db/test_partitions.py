"""The manual's recipe for a hash-partitioned table."""

from datetime import timedelta

import pytest
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.test.utils import CaptureQueriesContext

from django_idempotency import presets
from django_idempotency.maintenance import purge_expired
from django_idempotency.models import Record
from django_idempotency.testing import advance
from tests.app.models import Entry
from tests.support.api import OTHER_KEY, refusal, replayed
from tests.support.checkout import fail, resumable, write
from tests.support.concurrency import held_in_handler
from tests.support.manual import examples

pytestmark = pytest.mark.slow


def indexes():
    with connection.cursor() as cursor:
        return set(connection.introspection.get_constraints(cursor, Record._meta.db_table))


@pytest.fixture
def partition(postgresql):
    def apply():
        names, loader = {}, MigrationLoader(connection)
        exec(next(code for code in examples("docs/performance.md") if "PARTITION" in code), names)
        migration = names["Migration"]("partition", "app")
        with connection.schema_editor() as editor:
            migration.apply(loader.project_state(migration.dependencies), editor)

    yield apply
    with connection.schema_editor() as editor:
        editor.delete_model(Record)
        editor.create_model(Record)


def test_a_partitioned_table_keeps_every_promise(partition, serve, alice):
    handler, before = serve(policy=presets.RECEIPT), indexes()
    alice.post()
    partition()
    assert indexes() == before
    assert replayed(alice.post())

    with held_in_handler(handler, lambda: alice.post(key=OTHER_KEY)):
        assert refusal(alice.post(key=OTHER_KEY)) == (503, "in_progress")
    with CaptureQueriesContext(connection) as queries:
        assert replayed(alice.post(key=OTHER_KEY))
    with connection.cursor() as cursor:
        cursor.execute("EXPLAIN " + [q["sql"] for q in queries if "response_body" in q["sql"]][-1])
        assert str(cursor.fetchall()).count(" on django_idempotency_record_") <= 2

    attempt = resumable(lambda op: op.step("a", write, mode="receipt"), retention=timedelta(days=1))
    with pytest.raises(TimeoutError):
        attempt(lambda op: op.step("a", write, mode="receipt") and fail())
    attempt()
    assert Entry.objects.count() == 3

    # A row's place is the same in several partitions, and the purge names rows by their place.
    serve(policy=presets.RESERVATION)
    for number in range(100):
        alice.post(key=f"key-{number}")
    advance(timedelta(days=2))
    assert purge_expired(batch_size=7).deleted == 101
    assert Record.objects.count() == 2
