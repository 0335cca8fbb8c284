"""No page, command or request reads more of a large table than it shows."""

from datetime import timedelta
from functools import partial
from io import StringIO

import pytest
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_idempotency import maintenance
from tests.support.api import KEY
from tests.support.console import RECEIPTS, RESERVATIONS
from tests.support.seed import seed

RECORDS = 60_000


def scans(plan):
    if plan.get("Relation Name") == "django_idempotency_record" and "Scan" in plan["Node Type"]:
        read = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
        yield plan["Node Type"], read
    for child in plan.get("Plans", ()):
        yield from scans(child)


def explained(action, statements):
    with transaction.atomic():
        with CaptureQueriesContext(connection) as queries:
            action()
        transaction.set_rollback(True)
    found = []
    ours = [query["sql"] for query in queries if "idempotency_record" in query["sql"]]
    for sql in ours[:statements]:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}")
            found += [(*scan, sql) for scan in scans(cursor.fetchone()[0][0]["Plan"])]
            transaction.set_rollback(True)
    return found


def assert_on_an_index(action, statements=6):
    found = explained(action, statements)
    assert found
    assert [scan for scan in found if scan[0] == "Seq Scan" or scan[1] > RECORDS / 20] == []


def test_everything_stays_on_an_index(postgresql, client, serve, alice):
    seed(RECORDS)
    client.force_login(User.objects.create_superuser("olga"))
    serve(mode="receipt")
    alice.post()
    states = ("attention", "indeterminate", "abandoned", "running", "completed", "expired", "all")
    pages = [
        *((RESERVATIONS, {"state": state}) for state in states),
        *((RECEIPTS, {"state": state}) for state in ("all", "hook_failed", "completed", "expired")),
        (RECEIPTS, {"state": "expired", "created_at__gte": timezone.now() - timedelta(days=7)}),
        (RECEIPTS, {"q": KEY}),
        (RECEIPTS, {"created_at__lt": timezone.now() - timedelta(days=20)}),
    ]
    actions = [
        *(lambda page=page: client.get(*page) for page in pages),
        lambda: call_command("idempotency_status", stdout=StringIO()),
        lambda: maintenance.purge_expired(batch_size=1000),
        lambda: alice.post(key="new"),
        alice.post,
    ]
    for action in actions:
        assert_on_an_index(action)


@pytest.mark.xfail(strict=True, reason="The table has no index on the caller and the path.")
def test_a_search_stays_on_an_index(postgresql, client):
    seed(RECORDS)
    client.force_login(User.objects.create_superuser("olga"))
    for address in (RESERVATIONS, RECEIPTS):
        for term in (KEY, "req-1", "alice", "/transfers/", "/nowhere/"):
            assert_on_an_index(partial(client.get, address, {"q": term}), statements=20)
