"""The dice, the clock, and workers that take turns. One runs at a time, so a seed fixes all."""

import random
import threading
import traceback
from collections import Counter
from datetime import UTC, datetime, timedelta

from django.db import connections

ABANDON_AFTER = timedelta(minutes=5)
RESUME_WITHIN = timedelta(hours=2)
GIVE_UP_AFTER = timedelta(hours=3)
SETTLES_WITHIN = timedelta(minutes=10)
RETENTION = timedelta(days=365)

_WAITS = [ABANDON_AFTER / 2] * 2 + [ABANDON_AFTER] * 7 + [RESUME_WITHIN]


class Killed(BaseException):
    """Not an Exception, so that no error handling mistakes it for something to handle."""


class Worker:
    """Stands for a process, with a connection of its own."""

    def __init__(self, number, connection):
        self.number, self.connection = number, connection
        self.turn = threading.Semaphore(0)
        self.call = None
        self.is_killed = self.is_stalled = False
        # The supervisor's view of it, while it runs a call for one.
        self.supervised = None

    def restart(self):
        if self.is_killed or self.connection.is_lost:
            self.connection.close()
        self.is_killed, self.connection.outage = False, 0


class World:
    def __init__(self, seed, worker_connections):
        self.dice = random.Random(seed)
        self.now = datetime(2100, 1, 1, tzinfo=UTC)
        self.counts, self.trace, self.violation = Counter(), [], None
        *own, self.supervisors_connection = worker_connections
        self.workers = [Worker(*each) for each in enumerate(own)]
        self.worker = self.workers[0]
        self.is_calm = True
        # What the provider remembers: for each downstream key, the charge and its time.
        self.charges = {}
        self.events = {}
        # Each round has its own weather, since some bugs hide behind too many faults.
        self._crashes, self._losses, self._stalls = (
            self.dice.choice([0.004, 0.01, 0.02]),
            self.dice.choice([0.004, 0.012, 0.03]),
            self.dice.choice([0.015, 0.03, 0.06]),
        )
        for connection in worker_connections:
            connection.world = self

    def record(self, event, detail=""):
        self.counts[event] += 1
        self.trace.append(f"{self.now:%Y-%j %T} worker {self.worker.number}: {event} {detail}")

    def require(self, holds, otherwise):
        """It does not raise, because the code under test would take that for a failure."""
        if not holds and not self.violation:
            self.violation = otherwise
            self.record("VIOLATION", otherwise)

    def chance(self, probability):
        """Of something going wrong, which nothing does in a calm."""
        return not self.is_calm and self.dice.random() < probability

    def let_time_pass(self, wait=None):
        wait = wait or self.dice.choice(_WAITS)
        self.now += wait
        self.record("clock: jumps", wait)
        for worker in self.workers:
            if worker.supervised:
                worker.supervised.after_time_has_passed()

    def moment(self, when, detail=""):
        """The worker may die or stall here. True if it is to lose its connection instead."""
        if self.is_calm:
            return False
        if self.worker.is_killed:
            raise Killed
        roll = self.dice.random()
        if (roll := roll - self._crashes) < 0:
            self.record(f"fault: crash {when}", detail)
            self.worker.is_killed = True
            self.worker.connection.end_session()
            raise Killed
        if (roll := roll - self._losses) < 0:
            return True
        if roll < self._stalls and (others := [w for w in self._on_duty if w is not self.worker]):
            self.record(f"fault: stall {when}", detail)
            if self.chance(0.6):
                self.let_time_pass()
            self.worker.is_stalled = True
            self._hand_over(self.dice.choice(others))
            self.worker.is_stalled = False
            self.record("workers woken")
            if self.worker.is_killed:
                raise Killed
        return False

    def stalled(self):
        return [worker for worker in self.workers if worker.is_stalled]

    def take_turns(self, act, *, until):
        """Have the workers `act`, with faults, and return once none is in the middle of it."""
        self.is_calm, self._on_duty = False, list(self.workers)
        threads = [
            threading.Thread(target=self._work, args=(worker, act, until), daemon=True)
            for worker in self.workers
        ]
        for thread in threads:
            thread.start()
        self.worker.turn.release()
        for thread in threads:
            thread.join()
        self.is_calm, self.worker = True, self.workers[0]

    def _work(self, worker, act, until):
        connections["default"] = worker.connection
        worker.turn.acquire()
        while not (until() or self.violation):
            try:
                act()
            except Killed:
                pass
            except Exception:
                self.require(False, traceback.format_exc())
            worker.restart()
            if (stalled := self.stalled()) and self.chance(0.35):
                self._hand_over(self.dice.choice(stalled))
        self._on_duty.remove(worker)
        if self._on_duty:
            self.worker = self._on_duty[0]
            self.worker.turn.release()

    def _hand_over(self, successor):
        worker, self.worker = self.worker, successor
        successor.turn.release()
        worker.turn.acquire()
