"""A process that runs one call after another, each on its main thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from django.db import Error, close_old_connections, reset_queries
from django.db.transaction import TransactionManagementError

from .._calls import registry, running, setbacks, taking
from .._calls.setbacks import Setback
from .._calls.taking import Call
from .._engine import tenants
from .._engine.functions import TIME_LIMIT, Function, Limits
from .._engine.transactions import with_retries
from .._engine.watching import HeldRecord, Watcher
from .processes import GRACE_SECONDS, close_connections, die_after, tell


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


class Storing(NamedTuple):
    """The function has ended, so its time limit no longer applies."""

    seconds: float


class Reconnect(NamedTuple):
    """This database has had an outage, and each old connection to it would fail one call."""

    alias: str


class Finished(NamedTuple):
    # The call is to be deleted.
    is_done: bool = False
    # A block that the call left open may yet end, inside another call's transaction.
    is_spoilt: bool = False


class Runner(Watcher):
    is_supervisor = True

    def __init__(self, pipe: Connection) -> None:
        registry.import_functions()
        self._pipe = pipe
        self._held: list[HeldRecord] = []
        # A call may claim keys on several threads.
        self._lock = threading.Lock()

    def __call__(self, job: Call | Death | Reconnect) -> Finished | None:
        die_after(TIME_LIMIT.total_seconds())
        if isinstance(job, Reconnect):
            close_connections(job.alias)
            return None
        # Connections are treated as for a request.
        reset_queries()
        close_old_connections()
        try:
            if isinstance(job, Call):
                return self._run(job)
            account_for(job)
        except Error as error:
            setbacks.report_unstored(job if isinstance(job, Call) else job.call, error)
        finally:
            close_old_connections()
        return Finished()

    def _run(self, call: Call) -> Finished:
        function = running.find_function(call)
        if isinstance(function, Function) and function.limits != Limits():
            self._announce(function.limits)
        with tenants.in_place(call.lane.alias, call.lane.schema):
            outcome = running.run(call, function, self)
            if outcome.is_done and call.line:
                # Passing the turn on may have to wait for a lock, which the clerk must never do.
                until = setbacks.keep_trying_until()
                with_retries(call.lane.alias, partial(taking.finish, call), until=until)
        return Finished(
            is_done=outcome.is_done and not call.line,
            is_spoilt=isinstance(outcome.error, TransactionManagementError),
        )

    def storing(self, for_at_most: timedelta) -> None:
        seconds = for_at_most.total_seconds() + GRACE_SECONDS
        die_after(seconds)
        with self._lock:
            tell(self._pipe, Storing(seconds))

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
