"""The soak's timetable, and the faults that go on throughout."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import psutil

from tests.faults import mishaps
from tests.faults.audit import has_succeeded, violations
from tests.faults.client import send_webhook
from tests.faults.load import ALL_ROUTES, Load
from tests.support.servers import psycopg

from .deployment import Deployment

# What is done, and the shares of the operations that begin before it and by the time it is done.
_CHANGES = [
    ("giving one server and cron a key", Deployment.give_a_server_and_cron_a_key, 0.10, 0.14),
    ("giving it to the other and the workers", Deployment.give_the_rest_the_key, 0.18, 0.22),
    ("encrypting the older records", Deployment.reencrypt, 0.25, 0.38),
    ("crashing PostgreSQL", Deployment.crash_database, 0.50, 0.75),
]
_NEW_CHARGES = "SELECT rowid, order_id FROM charge WHERE rowid > ? AND card NOT LIKE 'direct-%'"
_CONFIRM = "UPDATE charge SET status = 'paid' WHERE rowid = ? AND status = 'needs_confirmation'"
_KILLS_PER_FREEZE, _FREEZE_SECONDS = 40, 1.5


def soak(operations, *, seed=0, seconds, planted="", say=print):
    """What happened, and how often each rule was broken."""
    with Deployment() as deployment:
        deployment.planted = planted
        deployment.open().start()
        load = Load(deployment.servers, operations, ALL_ROUTES, seed=seed, seconds=seconds)
        run = _Run(deployment, load, seed, say)
        run.play()
        happened = {"operations": len(load.answers), "seconds": round(run.seconds())}
        deployment.stop()
        details = {
            **run.faults,
            **load.events,
            **{f"answered {answer}": count for answer, count in load.attempts.items()},
            **Counter(f"operations on /{operation.route}/" for operation in load.answers),
            **deployment.upkeep(),
            **mishaps.tally(deployment.folder),
        }
        for number, (operation, told) in enumerate(load.answers.items()):
            if not has_succeeded(told):
                say(f"Operation {number}, on /{operation.route}/, ended with {[*map(str, told)]}")
        broken = {"operations not begun in time": operations - len(load.answers)}
        broken |= violations(deployment, load.answers)
        broken |= mishaps.violations(mishaps.tally(deployment.folder))
        return happened | dict(sorted(details.items())), broken


class _Run:
    def __init__(self, deployment, load, seed, say):
        self.deployment, self.load, self.seed, self.say = deployment, load, seed, say
        self.faults, self.over = Counter(), threading.Event()
        self.start = time.monotonic()

    def seconds(self):
        return time.monotonic() - self.start

    def play(self):
        chores = [self._harm_workers, self._expire_keys, self._play_the_bank, self._report_progress]
        with ThreadPoolExecutor(len(chores) + 1) as background:
            chores = [background.submit(chore) for chore in chores]
            try:
                with self.load:
                    for name, change, before, meanwhile in _CHANGES:
                        self.load.begin_until(before)
                        self._report(name)
                        changing = background.submit(change, self.deployment)
                        self.load.begin_until(meanwhile)
                        changing.result()
            finally:
                self.over.set()
        for chore in chores:
            chore.result()

    def _harm_workers(self):
        dice, turns = random.Random(self.seed), count()
        while not self.over.wait(dice.uniform(0.1, 1.9)):
            with suppress(
                IndexError, psutil.NoSuchProcess, ProcessLookupError
            ):  # It has just gone.
                worker = dice.choice(self.deployment.workers())
                if next(turns) % _KILLS_PER_FREEZE:
                    os.kill(worker, signal.SIGKILL)
                    self.faults["workers killed"] += 1
                else:
                    self._freeze(worker)

    def _freeze(self, worker):
        """For longer than its lease, so that it wakes to find its work taken over."""
        os.kill(worker, signal.SIGSTOP)
        self.faults["workers frozen"] += 1
        self.over.wait(_FREEZE_SECONDS)
        os.kill(worker, signal.SIGCONT)

    def _expire_keys(self):
        while not self.over.wait(1):
            keys, self.load.forgotten = self.load.forgotten, []
            with suppress(psycopg.OperationalError):  # The database is down at times.
                self.deployment.expire(keys)

    def _play_the_bank(self):
        """Half of the customers confirm, near the time limit. A webhook that fails is lost."""
        dice, provider, last = random.Random(self.seed), self.deployment.provider, 0
        while not self.over.wait(dice.uniform(0, 2)):
            for number, order in provider(_NEW_CHARGES, last):
                last = number
                if dice.random() < 0.5:
                    provider(_CONFIRM, number)
                [(status,)] = provider("SELECT status FROM charge WHERE rowid = ?", number)
                event = {"id": number, "order": order, "charge": f"ch_{number}", "status": status}
                answer = send_webhook(dice.choice(self.deployment.servers), **event)
                self.faults[f"webhooks {'delivered' if answer.status == 204 else 'lost'}"] += 1

    def _report_progress(self):
        while not self.over.wait(30):
            self._report(f"{self.faults['workers killed']} workers killed")

    def _report(self, news):
        seconds, begun = self.seconds(), len(self.load.answers)
        self.say(f"{seconds:6.0f} s {begun:>8} operations: {news}")
