"""Runs pytest for each database, side by side. Arguments that it does not know go to pytest."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from .support.servers import IN_CI, ROOT, MariaDB, MySQL, NotInstalled, Postgres

DATABASES = {
    "sqlite": (None, ""),
    "postgresql": (Postgres, "postgres"),
    "mariadb": (MariaDB, "mysql"),
    "mysql": (MySQL, "mysql"),
}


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


def run_on_each(names, arguments):
    verdicts = {}
    with ThreadPoolExecutor() as pool:
        runs = {name: pool.submit(run_on, name, arguments, live=name == names[0]) for name in names}
        for name, run in runs.items():
            print(f"\nTesting on {name}", flush=True)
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
    if options.slow:
        results = {"fault suite": pytest(["-m", "slow", *arguments])[0]}
    else:
        results = run_on_each(options.on or ["sqlite", "postgresql"], arguments)
    print()
    for name, result in results.items():
        print(f"{name}: {result}")
    return any(result.startswith("failed") for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
