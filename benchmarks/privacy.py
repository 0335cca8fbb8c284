"""Re-encrypting a table and erasing a user from it, while another process serves requests."""

import os
import resource
import secrets
import time
from functools import partial
from io import StringIO
from itertools import cycle
from statistics import median

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connections
from django.test import override_settings

from django_idempotency.models import FINISHED, Record
from django_idempotency.reconciliation import erase_user
from tests.support.concurrency import fork

from .growth import Table
from .harness import print_table


def beside_requests(table, label, job):
    def run():
        connections["default"] = table.connection.copy()
        before, start = peak_memory(), time.perf_counter()
        job()
        results.put((time.perf_counter() - start, peak_memory() - before))
        os._exit(0)  # Without closing the connections that belong to the parent.

    results, times, is_replay = fork.SimpleQueue(), [], cycle((False, True))
    process = fork.Process(target=run, daemon=True)
    process.start()
    while not times or process.is_alive():
        request, start = table.request("receipt", replay=next(is_replay)), time.perf_counter()
        request()
        times.append(time.perf_counter() - start)
        time.sleep(0.01)  # Leaves the two cores to the job and to its database.
    assert process.exitcode == 0
    seconds, growth = results.get()
    return {
        f"{label}, s": f"{seconds:.1f}",
        f"{label}: growth of the process, MB": f"{growth:.0f}",
        f"{label}: requests served meanwhile": len(times),
        f"{label}: their median, ms": f"{median(times) * 1000:.2f}",
        f"{label}: the slowest, ms": f"{max(times) * 1000:.0f}",
    }


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_table(table):
    user = User.objects.create(username="erased")
    finished = Record.objects.filter(state__in=FINISHED)
    # The seeded keys are random UUIDs, so this is one record in sixteen.
    theirs = finished.filter(key__startswith="0", caller_id=None)
    owned = theirs.update(caller_id=f"user:{user.pk}")
    with override_settings(IDEMPOTENCY_ENCRYPTION_KEYS=[secrets.token_urlsafe(32)]):
        reencrypt = partial(call_command, "idempotency_reencrypt", stdout=StringIO())
        figures = beside_requests(table, "Re-encrypting", reencrypt)
        assert not finished.exclude(fingerprint__startswith="sealed:").exists()
        figures |= beside_requests(table, "`erase_user`", partial(erase_user, user, note="Asked."))
        assert Record.objects.filter(key="").count() == owned
    return {**figures, "`erase_user`: records erased": f"{owned:,}"}


def measure(postgres, sizes):
    original, columns = connections["default"], []
    for size in sizes:
        table = Table(postgres, size)
        columns.append(measure_table(table))
        name = table.connection.settings_dict["NAME"]
        table.connection.close()
        postgres.query(f"DROP DATABASE {name} WITH (FORCE)")
    connections["default"] = original
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print_table("Upkeep by stored records.", ["", *(f"{size:,}" for size in sizes)], rows)
