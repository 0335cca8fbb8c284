"""A project with a database, a web process and workers of its own, as a test sees it."""

import multiprocessing
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from uuid import uuid4

import psutil

from tests.support.concurrency import PATIENCE
from tests.support.servers import AppServer, wait_until

from . import process

CALLS = "django_idempotency_queuedcall"


class Project:
    def __init__(self, postgres, mishaps, **environment):
        self.postgres, self.mishaps, self.database = postgres, mishaps, f"shop_{uuid4().hex}"
        self.environment = {
            "DJANGO_SETTINGS_MODULE": "tests.workers.settings",
            "DATABASE_URL": postgres.url.removesuffix("postgres") + self.database,
            "MISHAPS": str(mishaps),
            **environment,
        }

    def __enter__(self):
        self.postgres.query(f"CREATE DATABASE {self.database}")
        spawn = multiprocessing.get_context("spawn")
        self._web = ProcessPoolExecutor(1, spawn, process.set_up, [self.environment])
        self.web("migrate")
        return self

    def __exit__(self, *exc_info):
        self._web.shutdown()

    def web(self, name, /, *args, module="web", **kwargs):
        return self._web.submit(process.call, f"{module}:{name}", args, kwargs).result(PATIENCE)

    def query(self, sql):
        return self.postgres.query(sql, database=self.database)

    def reset(self):
        shutil.rmtree(self.mishaps, ignore_errors=True)
        self.query("DELETE FROM workers_payment")
        self.web("reset")
        return self

    def paid(self, schema="public"):
        rows = self.query(f"SELECT invoice_id FROM {schema}.workers_payment")
        return sorted(invoice_id for (invoice_id,) in rows)

    def calls(self, columns="attempts"):
        return self.query(f"SELECT {columns} FROM {CALLS} ORDER BY key")

    def wait_until_done(self):
        wait_until(lambda: not self.calls(), "the calls to be done")

    def finish(self, by="run_after"):
        """Makes time pass until the calls are done. A retry may still meet a dying attempt."""

        def is_done():
            self.web(by, seconds=10)
            return not self.calls()

        wait_until(is_done, "the calls to be done")

    def plan(self, mishap, moment="before_commit"):
        """The next payment to get there meets it. It hangs until the file given is deleted."""
        planned = self.mishaps / moment / f"{mishap}.{uuid4().hex}"
        planned.parent.mkdir(parents=True, exist_ok=True)
        planned.touch()
        return self.mishaps / f"met-{planned.name}"

    def celery(self, *options, application="tests.workers.celery_app"):
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        arguments = ["-A", application, "worker", "--concurrency=1", "--loglevel=INFO", *quiet]
        return Worker("celery", self.environment, *arguments, *options)

    def manage(self, *arguments, **environment):
        return Worker("django", self.environment | environment, *arguments)


@contextmanager
def hanging(met):
    """Waits for a payment to hang, and lets it go on after the block."""
    wait_until(met.exists, "a payment to hang")
    yield
    met.unlink()


class Worker(AppServer):
    process_group = 0  # Its own, which holds it and its children only.

    def command(self):
        return [sys.executable, "-m", self.application, *self.options]

    def is_ready(self):
        return True

    def wait_for(self, words, times=1):
        def has_said():
            assert self.process.poll() is None, self.log
            return self.log.count(words) >= times

        wait_until(has_said, f"{words!r} in the worker's log")

    def stop(self):
        """Kills it whole, as a machine that goes down does."""
        if self.process and self.process.returncode is None:
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self.process.pid)
                parent.suspend()  # Or it might start another child meanwhile.
                for member in [*parent.children(recursive=True), parent]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            self.process.wait(PATIENCE)

    def __exit__(self, *exc_info):
        print(self.log)  # pytest shows it if the test fails.
        super().__exit__(*exc_info)
