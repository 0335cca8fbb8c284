"""No page, command or request reads more of a large table than it shows."""

from datetime import timedelta
from functools import partial
from io import StringIO
from itertools import product

import pytest
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_idempotency import maintenance
from django_idempotency._calls.lanes import due_lanes
from django_idempotency.admin import _lists
from django_idempotency.models import QueuedCall, Reservation
from tests.later.functions import receipt
from tests.support.api import KEY
from tests.support.console import RECEIPTS, RESERVATIONS, listed
from tests.support.seed import seed

RECORDS = 60_000
CALLS = "django_idempotency_queuedcall"
COPIES_OF_A_CALL = f"""
INSERT INTO {CALLS} SELECT copy.*
FROM {CALLS} call,
    generate_series(1, %s) n,
    jsonb_populate_record(call, jsonb_build_object('id', md5(n::text))) copy
"""


def scans(plan, table):
    if plan.get("Relation Name") == table and "Scan" in plan["Node Type"]:
        read = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
        yield plan["Node Type"], read
    for child in plan.get("Plans", ()):
        yield from scans(child, table)


def explained(action, statements, table):
    with transaction.atomic():
        with CaptureQueriesContext(connection) as queries:
            action()
        transaction.set_rollback(True)
    found = []
    sent = [sql for query in queries for sql in query["sql"].split(";\n")]
    ours = [sql for sql in sent if table in sql]
    for sql in ours[:statements]:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}")
            found += [(*scan, sql) for scan in scans(cursor.fetchone()[0][0]["Plan"], table)]
            transaction.set_rollback(True)
    return found


def assert_on_an_index(action, statements=6, table="django_idempotency_record"):
    found = explained(action, statements, table)
    assert found
    assert [scan for scan in found if scan[0] == "Seq Scan" or scan[1] > RECORDS / 20] == []


@pytest.mark.slow
def test_everything_stays_on_an_index(postgresql, client, serve, alice):
    seed(RECORDS, every_kind=True)
    client.force_login(User.objects.create_superuser("olga"))
    serve(mode="receipt")
    alice.post()
    states = (
        "attention",
        "indeterminate",
        "abandoned",
        "interrupted",
        "running",
        "completed",
        "expired",
        "all",
    )
    pages = [
        *((RESERVATIONS, {"state": state}) for state in states),
        *((RECEIPTS, {"state": state}) for state in ("all", "hook_failed", "completed", "expired")),
        (RECEIPTS, {"state": "expired", "created_at__gte": timezone.now() - timedelta(days=7)}),
        (RECEIPTS, {"q": KEY}),
        (RECEIPTS, {"created_at__lt": timezone.now() - timedelta(days=20)}),
    ]
    for page in pages:
        assert_on_an_index(partial(client.get, *page), statements=None)
    actions = [
        lambda: call_command("idempotency_status", stdout=StringIO()),
        lambda: maintenance.purge_expired(batch_size=1000),
        lambda: alice.post(key="new"),
        alice.post,
    ]
    for action in actions:
        assert_on_an_index(action)


@pytest.mark.slow
def test_a_search_stays_on_an_index(postgresql, client, monkeypatch):
    seed(RECORDS, every_kind=True)
    oldest = Reservation.objects.filter(method="POST").earliest("created_at")
    client.force_login(User.objects.create_superuser("olga"))
    terms = (oldest.key, KEY, "alice", "/nowhere/", "invoice.apply")
    # With many matches in a long stretch, the planner hopes to meet one early in the table.
    for stretch, address, term in product((300, 2500), (RESERVATIONS, RECEIPTS), terms):
        monkeypatch.setattr(_lists, "STRETCH", stretch)
        assert_on_an_index(partial(client.get, address, {"q": term}), statements=None)
    assert listed(client, q=oldest.key) == [oldest.key]


@pytest.mark.slow
def test_a_poll_skips_a_backlog_that_came_after_the_table_was_found_empty(postgresql):
    def queue(count):
        receipt.later("k")
        cursor.execute(COPIES_OF_A_CALL, [count])

    with connection.cursor() as cursor:
        queue(3000)
        cursor.execute(f"ANALYZE {CALLS}")
        QueuedCall.objects.all().delete()
        cursor.execute(f"VACUUM (ANALYZE, TRUNCATE OFF) {CALLS}")
        queue(10_000)
    assert_on_an_index(partial(due_lanes, "default", ""), table=CALLS)


def test_a_search_for_an_id_stays_on_the_indexes_of_ids_without_statistics(make_stuck, client):
    if connection.vendor != "sqlite":
        pytest.skip("The other databases keep statistics by themselves.")
    stuck = make_stuck("order-17")
    client.force_login(User.objects.create_superuser("olga"))
    for term in (stuck.key, stuck.command_id, stuck.request_id):
        with CaptureQueriesContext(connection) as queries:
            assert listed(client, q=term) == [stuck.key]
        for sql in [each["sql"] for each in queries if "django_idempotency_" in each["sql"]]:
            with connection.cursor() as cursor:
                plan = str(cursor.execute(f"EXPLAIN QUERY PLAN {sql}").fetchall())
            assert ("SCAN" in plan, "idempotency_lists" in plan) == (False, False), (plan, sql)
