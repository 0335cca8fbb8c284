"""A process that does all of the supervisor's reading and writing in one database."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection

from django.db import Error, connections, reset_queries

from .. import _settings
from .._calls import taking
from .._calls.handing_over import hand_over_due
from .._calls.lanes import Lane, due_lanes
from .._calls.taking import Call
from .._engine import tenants
from .._engine.functions import Limits
from .._engine.transactions import discard_connection, is_contention, is_transient
from .._engine.watching import HeldRecord
from .._text import dotted_name
from .processes import die_after

# A clerk that takes longer than this has a dead connection, and is replaced.
SECONDS_TO_ANSWER = 30
_POLL_SECONDS = 0.07
_SECONDS_AFTER_AN_ERROR = 1


@dataclass
class Order:
    # Calls to delete, to give back, and to go on holding with their records.
    done: list[Call] = field(default_factory=list)
    unstarted: list[Call] = field(default_factory=list)
    running: list[tuple[Call, Limits]] = field(default_factory=list)
    held: list[HeldRecord] = field(default_factory=list)
    # How many calls to take from each lane.
    take: dict[Lane, int] = field(default_factory=dict)
    # The ids of calls that it must not take, even if they are due.
    in_hand: list[str] = field(default_factory=list)
    is_poll: bool = False


@dataclass
class Answer:
    taken: list[Call] = field(default_factory=list)
    # After a poll: the lanes that have due calls, and when to poll again.
    due: list[Lane] = field(default_factory=list)
    seconds_to_next_poll: float = _POLL_SECONDS
    errors: list[str] = field(default_factory=list)
    # The server is gone or has failed over, so the runners' connections are of no use either.
    is_outage: bool = False


class Clerk:
    def __init__(self, pipe: Connection, alias: str, queues: Collection[str]) -> None:
        self._alias = alias
        self._queues = queues
        self._answer = Answer()
        # By schema: the writes that are yet to succeed, and the end of the pause after an error.
        self._owed: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._resting_until: dict[str, float] = {}
        self._outage_until = 0.0

    def __call__(self, order: Order) -> Answer:
        if connections[self._alias].vendor != "sqlite":
            die_after(SECONDS_TO_ANSWER)
        reset_queries()
        self._answer = Answer()
        for record in order.held:
            self._in(record.schema, record.keep_running)
        for call, limits in order.running:
            self._in(call.lane.schema, partial(taking.keep_holding, call, limits))
        self._write_back(order)
        for lane, most in order.take.items():
            self._in(lane.schema, partial(self._take, lane, most, order.in_hand))
        if order.is_poll:
            self._in("", self._poll)
        self._answer.is_outage = self._outage_until > time.monotonic()
        return self._answer

    def _write_back(self, order: Order) -> None:
        for schema in {call.lane.schema for call in order.done}:
            calls = [call for call in order.done if call.lane.schema == schema]
            self._owed[schema].append(partial(taking.delete, calls))
        for call in order.unstarted:
            self._owed[call.lane.schema].append(partial(taking.give_back, call))
        for schema, writes in self._owed.items():
            while writes and self._in(schema, writes[0]):
                del writes[0]

    def _take(self, lane: Lane, most: int, in_hand: list[str]) -> None:
        self._answer.taken += taking.take_batch(lane, most, in_hand)

    def _poll(self) -> None:
        places = tenants.places([self._alias])
        # Each tenant's table costs a statement, and an idle worker must stay cheap.
        self._answer.seconds_to_next_poll = min(_POLL_SECONDS * max(len(places), 1), 1)
        for _alias, schema in places:
            self._in(schema, partial(self._poll_table, schema))

    def _poll_table(self, schema: str) -> None:
        if not _settings.queue():
            self._answer.due += due_lanes(self._alias, schema, self._queues)
        elif hand_over_due(self._alias, self._queues):
            self._answer.seconds_to_next_poll = 0

    def _in(self, schema: str, work: Callable[[], None]) -> bool:
        """Whether it succeeded. A schema that has failed holds up no other."""
        if time.monotonic() < self._resting_until.get(schema, 0):
            return False
        with self._surviving(schema), tenants.in_place(self._alias, schema):
            work()
            return True
        return False

    @contextmanager
    def _surviving(self, schema: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if is_contention(error):
                return
            self._resting_until[schema] = time.monotonic() + _SECONDS_AFTER_AN_ERROR
            place = f"{self._alias}.{schema}" if schema else self._alias
            self._answer.errors.append(f"The database {place!r} raised {dotted_name(error)}.")
            if is_transient(error):
                self._outage_until = self._resting_until[schema]
            discard_connection(self._alias)  # After a failover it may still work, but only to read.
