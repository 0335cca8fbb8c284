"""Runs pytest for each database, side by side. Arguments that it does not know go to pytest."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from .support.servers import IN_CI, ROOT, MariaDB, MySQL, NotInstalled, Postgres

DATABASES = {
    "sqlite": (None, ""),
    "postgresql": (Postgres, "postgres"),
    "mariadb": (MariaDB, "mysql"),
    "mysql": (MySQL, "mysql"),
}
SLOW_HALVES = {"faults": ["tests/faults"], "other slow tests": ["--ignore=tests/faults"]}


def pytest(arguments, database_url="", *, live=True):
    """The verdict, and the output unless it was shown live."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-rfEs", *arguments],
        cwd=ROOT,
        env={**os.environ, "DATABASE_URL": database_url},
        stdout=None if live else subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return "failed" if result.returncode else "passed", result.stdout or ""


def run_on(name, arguments, *, live):
    server, scheme = DATABASES[name]
    url = os.environ.get("DATABASE_URL", "")
    with ExitStack() as stack:
        if server is None:
            url = ""
        elif not url.startswith(scheme):
            try:
                url = stack.enter_context(server()).url
            except NotInstalled as missing:
                verdict = "failed" if IN_CI else "skipped"
                return f"{verdict}: {missing}, and no DATABASE_URL names one", ""
        return pytest(arguments, url, live=live)


def side_by_side(runs):
    """Each run's verdict. The first one's output is shown live, and the others' afterwards."""
    verdicts = {}
    with ThreadPoolExecutor() as pool:
        first = next(iter(runs))
        started = {name: pool.submit(run, live=name == first) for name, run in runs.items()}
        for name, run in started.items():
            print(f"\nTesting: {name}", flush=True)
            verdicts[name], output = run.result()
            print(output, end="")
    return verdicts


def main():
    parser = argparse.ArgumentParser("python -m tests", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--on", action="append", choices=DATABASES, help="default: sqlite and postgresql"
    )
    parser.add_argument("--slow", action="store_true", help="run the fault suite instead")
    options, arguments = parser.parse_known_args()
    if not options.slow:
        names = options.on or ["sqlite", "postgresql"]
        runs = {name: partial(run_on, name, arguments) for name in names}
    else:
        # A slow test seldom keeps two cores busy. But a selection could leave one half empty.
        parts = {"slow tests": arguments} if arguments else SLOW_HALVES
        runs = {name: partial(pytest, ["-m", "slow", *part]) for name, part in parts.items()}
    results = side_by_side(runs)
    print()
    for name, result in results.items():
        print(f"{name}: {result}")
    return any(result.startswith("failed") for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
