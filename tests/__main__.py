"""Runs pytest for each database, side by side. Arguments that it does not know go to pytest."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

from .support.servers import IN_CI, ROOT, MariaDB, MySQL, NotInstalled, Postgres

DATABASES = {
    "sqlite": (None, ""),
    "postgresql": (Postgres, "postgres"),
    "mariadb": (MariaDB, "mysql"),
    "mysql": (MySQL, "mysql"),
}
SLOW_HALVES = {"faults": ["tests/faults"], "other slow tests": ["--ignore=tests/faults"]}
VERDICTS = {0: "passed", 5: "no tests selected"}  # By pytest's exit code.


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
    return VERDICTS.get(result.returncode, "failed"), result.stdout or ""


def find_database(name):
    """A context manager that gives something with a `url`. Raises NotInstalled."""
    server, scheme = DATABASES[name]
    url = os.environ.get("DATABASE_URL", "") if server else ""
    return nullcontext(SimpleNamespace(url=url)) if url.startswith(scheme) else server()


def run_on(database, arguments, *, live):
    with database as running:
        return pytest(arguments, running.url, live=live)


def side_by_side(runs):
    """Each run's verdict. The first one's output is shown live, and the others' afterwards."""
    verdicts = {}
    with ThreadPoolExecutor() as pool:
        started = {
            name: pool.submit(run, live=index == 0)
            for index, (name, run) in enumerate(runs.items())
        }
        for name, run in started.items():
            print(f"\nTesting: {name}", flush=True)
            verdicts[name], output = run.result()
            print(output, end="")
    return verdicts


def run_on_each(names, arguments):
    databases, missing = {}, {}
    for name in names:
        try:
            databases[name] = find_database(name)
        except NotInstalled as error:
            verdict = "failed" if IN_CI else "skipped"
            missing[name] = f"{verdict}: {error}, and no DATABASE_URL names one"
    if databases.keys() == {"sqlite", "postgresql"} and "--whole-contract" not in arguments:
        arguments = ["--share", *arguments]
    runs = {name: partial(run_on, database, arguments) for name, database in databases.items()}
    return side_by_side(runs) | missing


def main():
    parser = argparse.ArgumentParser("python -m tests", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--on", action="append", choices=DATABASES, help="default: sqlite and postgresql"
    )
    parser.add_argument("--slow", action="store_true", help="run the fault suite instead")
    options, arguments = parser.parse_known_args()
    if not options.slow:
        results = run_on_each(options.on or ["sqlite", "postgresql"], arguments)
    else:
        # A slow test seldom keeps two cores busy. But a selection could leave one half empty.
        parts = {"slow tests": arguments} if arguments else SLOW_HALVES
        runs = {name: partial(pytest, ["-m", "slow", *part]) for name, part in parts.items()}
        results = side_by_side(runs)
    print()
    for name, result in results.items():
        print(f"{name}: {result}")
    verdicts = results.values()
    return "passed" not in verdicts or any(verdict.startswith("failed") for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
