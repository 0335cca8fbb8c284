"""Re-encryption, erasure and the purge, each in a second process while this one serves requests."""

import os
import signal
import time
import tracemalloc
from io import StringIO
from statistics import median

from django.core.management import call_command
from django.db import connection, connections

from django_idempotency.maintenance import purge_expired
from django_idempotency.models import Record
from django_idempotency.reconciliation import erase_user
from tests.support.concurrency import fork

from .harness import set_encryption

SECONDS = 8


def reencrypt():
    set_encryption(True)
    call_command("idempotency_reencrypt", verbosity=0, stdout=StringIO())


def measure(table):
    """Only the purge runs to its end: the others rewrite rows, and a million take minutes."""
    table.use()
    user, expired = table.client.token.user, Record.objects.expired()
    figures = {}
    for name, job, limit, count_left in (
        ("Re-encryption", reencrypt, SECONDS, expired.filter(fingerprint__startswith="v1:").count),
        (
            "`erase_user`",
            lambda: erase_user(user, note="A benchmark.", names=[user.username]),
            SECONDS,
            expired.exclude(key="").count,
        ),
        ("Purge", purge_expired, 0, expired.count),
    ):
        before = count_left()
        taken, peak, times = beside_traffic(table, job, limit)
        done = before - count_left()
        assert done > 0, name
        figures |= {
            f"{name}: µs a record": f"{taken / done * 1e6:.0f}",
            f"{name}: peak Python memory, MB": f"{peak / 1e6:.1f}",
            f"{name}: median request meanwhile, ms": f"{median(times) * 1000:.2f}",
            f"{name}: slowest request, ms": f"{max(times) * 1000:.0f}",
        }
        if limit:  # Or the next job would pay for this one's dead rows.
            with connection.cursor() as cursor:
                cursor.execute(f"VACUUM {Record._meta.db_table}")
    return figures


def beside_traffic(table, job, limit):
    """The job's seconds and peak memory, and the seconds of each request. A limit of 0 is none."""

    def report(*args):
        results.put((time.perf_counter() - began, tracemalloc.get_traced_memory()[1]))
        os._exit(0)  # Without closing the connections that belong to the parent.

    def run():
        connections["default"] = table.connection.copy()
        signal.signal(signal.SIGALRM, report)
        signal.alarm(limit)
        tracemalloc.start()
        job()
        report()

    results, times, began = fork.SimpleQueue(), [], time.perf_counter()
    process = fork.Process(target=run)
    process.start()
    while process.is_alive():
        request, start = table.request("receipt"), time.perf_counter()
        request()
        times.append(time.perf_counter() - start)
    assert process.exitcode == 0
    return *results.get(), times
