"""The same work against tables of different sizes, each in a database of its own."""

from functools import partial
from io import StringIO
from itertools import cycle

from django.core.management import call_command
from django.db import connection, connections
from django.test import RequestFactory
from django.urls import resolve
from django.utils import timezone

from django_idempotency.maintenance import purge_expired
from django_idempotency.models import Record
from tests.support.seed import seed

from .harness import Database, InProcessClient, interleaved_medians, new_key, print_table
from .upkeep import beside_requests

ADMIN = "/console/admin/django_idempotency"
PAGES = {
    "Admin: needs attention": f"{ADMIN}/reservation/",
    "Admin: all reservations": f"{ADMIN}/reservation/?state=all",
    "Admin: completed": f"{ADMIN}/reservation/?state=completed",
    "Admin: expired": f"{ADMIN}/reservation/?state=expired",
    "Admin: receipts": f"{ADMIN}/commandreceipt/",
    "Admin: failed hooks": f"{ADMIN}/commandreceipt/?state=hook_failed",
    "Admin: search by caller": f"{ADMIN}/commandreceipt/?q=alice",
    "Admin: search by path": f"{ADMIN}/commandreceipt/?q=/transfers/",
    "Admin: search that finds nothing": f"{ADMIN}/commandreceipt/?q=nobody",
}


def bytes_per_record():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_total_relation_size('django_idempotency_record') / count(*) "
            "FROM django_idempotency_record"
        )
        return cursor.fetchone()[0]


class Table(Database):
    def __init__(self, postgres, size):
        super().__init__(postgres, f"records_{size}")
        self.client = InProcessClient()
        # Made first, so that replays ask for the table's oldest rows.
        old_keys = [new_key() for _ in range(500)]
        for key in old_keys:
            self.client.post("receipt", key)
        self.old_keys = cycle(old_keys)
        seed(size)
        self.bytes_per_record = bytes_per_record()

    def request(self, view, *, replay=False):
        self.use()
        return partial(self.client.post, view, next(self.old_keys) if replay else new_key())

    def page(self, address=None):
        self.use()
        request = RequestFactory(HTTP_HOST="localhost").get(
            address or f"{ADMIN}/commandreceipt/?q={next(self.old_keys)}"
        )
        request.user = self.client.token.user
        return lambda: resolve(request.path).func(request).render()

    def status(self):
        self.use()
        return partial(call_command, "idempotency_status", stdout=StringIO())


def measure_purge(table):
    table.use()
    expired = Record.objects.expired().filter(expires_at__lte=timezone.now())  # More will expire.
    figures = beside_requests(table, "Purge", purge_expired, expired.count())
    assert not expired.exists()
    return figures


def measure_receipts(postgres, count):
    Database(postgres, "receipts")
    client = InProcessClient()
    for _ in range(count):
        client.post("receipt", new_key())
    row = [f"{count:,}", bytes_per_record()]
    print_table("Permanent receipts of real requests.", ["Receipts", "Bytes each"], [row])


def measure(postgres, sizes, rounds):
    original = connections["default"]
    measure_receipts(postgres, sizes[0])
    tables = {size: Table(postgres, size) for size in sizes}
    postgres.query("CHECKPOINT")

    def timed(jobs, rounds, batch):
        cases = {
            (label, size): partial(job, table)
            for label, job in jobs.items()
            for size, table in tables.items()
        }
        seconds = interleaved_medians(cases, rounds, batch)
        return [
            [f"{label}, ms", *(f"{seconds[label, size] * 1000:.2f}" for size in sizes)]
            for label in jobs
        ]

    requests = {
        "First request, `RECEIPT`": lambda table: table.request("receipt"),
        "First request, `RESERVATION`": lambda table: table.request("reservation"),
        "Replay": lambda table: table.request("receipt", replay=True),
    }
    pages = {label: partial(Table.page, address=address) for label, address in PAGES.items()}
    pages |= {"Admin: search by key": Table.page, "`idempotency_status`": Table.status}
    # Pages first, while the tables still hold the stated number of records.
    page_rows = timed(pages, max(rounds // 4, 3), batch=1)
    rows = timed(requests, rounds, batch=5) + page_rows
    rows.append(["Bytes a record, with indexes", *(t.bytes_per_record for t in tables.values())])
    heading = ["Stored records", *(f"{size:,}" for size in sizes)]
    print_table("As the table grows.", heading, rows)
    columns = [measure_purge(table) for table in tables.values()]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print_table("The purge.", heading, rows)
    connections["default"] = original
