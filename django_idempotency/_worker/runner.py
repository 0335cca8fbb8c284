"""A process that runs one call after another, each on its main thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from django.db import Error, close_old_connections, reset_queries

from .._calls import registry, running, setbacks, taking
from .._calls.setbacks import Setback
from .._calls.taking import Call
from .._engine import tenants
from .._engine.functions import TIME_LIMIT, Function, Limits
from .._engine.transactions import with_retries
from .._engine.watching import HeldRecord, Watcher
from .processes import die_after, tell


class Death(NamedTuple):
    """A runner has died with a call in hand. Another stores that, since it runs the project's
    log handlers and receivers."""

    call: Call
    cause: str
    limits: Limits
    held: list[HeldRecord]


class Holding(NamedTuple):
    """The records that the call holds now. Its function's `Limits` are sent in the same way."""

    records: list[HeldRecord]


class Finished(NamedTuple):
    # The call is to be deleted.
    is_done: bool


class Runner(Watcher):
    is_supervisor = True

    def __init__(self, pipe: Connection) -> None:
        registry.import_functions()
        self._pipe = pipe
        self._held: list[HeldRecord] = []
        # A call may claim keys on several threads.
        self._lock = threading.Lock()

    def __call__(self, job: Call | Death) -> Finished:
        die_after(TIME_LIMIT.total_seconds())
        # Connections are treated as for a request.
        reset_queries()
        close_old_connections()
        try:
            if isinstance(job, Death):
                account_for(job)
                return Finished(is_done=False)
            return Finished(self._run(job))
        except Error as error:
            setbacks.report_unstored(job.call if isinstance(job, Death) else job, error)
            return Finished(is_done=False)
        finally:
            close_old_connections()

    def _run(self, call: Call) -> bool:
        """Whether the clerk is to delete it."""
        function = running.find_function(call)
        if isinstance(function, Function) and function.limits != Limits():
            self._announce(function.limits)
        with tenants.in_place(call.lane.alias, call.lane.schema):
            is_done = running.run(call, function, self).is_done
            if not (is_done and call.line):
                return is_done
            # Passing the turn on may have to wait for a lock, which the clerk must never do.
            until = setbacks.keep_trying_until()
            with_retries(call.lane.alias, partial(taking.finish, call), until=until)
            return False

    def _announce(self, limits: Limits) -> None:
        die_after(limits.time_limit.total_seconds() if limits.time_limit else None)
        with self._lock:
            tell(self._pipe, limits)

    @contextmanager
    def holding(self, record: HeldRecord) -> Iterator[None]:
        with self._lock:
            self._held.append(record)
            tell(self._pipe, Holding(self._held))
        try:
            yield
        finally:
            with self._lock:
                self._held.remove(record)
                tell(self._pipe, Holding(self._held))


def account_for(death: Death) -> None:
    until = setbacks.keep_trying_until()
    for record in reversed(death.held):
        with_retries(record.alias, record.abandon, until=until)
    lane = death.call.lane
    with tenants.in_place(lane.alias, lane.schema):
        setback = Setback(failure=death.cause, was_cut_off=True)
        setbacks.record(death.call, setback, death.limits.give_up_after)
