"""Random interleavings of attempts at one resumable operation, against a model of its rules."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from queue import Queue

import pytest
from django.db.models import F

from django_idempotency import reconciliation
from django_idempotency.exceptions import Indeterminate, InProgress
from django_idempotency.models import Record, Reservation
from tests.app.models import Entry
from tests.support.api import let_time_pass
from tests.support.checkout import fail, operation, resumable, step, write
from tests.support.concurrency import PATIENCE, in_thread

MODES = {"order": "receipt", "charge": "resumable", "mail": "reservation"}
NEXT = {"order": "charge", "charge": "mail", "mail": "end"}


class Worker:
    """An attempt that waits before each step, inside the provider's, and before it returns."""

    def __init__(self, name):
        self.name, self._orders, self._reports = name, Queue(), Queue()
        attempt = in_thread(resumable(self._checkout))
        attempt.add_done_callback(self._report_ending)
        self.at = self._reports.get(timeout=PATIENCE)

    @property
    def is_waiting(self):
        return isinstance(self.at, tuple)

    def go_on(self, fails):
        self._orders.put(fails)
        self.at = self._reports.get(timeout=PATIENCE)

    def _report_ending(self, attempt):
        self._reports.put(type(attempt.exception()) if attempt.exception() else attempt.result())

    def _checkout(self, op):
        results = {}
        for name, mode in MODES.items():
            self._wait("before", name)
            results[name] = op.step(name, partial(self._act, name), mode=mode)
        self._wait("before", "end")
        return {**results, "end": self.name}

    def _act(self, name):
        if name == "order":
            write(self.name)
        else:
            self._wait("in", name)
        return self.name

    def _wait(self, *where):
        self._reports.put(where)
        if self._orders.get(timeout=PATIENCE):
            fail()


@dataclass
class Held:
    """The operation, or an unfinished step."""

    by: Worker | None
    is_alive: bool = True
    is_too_old: bool = False


class History:
    def __init__(self, seed, reached):
        Record.objects.all().delete()
        Entry.objects.all().delete()
        self.dice, self.reached, self.workers = random.Random(seed), reached, []
        self.operation, self.unfinished, self.results = None, {}, {}
        self.begun = set()
        # The workers whose steps were released.
        self.released = set()

    def play(self):
        events = [*[self.work] * 4, self.send, self.send, self.time_passes, self.reconcile]
        try:
            while "end" not in self.results:
                self.dice.choice(events)()
                self.the_database_agrees()
            self.send()
            for _ in self.workers:
                self.work()
        finally:
            self.stop_the_workers()

    def stop_the_workers(self):
        for worker in self.workers:
            if worker.is_waiting:
                worker.go_on(fails=True)

    def send(self):
        self.workers.append(worker := Worker(f"worker {len(self.workers)}"))
        worker.knows = set(self.begun)
        assert worker.at == self.expect_on_arrival(worker)

    def expect_on_arrival(self, worker):
        held = self.operation
        if "end" in self.results:
            return self.seen("replay", self.results)
        if held is None:
            self.operation = Held(worker)
            return "before", "order"
        if held.is_alive:
            return self.seen("in progress", InProgress)
        if held.is_too_old:
            return self.seen("past resume_within", Indeterminate)
        charge = self.unfinished.get("charge")
        if charge and charge.is_too_old:
            held.by = None
            return self.seen("a step past resume_within", Indeterminate)
        if mail := self.unfinished.get("mail"):
            held.by = None
            return self.seen("blocked by a step", InProgress if mail.is_alive else Indeterminate)
        held.by, held.is_alive = worker, True
        return self.seen("takeover", ("before", "order"))

    def work(self):
        if waiting := [worker for worker in self.workers if worker.is_waiting]:
            worker, fails = self.dice.choice(waiting), self.dice.random() < 0.1
            expected = self.expect_of_move(worker, fails)
            worker.go_on(fails)
            assert worker.at == expected
            if worker.at in [("in", "charge"), ("in", "mail")] and self.dice.random() < 0.4:
                self.time_passes()  # Providers are where workers stall.
                self.send()

    def expect_of_move(self, worker, fails):
        where, name = worker.at
        owns_step = where == "in" and name in self.unfinished and self.unfinished[name].by is worker
        holds = self.operation.by is worker
        if fails:
            if owns_step:
                self.unfinished[name].is_alive = False
            return self.stop(worker, TimeoutError)
        if where == "before" and name in worker.knows & set(self.results):
            return "before", NEXT[name]
        if name == "mail" and owns_step:
            self.reached["stale reservation completes"] += not holds
            return self.finish(worker, name)
        if (where, name) == ("in", "mail") and worker in self.released:
            self.block_again(name)
        if not holds or (where == "in" and not owns_step):
            return self.seen(f"stale {where} a step", self.stop(worker, InProgress))
        self.operation.is_alive = True
        self.operation.is_too_old = False
        self.begun.add(name)
        if where == "in" or name in ("order", "end"):
            return self.finish(worker, name)
        if name in self.unfinished and self.unfinished[name].is_too_old:
            return self.stop(worker, Indeterminate)
        self.unfinished[name] = Held(worker)
        return "in", name

    def block_again(self, name):
        if not {name, "end"} & {*self.unfinished, *self.results}:
            self.unfinished[name] = self.seen("late success", Held(None, is_alive=False))

    def finish(self, worker, name):
        self.unfinished.pop(name, None)
        self.results[name] = worker.name
        return self.results if name == "end" else ("before", NEXT[name])

    def stop(self, worker, error):
        if self.operation.by is not worker:
            return InProgress
        self.operation.is_alive = False
        return error

    def time_passes(self):
        hours = self.dice.choice([0.01, 0.01, 0.01, 6])
        let_time_pass(hours=hours)
        Record.objects.update(abandon_at=F("created_at"))  # However often the lease has doubled.
        for held in filter(None, [self.operation, *self.unfinished.values()]):
            is_in_doubt = held is not self.operation or not self.begun
            held.is_alive = False
            held.is_too_old |= is_in_doubt and hours > 5

    def reconcile(self):
        self.release_the_operation()
        for name in self.waiting_for_a_person() - {None}:
            if self.dice.random() < 0.5:
                reconciliation.complete(step(name), result="settled", note="checked")
                self.results[name] = "settled"
            else:
                reconciliation.release(step(name), worker_stopped=True, note="checked")
                self.released.add(self.unfinished[name].by)
            del self.unfinished[name]
            self.reached["step settled"] += 1

    def release_the_operation(self):
        if None not in self.waiting_for_a_person():
            return
        if self.unfinished:
            with pytest.raises(reconciliation.StateChanged):
                reconciliation.release(operation(), note="checked")
        else:
            reconciliation.release(operation(), note="checked")
            self.operation = self.seen("operation released", Held(None, is_alive=False))

    def waiting_for_a_person(self):
        records = {None: self.operation, **self.unfinished}
        if self.operation is None or "end" in self.results:
            return set()
        stopped = {name: held for name, held in records.items() if not held.is_alive}
        return {name for name, held in stopped.items() if held.is_too_old or name == "mail"}

    def seen(self, event, value):
        self.reached[event] += 1
        return value

    def the_database_agrees(self):
        listed = Reservation.objects.indeterminate().values_list("step_name", flat=True)
        assert set(listed) == self.waiting_for_a_person()
        orders = [self.results["order"]] if "order" in self.results else []
        assert list(Entry.objects.values_list("owner", flat=True)) == orders


@pytest.mark.slow
def test_any_interleaving_agrees_with_the_model():
    reached = Counter()
    for seed in range(14):
        History(seed, reached).play()
    assert set(+reached) == {
        *("replay", "in progress", "takeover", "past resume_within", "blocked by a step"),
        "a step past resume_within",
        *("stale before a step", "stale in a step", "stale reservation completes"),
        *("step settled", "operation released", "late success"),
    }
