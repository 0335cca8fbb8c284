"""The soak's timetable, and the faults that go on throughout."""

import asyncio
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from itertools import count

from tests.faults.client import ALL_ROUTES
from tests.support.servers import psycopg

from . import audit
from .clients import Clients
from .deployment import Deployment

# What is done, and the percentage of operations begun by its end.
_STAGES = [
    ("serving without a key", None, 10),
    ("giving one server a key", Deployment.give_first_server_a_key, 18),
    ("giving it to the other, and cron", Deployment.roll_the_rest, 25),
    ("encrypting the older records", Deployment.reencrypt, 50),
    ("crashing PostgreSQL", Deployment.crash_database, 100),
]
_KILLS_PER_FREEZE, _FREEZE_SECONDS = 40, 1.5


def soak(operations, *, seed=0, seconds, planted="", say=print):
    """What happened, and how often each rule was broken."""
    with Deployment() as deployment:
        run = _Run(deployment.open(planted), operations, seed, say)
        asyncio.run(run.within(seconds))
        deployment.stop_cron()
        for server in deployment.servers:
            server.stop()
        answers = run.clients.answers
        details = {
            **run.faults,
            **run.clients.counts,
            **Counter(f"operations on /{operation.route}/" for operation in answers),
            **audit.interventions(deployment),
            "records purged": deployment.records_purged(),
        }
        happened = {"operations": len(answers), "seconds": round(run.seconds)}
        broken = {"operations not begun in time": operations - len(answers)}
        broken |= audit.violations(deployment, answers)
        return happened | dict(sorted(details.items())), broken


class _Run:
    def __init__(self, deployment, operations, seed, say):
        self.deployment, self.operations, self.seed, self.say = deployment, operations, seed, say
        self.faults = Counter()
        self.start = time.monotonic()

    async def within(self, seconds):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as background:
                chores = [self._harm_workers(), self._expire_keys(), self._report_progress()]
                chores = [background.create_task(chore) for chore in chores]
                async with asyncio.TaskGroup() as tasks:
                    self.clients = Clients(self.deployment, self.seed, tasks)
                    await self._go_through_stages()
                for chore in chores:
                    chore.cancel()
        self.seconds = time.monotonic() - self.start

    async def _go_through_stages(self):
        for name, change, percentage in _STAGES:
            self._report(name)
            begun, total = len(self.clients.answers), self.operations * percentage // 100
            if change:
                # Half of the stage's load is held back, so that some always comes after the change.
                meanwhile = self.clients.begin_until((begun + total) // 2, ALL_ROUTES)
                await asyncio.gather(asyncio.to_thread(change, self.deployment), meanwhile)
            await self.clients.begin_until(total, ALL_ROUTES)

    async def _harm_workers(self):
        dice = random.Random(self.seed)
        for turn in count():
            await asyncio.sleep(dice.uniform(0.1, 1.9))
            with suppress(IndexError, FileNotFoundError, ProcessLookupError):  # It has just gone.
                worker = dice.choice(self.deployment.workers())
                if turn % _KILLS_PER_FREEZE:
                    os.kill(worker, signal.SIGKILL)
                    self.faults["workers killed"] += 1
                else:
                    await self._freeze(worker)

    async def _freeze(self, worker):
        """For longer than its lease, so that it wakes to find its work taken over."""
        os.kill(worker, signal.SIGSTOP)
        self.faults["workers frozen"] += 1
        try:
            await asyncio.sleep(_FREEZE_SECONDS)
        finally:
            os.kill(worker, signal.SIGCONT)

    async def _expire_keys(self):
        while True:
            await asyncio.sleep(2)
            keys, self.clients.forgotten = self.clients.forgotten, []
            with suppress(psycopg.OperationalError):  # The database is down at times.
                await asyncio.to_thread(self.deployment.expire, keys)

    async def _report_progress(self):
        while True:
            await asyncio.sleep(30)
            self._report(f"{self.faults['workers killed']} workers killed")

    def _report(self, news):
        seconds, done = time.monotonic() - self.start, self.clients.finished
        self.say(f"{seconds:6.0f} s {done:>8} operations, {done / seconds:3.0f} a second: {news}")
