"""No page, command or request reads more of a large table than it shows."""

from datetime import timedelta
from io import StringIO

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


def explained(action):
    with transaction.atomic():
        with CaptureQueriesContext(connection) as queries:
            action()
        transaction.set_rollback(True)
    found = []
    for sql in [query["sql"] for query in queries if "idempotency_record" in query["sql"]][:6]:
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}")
            found += [(*scan, sql) for scan in scans(cursor.fetchone()[0][0]["Plan"])]
            transaction.set_rollback(True)
    return found


def test_everything_stays_on_an_index(postgresql, client, serve, alice):
    seed(RECORDS)
    client.force_login(User.objects.create_superuser("olga"))
    serve(mode="receipt")
    alice.post()
    states = ("attention", "indeterminate", "abandoned", "running", "completed", "expired", "all")
    pages = [
        *((RESERVATIONS, {"state": state}) for state in states),
        *((RECEIPTS, {"state": state}) for state in ("all", "hook_failed", "completed", "expired")),
        *(
            (address, {"q": term})
            for address in (RESERVATIONS, RECEIPTS)
            for term in (KEY, "req-1")
        ),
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
        found = explained(action)
        assert found
        assert [scan for scan in found if scan[0] == "Seq Scan" or scan[1] > RECORDS / 20] == []
