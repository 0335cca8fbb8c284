"""Plays seeded rounds of faults against the core, on a PostgreSQL of its own, on loopback."""

import argparse
import gc
import hashlib
import logging
import multiprocessing
import os
import sys
import time
from collections import Counter
from unittest import mock

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connections

from tests.support.servers import Postgres

from .bugs import BUGS

_WORKERS = 3
_SECONDS_FOR_A_ROUND = 300
_connections = []


def _set_up_process(postgres, bug):
    database = f"simulation_{os.getpid()}"
    postgres.query(f"CREATE DATABASE {database}")
    postgres.query("CREATE TABLE ledger (key text, effect text, call int)", database=database)
    address = {"HOST": "127.0.0.1", "PORT": postgres.port, "USER": "postgres", "NAME": database}
    settings.configure(
        INSTALLED_APPS=["django_idempotency"],
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **address}},
    )
    django.setup()
    logging.disable()
    call_command("migrate", verbosity=0)

    from .connection import Connection

    options = {"options": "-c lock_timeout=1ms -c synchronous_commit=off"}
    impatient = {**connections.settings["default"], "OPTIONS": options}
    _connections.extend(Connection(impatient) for _ in range(_WORKERS + 1))
    connections["default"] = _connections[0]
    mock.patch("time.sleep", lambda seconds: None).start()  # Only simulated time counts.
    gc.freeze()
    gc.set_threshold(50_000)
    if bug:
        target, replacement = BUGS[bug]
        mock.patch(f"django_idempotency.{target}", replacement).start()


def _play(seed, checkouts):
    from .rounds import play

    world = play(seed, checkouts, _connections)
    replay = f"Replay it with --seed {seed} --checkouts {checkouts} --operations 1 --trace"
    failure = world.violation and f"FAILED: {world.violation}\n{replay}"
    return world.counts, "\n".join(world.trace), failure


def _rounds(postgres, options):
    """Each round's outcome, in order, however many processes play them."""
    fork = multiprocessing.get_context("fork")
    with fork.Pool(options.processes, _set_up_process, (postgres, options.plant)) as pool:
        ahead = []
        for seed in range(options.seed, sys.maxsize):
            ahead.append(pool.apply_async(_play, [seed, options.checkouts]))
            if len(ahead) >= 2 * options.processes:
                yield ahead.pop(0).get(_SECONDS_FOR_A_ROUND)


def _operations(counts):
    return sum(count for event, count in counts.items() if event.startswith("operations:"))


def simulate(postgres, options):
    """Prints what happened. Gives what broke the model, if anything did."""
    totals, history = Counter(), hashlib.sha256()
    start = reported = time.monotonic()
    for counts, trace, failure in _rounds(postgres, options):
        totals.update(counts, rounds=1)
        history.update(trace.encode())
        if options.trace:
            print(trace)
        done, now = _operations(totals), time.monotonic()
        is_over = failure or done >= options.operations
        if is_over or now > reported + 10:
            reported, seconds = now, now - start
            print(f"{done:,} operations in {seconds:.0f} s, {done / seconds:.0f}/s", flush=True)
        if is_over:
            break
    for event, count in sorted(totals.items()):
        print(f"{count:>10,}  {event}")
    print(f"History: {history.hexdigest()[:16]}")
    return failure


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000, help="in whole rounds")
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="default: one a core")
    parser.add_argument(
        "--checkouts",
        type=int,
        default=5,
        choices=range(101),
        metavar="PERCENT",
        help="of the keys. They are the slow ones",
    )
    parser.add_argument("--trace", action="store_true", help="print every event")
    parser.add_argument("--plant", choices=BUGS, help="a bug, to see the simulation fail")
    options = parser.parse_args()
    with Postgres() as postgres:
        # Its locks would come at moments that no seed fixes.
        postgres.query("ALTER SYSTEM SET autovacuum = off")
        postgres.query("SELECT pg_reload_conf()")
        failure = simulate(postgres, options)
    print(failure or "The model holds.")
    return bool(failure)


if __name__ == "__main__":
    sys.exit(main())
