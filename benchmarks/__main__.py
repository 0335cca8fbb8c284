"""Measures the package on a PostgreSQL and a Redis of its own, on loopback."""

import argparse
import logging
import os
import platform

import django
from django.core.management import call_command

from tests.support.servers import Postgres, Redis

PARTS = (
    "latency",
    "transfer",
    "adapters",
    "steps",
    "worker",
    "backlogs",
    "throughput",
    "privacy",
    "growth",
    "fingerprints",
    "responses",
)


class Tuned(Postgres):
    """As a server that holds ten million records would be."""

    def command(self):
        return [*super().command(), "--shared_buffers=4GB", "--max_wal_size=16GB"]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only",
        action="append",
        choices=(*PARTS, "endurance"),
        help="endurance takes an hour, and runs only if named",
    )
    parser.add_argument("--quick", action="store_true", help="too short to measure anything")
    options = parser.parse_args()
    with Tuned(durable=True) as postgres, Redis() as redis:
        os.environ["DATABASE_URL"] = postgres.url
        os.environ["REDIS_URL"] = f"redis://127.0.0.1:{redis.port}"
        os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.settings"
        django.setup()
        logging.getLogger("asyncpg").setLevel(logging.CRITICAL)  # It mourns the server at exit.
        call_command("migrate", run_syncdb=True, verbosity=0)
        print(
            f"{os.cpu_count()} cores, Python {platform.python_version()}, Django "
            f"{django.get_version()}, PostgreSQL {postgres.query('SHOW server_version')[0][0]}"
        )
        from . import (
            adapters,
            backlogs,
            endurance,
            fingerprints,
            growth,
            latency,
            privacy,
            responses,
            steps,
            throughput,
            transfer,
            worker,
        )

        quick = options.quick
        sizes = (200, 400) if quick else (10_000, 10_000_000)
        parts = {
            "latency": lambda: latency.measure(postgres, rounds=2 if quick else 300),
            "adapters": lambda: adapters.measure(rounds=2 if quick else 100),
            "transfer": lambda: transfer.measure(postgres, rounds=2 if quick else 100),
            "steps": lambda: steps.measure(postgres, rounds=2 if quick else 100),
            "worker": lambda: worker.measure(is_quick=quick),
            "backlogs": lambda: backlogs.measure(postgres, is_quick=quick),
            "endurance": lambda: endurance.measure(seconds=6 if quick else 3600),
            "throughput": lambda: throughput.measure(*(1, 0.5) if quick else (4, 2)),
            "privacy": lambda: privacy.measure(postgres, [300 if quick else 100_000]),
            "growth": lambda: growth.measure(postgres, sizes, rounds=2 if quick else 200),
            "fingerprints": lambda: fingerprints.measure(rounds=1 if quick else 9),
            "responses": lambda: responses.measure(rows=20_000 if quick else 1_000_000),
        }
        for name in options.only or (*PARTS, *["endurance"] * quick):
            parts[name]()


if __name__ == "__main__":
    main()
