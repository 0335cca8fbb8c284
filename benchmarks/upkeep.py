"""Runs a long job in a second process, while this one serves requests."""

import os
import resource
import time
from itertools import cycle
from statistics import median

from django.db import connections

from tests.support.concurrency import fork


def beside_requests(table, label, job, records):
    """The figures of a job that changes this many records."""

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
        f"{label}: records": f"{records:,}",
        f"{label}: seconds": f"{seconds:.1f}",
        f"{label}: µs a record": f"{seconds / records * 1e6:.0f}",
        f"{label}: growth of the process, MB": f"{growth:.0f}",
        f"{label}: requests served meanwhile": len(times),
        f"{label}: their median, ms": f"{median(times) * 1000:.2f}",
        f"{label}: the slowest, ms": f"{max(times) * 1000:.0f}",
    }


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
