"""Each queue's worker, in a process of its own, and how work is given to it."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile

import psutil
from django.db import connection, transaction

from tests.support.servers import ROOT, wait_until

from . import calls, jobs
from .harness import new_key


class Contender:
    environment = {}

    def install(self):
        pass

    @contextmanager
    def running(self):
        self.install()
        command = [sys.executable, "-m", *self.command]
        environment = {**os.environ, **self.environment}
        with TemporaryFile("w+") as self.log:
            output = {"stdout": self.log, "stderr": self.log}
            self.process = subprocess.Popen(command, cwd=ROOT, env=environment, **output)
            try:
                yield self
            finally:
                self.process.terminate()
                self.process.wait(60)

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def total(self, figure):
        total = 0
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                total += figure(process)
        return total

    def megabytes(self):
        """A page that processes share counts once."""
        return self.total(lambda process: process.memory_full_info().pss) / 1e6

    def cpu_seconds(self):
        return self.total(lambda process: sum(process.cpu_times()[:2]))

    def run(self, count, seconds=0):
        """Gives when the calls were committed, and when the last had been run."""
        target = _last_entry() + count
        self.queue(count, seconds)
        committed = time.time()
        wait_until(lambda: self._has_reached(target), "the calls to run")
        return committed, time.time()

    def _has_reached(self, entry):
        if self.process.poll() is not None:
            self.log.seek(0)
            raise RuntimeError(self.log.read())
        return _last_entry() >= entry


def _last_entry():
    with connection.cursor() as cursor:
        cursor.execute("SELECT coalesce(max(id), 0) FROM app_entry")
        return cursor.fetchone()[0]


class Ours(Contender):
    command = ["django", "idempotency_worker", "--skip-checks"]

    def queue(self, count, seconds):
        with transaction.atomic():
            for _ in range(count):
                calls.call.later(new_key(), seconds)


class OursReconnecting(Ours):
    environment = {"BENCHMARK_RECONNECTS": "1"}


class Procrastinate(Contender):
    command = ["benchmarks.jobs", "procrastinate"]

    def install(self):
        self.app = jobs.procrastinate_app()
        if "procrastinate_jobs" not in connection.introspection.table_names():
            with connection.cursor() as cursor:
                cursor.execute(self.app.schema_manager.get_schema())

    def queue(self, count, seconds):
        """In this process's own connection, as its Django app does."""
        job = "('default', 'work', 0, NULL, NULL, jsonb_build_object('seconds', %s), NULL)"
        jobs = f"array_fill({job}::procrastinate_job_to_defer_v1, ARRAY[%s])"
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT procrastinate_defer_jobs_v1({jobs})", [seconds, count])


class PgQueuer(Contender):
    command = ["benchmarks.jobs", "pgqueuer"]

    def install(self):
        import asyncpg
        from pgqueuer import Queries

        self.loop = asyncio.new_event_loop()
        database = self.loop.run_until_complete(asyncpg.connect(os.environ["DATABASE_URL"]))
        self.queries = Queries.from_asyncpg_connection(database)
        if "pgqueuer" not in connection.introspection.table_names():
            self.loop.run_until_complete(self.queries.install())

    def queue(self, count, seconds):
        payloads = [str(seconds).encode()] * count
        self.loop.run_until_complete(self.queries.enqueue(["work"] * count, payloads, [0] * count))
