"""What a supervisor does to the database, for a worker that may stall, run too long or die.

Its processes and pipes have no place in a seeded history. The soak has the real ones.
"""

from contextlib import contextmanager
from unittest import mock

from django.db import OperationalError, connections
from django.db.models import Q

from django_idempotency._calls import lanes, running, setbacks, taking
from django_idempotency._engine.functions import TIME_LIMIT
from django_idempotency._engine.watching import Watcher
from django_idempotency._worker import runner
from django_idempotency.models import Record

from .world import Killed


def serve_a_call(world):
    due = lanes.due_lanes("default", "")
    for queued in taking.take_batch(world.dice.choice(due), 1) if due else []:
        function = running.find_function(queued)
        worker = world.worker
        worker.supervised = Supervised(world, queued, function.limits)
        try:
            outcome = running.run(queued, function, worker.supervised)
        finally:
            worker.supervised = None
        if outcome.is_done:
            taking.finish(queued)


class Supervised(Watcher):
    is_supervisor = True

    def __init__(self, world, queued, limits):
        self._world = world
        self._worker = world.worker
        self._queued = queued
        self._limits = limits
        self._began = world.now
        self._held = []
        self._holds_call = False
        self._is_over = False

    @contextmanager
    def holding(self, record):
        self._held.append(record)
        try:
            yield
        finally:
            if not self._worker.is_killed:
                self._held.remove(record)

    def run(self, run, *arguments):
        try:
            return run(*arguments)
        except Killed:
            if not self._is_over and self._world.chance(0.8):  # Or the whole machine has died.
                self._account_for_death("a death")
            raise

    def after_time_has_passed(self):
        if self._is_over or self._worker.is_killed:
            return
        # The holds were renewed all along, and so up to the limit.
        self._renew_holds()
        if self._world.now >= self._began + TIME_LIMIT:
            self._worker.is_killed = True
            self._worker.connection.end_session()
            self._account_for_death("a time limit")

    def _renew_holds(self):
        self._holds_call = False
        with self._on_its_own_connection():
            for record in self._held:
                record.keep_running()
            taking.keep_holding(self._queued, self._limits)
            self._holds_call = self._queued.own_row().exists()
            self._world.record("supervisor: holds renewed")

    def require_not_taken(self, queued):
        call = self._worker.call
        is_held = self._holds_call and call and call.is_running
        is_later = queued.id == self._queued.id and queued.attempt > self._queued.attempt
        self._world.require(not (is_held and is_later), f"{queued.key} was taken while it was held")

    def _account_for_death(self, cause):
        self._is_over = True
        call = self._worker.call
        if call:
            call.is_running = False
            call.key.was_troubled = True
        with self._on_its_own_connection():
            runner.account_for(runner.Death(self._queued, cause, self._limits, self._held))
            self._world.record(f"supervisor: {cause}")
            holders = [record.holder for record in self._held]
            own = Record.objects.filter(
                Q(lease__in=holders) | Q(lease=None, command_id__in=holders)
            )
            self._world.require(not own.running(), f"{self._queued.key} is running after {cause}")
            if call:
                call.is_known_dead = True

    @contextmanager
    def _on_its_own_connection(self):
        """It meets no fault, but a stalled worker's lock may stop it."""
        usual = connections["default"]
        connections["default"] = self._world.supervisors_connection
        self._world.is_calm = True
        try:
            with mock.patch.object(setbacks, "keep_trying_until", lambda: 0):
                yield
        except OperationalError:
            if self._worker.call:
                self._worker.call.is_held = False
        finally:
            self._world.is_calm = False
            connections["default"] = usual
