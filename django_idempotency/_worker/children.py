"""What the supervisor keeps about each of its children."""

import math
import time
from collections.abc import Collection

from django.db import connections

from .._calls.taking import Call
from .._engine.functions import Limits
from .._engine.watching import HeldRecord
from .._text import dotted_name
from .clerk import SECONDS_TO_ANSWER, Answer, Clerk, Order
from .processes import Child
from .runner import Death, Reconnect, Runner

# A call that has run for this long may go on for much longer.
_STUCK_SECONDS = 0.5


class RunnerProcess(Child):
    def __init__(self) -> None:
        super().__init__(dotted_name(Runner))
        self.job: Call | Death | None = None
        # When its job began, or its last one ended.
        self.since = time.monotonic()
        self.limits = Limits()
        self.held: list[HeldRecord] = []
        self.is_storing = False
        self.is_used = False
        # The databases that have had an outage since its last job.
        self.outages: set[str] = set()

    @property
    def is_idle(self) -> bool:
        return self.job is None and super().is_idle

    @property
    def call(self) -> Call | None:
        return self.job if isinstance(self.job, Call) else None

    @property
    def is_stuck(self) -> bool:
        return self.call is not None and time.monotonic() - self.since > _STUCK_SECONDS

    def begin(self, job: Call | Death) -> None:
        self.job = job
        self.since = time.monotonic()
        self.held = []
        self.is_used = True
        self.is_storing = False
        self.set_limits(Limits())
        while self.outages:
            self.send(Reconnect(self.outages.pop()))
        self.send(job)

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        seconds = limits.time_limit.total_seconds() if limits.time_limit else math.inf
        self.kill_at(self.since + seconds, f"it was killed at its time_limit of {seconds:g} s")

    def let_store(self, seconds: float) -> None:
        self.is_storing = True
        self.kill_at(time.monotonic() + seconds, "its database did not take its outcome")

    def end(self) -> None:
        self.job = None
        self.since = time.monotonic()
        self.held = []
        self.kill_at(math.inf, "")


class ClerkProcess(Child):
    def __init__(self, alias: str, queues: Collection[str]) -> None:
        super().__init__(dotted_name(Clerk), alias, queues)
        self.alias = alias
        self.is_sqlite = connections[alias].vendor == "sqlite"
        # The one that it has yet to answer.
        self.order: Order | None = None
        self.next_poll = 0.0
        self.last_renewal = 0.0
        # After an outage, the holds must be renewed before anything more is taken.
        self.owes_renewal = False
        self.last_heard = time.monotonic()

    @property
    def is_idle(self) -> bool:
        return self.order is None and super().is_idle

    def begin(self, order: Order) -> None:
        self.order = order
        if not self.is_sqlite:  # There it may be waiting for a call's own transaction.
            self.kill_at(time.monotonic() + SECONDS_TO_ANSWER, "it did not answer")
        self.send(order)

    def end(self, answer: Answer) -> Order:
        order = self.order
        assert order
        self.order = None
        self.kill_at(math.inf, "")
        if order.is_poll:
            self.next_poll = time.monotonic() + answer.seconds_to_next_poll
        if answer.is_outage:
            self.owes_renewal = True
        else:
            self.owes_renewal = self.owes_renewal and not (order.running or order.held)
            self.last_heard = time.monotonic()
        return order
