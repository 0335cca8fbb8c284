"""Passes calls from the clerks to the runners, and acts when one of them dies or hangs."""

import gc
import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait

from django.db import connections

from .. import _settings
from .._calls import registry
from .._calls.lanes import Lane
from .._engine.functions import Limits
from .children import ClerkProcess, RunnerProcess
from .clerk import Answer, Order
from .processes import GRACE_SECONDS, Child, close_connections
from .runner import Death, Finished, Holding, Storing
from .sharing import Shares

_SECONDS_BETWEEN_ROUNDS = 0.05
_LONGEST_SLEEP = 0.1
_SECONDS_BETWEEN_RENEWALS = 1.0
_SECONDS_AFTER_A_FAILED_START = 1
_MOST_IDLE_SECONDS = 60


class Supervisor:
    def __init__(self, processes: int, queues: Collection[str], say: Callable[[str], None]) -> None:
        self._processes = processes
        self._queues = queues
        self._say = say
        self._shares = Shares(processes)
        self._runners: list[RunnerProcess] = []
        self._clerks: dict[str, ClerkProcess] = {}
        # For each database, what its clerk is to be told next.
        self._orders = {alias: Order() for alias in _settings.databases()}
        self._deaths: deque[Death] = deque()
        self._no_start_before = 0.0
        self._next_round = 0.0
        self._stop_signals = 0
        # When it acted on each of them.
        self._stopped_at: list[float] = []
        self._last_call_seen = 0.0

    def stop(self) -> None:
        """For a signal handler. The first lets the calls in hand finish, and a second ends them."""
        self._stop_signals += 1

    def run(self) -> None:
        _prepare_to_start_children()
        try:
            while not self._has_stopped():
                if time.monotonic() >= self._next_round:
                    self._make_round()
                self._start_jobs()
                for clerk in self._clerks.values():
                    self._instruct(clerk)
                self._listen()
        except BaseException:
            for child in self._children():
                child.dismiss()  # Each finishes the call in hand.
            raise
        _end(self._children())

    def _children(self) -> list[Child]:
        return [*self._runners, *self._clerks.values()]

    def _with_calls(self) -> list[RunnerProcess]:
        return [runner for runner in self._runners if runner.call]

    def _on(self, alias: str) -> list[RunnerProcess]:
        return [each for each in self._runners if each.call and each.call.lane.alias == alias]

    # Messages

    def _listen(self) -> None:
        polls = [clerk.next_poll for clerk in self._clerks.values() if self._may_instruct(clerk)]
        seconds = _LONGEST_SLEEP
        if polls and not self._stop_signals:
            seconds = min(seconds, min(polls) - time.monotonic())
        by_pipe = {child.pipe: child for child in self._children() if not child.pipe.closed}
        for pipe in wait(list(by_pipe), max(seconds, 0)):
            child = by_pipe[pipe]  # type: ignore[index]
            message = child.receive()
            if isinstance(child, RunnerProcess):
                self._hear_runner(child, message)
            elif isinstance(child, ClerkProcess) and isinstance(message, Answer):
                self._hear_clerk(child, message)

    def _hear_runner(self, runner: RunnerProcess, message: object) -> None:
        match message:
            case Limits():
                runner.set_limits(message)
            case Holding(records):
                runner.held = records
            case Storing(seconds):
                runner.let_store(seconds)
            case Finished(is_done, is_spoilt):
                self._end_job(runner, is_done=is_done)
                if is_spoilt:
                    runner.dismiss()

    def _hear_clerk(self, clerk: ClerkProcess, answer: Answer) -> None:
        order = clerk.end(answer)
        if order.is_poll:
            self._shares.set_due(clerk.alias, answer.due)
        self._shares.taken(order.take, answer.taken)
        for error in answer.errors:
            self._say(f"{error} Trying again.")
        if answer.is_outage and answer.errors:
            self._note_outage(clerk.alias)

    def _end_job(self, runner: RunnerProcess, *, is_done: bool) -> None:
        call = runner.call
        if call:
            self._shares.ended(call.lane, time.monotonic() - runner.since)
            if call.line:
                self._shares.expect_due(call.lane)
            if is_done:
                self._orders[call.lane.alias].done.append(call)
        runner.end()

    # Giving out work

    def _start_jobs(self) -> None:
        # The busiest come first, so that the others stay idle and can go.
        idle = sorted(filter(lambda each: each.is_idle, self._runners), key=_by_last_use)
        while idle and self._deaths:
            idle.pop().begin(self._deaths.popleft())
        while idle and not self._stop_signals:
            call = self._shares.next_call(is_jammed=self._is_jammed(), may_start=self._may_start)
            if call is None:
                break
            self._shares.started(call.lane)
            idle.pop().begin(call)
        self._start_runners()

    def _is_jammed(self) -> bool:
        return sum(runner.is_stuck for runner in self._runners) >= self._processes

    def _may_start(self, lane: Lane) -> bool:
        """They take turns on SQLite, where the clerk's write could fail a call's transaction."""
        clerk = self._clerks.get(lane.alias)
        return not (clerk and clerk.is_sqlite and clerk.order)

    def _may_instruct(self, clerk: ClerkProcess) -> bool:
        if not clerk.is_sqlite:
            return clerk.is_idle
        return clerk.is_idle and all(runner.is_stuck for runner in self._on(clerk.alias))

    def _instruct(self, clerk: ClerkProcess) -> None:
        if not self._may_instruct(clerk):
            return
        order = self._orders[clerk.alias]
        if not self._stop_signals:
            order.take = self._shares.to_take(clerk.alias)
            order.in_hand = self._stuck_calls(clerk.alias) if order.take else []
            order.is_poll = time.monotonic() >= clerk.next_poll
        self._add_renewals(clerk, order)
        is_urgent = order.take or order.is_poll or order.running or order.held or order.unstarted
        if is_urgent or (order.done and self._stop_signals):
            clerk.begin(order)
            self._orders[clerk.alias] = Order()

    def _stuck_calls(self, alias: str) -> list[str]:
        """Their holds may lapse while the clerk waits for its database."""
        return [runner.call.id for runner in self._on(alias) if runner.call and runner.is_stuck]

    def _add_renewals(self, clerk: ClerkProcess, order: Order) -> None:
        runners = self._with_calls()
        held = [each for runner in runners for each in runner.held if each.alias == clerk.alias]
        leases = [record.abandon_after.total_seconds() for record in held]
        period = min([_SECONDS_BETWEEN_RENEWALS, *(lease / 4 for lease in leases)])
        is_owed = clerk.owes_renewal and (order.take or order.is_poll)
        if time.monotonic() - clerk.last_renewal < period and not is_owed:
            return
        clerk.last_renewal = time.monotonic()
        order.held = held
        order.running = [(each.call, each.limits) for each in self._on(clerk.alias) if each.call]

    # Looking after the processes

    def _make_round(self) -> None:
        self._next_round = time.monotonic() + _SECONDS_BETWEEN_ROUNDS
        if len(self._stopped_at) < min(self._stop_signals, 2):
            self._heed_signal()
        if self._stopped_at:
            self._end_calls_without_a_database()
        for call in self._shares.withdraw(all_waiting=bool(self._stop_signals)):
            self._orders[call.lane.alias].unstarted.append(call)
        for runner in list(self._runners):
            self._look_after_runner(runner)
        for alias in self._orders:
            self._look_after_clerk(alias)

    def _look_after_runner(self, runner: RunnerProcess) -> None:
        cause = runner.cause_of_death()
        if not cause:
            if runner.is_idle and self._is_surplus(runner):
                runner.dismiss()
            return
        for message in runner.last_messages():
            self._hear_runner(runner, message)
        if runner.call:
            self._deaths.append(Death(runner.call, cause, runner.limits, runner.held))
            self._end_job(runner, is_done=False)
        self._runners.remove(runner)
        self._bury(runner, cause)

    def _is_surplus(self, runner: RunnerProcess) -> bool:
        has_idled = time.monotonic() - runner.since > _MOST_IDLE_SECONDS
        return has_idled and len(self._open_runners()) > self._runners_wanted()

    def _look_after_clerk(self, alias: str) -> None:
        clerk = self._clerks.get(alias)
        if clerk is None:
            if time.monotonic() >= self._no_start_before:
                with self._starting():
                    self._clerks[alias] = ClerkProcess(alias, self._queues)
            return
        cause = clerk.cause_of_death()
        if cause:
            self._say(f"Lost the database {alias!r}, since {cause}. Trying again.")
            if clerk.order:
                self._orders[alias].done += clerk.order.done
            del self._clerks[alias]
            self._bury(clerk, cause)
            self._note_outage(alias)

    def _bury(self, child: Child, cause: str) -> None:
        child.close()
        if not child.is_ready:
            self._pause_starting(cause)

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # The machine has no room for another process.
            self._pause_starting(str(error))

    def _pause_starting(self, why: str) -> None:
        self._say(f"A child could not start: {why}. Trying again.")
        self._no_start_before = time.monotonic() + _SECONDS_AFTER_A_FAILED_START

    def _note_outage(self, alias: str) -> None:
        for runner in self._runners:
            runner.outages.add(alias)

    def _open_runners(self) -> list[RunnerProcess]:
        return [runner for runner in self._runners if not runner.pipe.closed]

    def _runners_wanted(self) -> int:
        if _settings.queue():
            return 0
        being_stored = sum(isinstance(runner.job, Death) for runner in self._runners)
        for_deaths = min(being_stored + len(self._deaths), self._processes)
        if self._stop_signals:
            return len(self._with_calls()) + for_deaths
        return self._shares.processes_wanted() + for_deaths

    def _start_runners(self) -> None:
        if time.monotonic() >= self._no_start_before:
            missing = self._runners_wanted() - len(self._open_runners())
            if missing > 0:
                with self._starting():
                    self._runners.extend(RunnerProcess() for _ in range(missing))

    # Stopping

    def _heed_signal(self) -> None:
        self._stopped_at.append(time.monotonic())
        runners = self._with_calls()
        if len(self._stopped_at) == 1:
            self._say(f"Stopping after {len(runners)} call(s) in hand. A second signal ends them.")
            return
        self._say(f"Ending {len(runners)} call(s).")
        for runner in runners:
            runner.kill("it was killed when its worker was stopped")

    def _end_calls_without_a_database(self) -> None:
        """They would hold the shutdown up. One that may be at a provider is left to finish that."""
        for alias, clerk in self._clerks.items():
            silent_since = max(clerk.last_heard, self._stopped_at[0])
            if clerk.is_sqlite or time.monotonic() - silent_since < 2 * GRACE_SECONDS:
                continue
            for runner in self._on(alias):
                if runner.is_storing or not runner.held:
                    runner.kill("it was killed when its worker was stopped")

    def _has_stopped(self) -> bool:
        if not self._stopped_at:
            return False
        if self._with_calls():
            self._last_call_seen = time.monotonic()
            return False
        has_reports = self._deaths or any(runner.job for runner in self._runners)
        has_writes = any(order.done or order.unstarted for order in self._orders.values())
        is_asking = any(clerk.order for clerk in self._clerks.values())
        if not (has_reports or has_writes or is_asking or self._shares.has_waiting()):
            return True
        return time.monotonic() - max(self._last_call_seen, self._stopped_at[0]) > GRACE_SECONDS


def _by_last_use(runner: RunnerProcess) -> tuple[bool, float]:
    return runner.is_used, runner.since


def _prepare_to_start_children() -> None:
    registry.import_functions()
    # A daemon may have no children, in case it orphans them. Ours end by themselves.
    multiprocessing.current_process().daemon = False
    # A forked child must not share its parent's sockets.
    for alias in connections:
        close_connections(alias)
    # Or a child's garbage collection would copy every page that it shares with this process.
    gc.freeze()


def _end(children: list[Child]) -> None:
    for child in children:
        if child.is_idle:
            child.dismiss()
        else:
            child.kill("the worker has stopped")
    for child in children:
        while not child.cause_of_death():
            time.sleep(0.01)
        child.close()
