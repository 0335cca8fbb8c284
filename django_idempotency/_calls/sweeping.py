"""Serving calls in the caller's own process: for `--once`, `run_due()` and a queue's task."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections

from .. import _settings, signals
from .._engine import tenants
from .._engine.functions import Function, Limits
from .._engine.rules import Rules
from .._engine.transactions import aliases_in_transaction, with_retries
from .._engine.watching import Watcher
from ..models import QueuedCallQuerySet
from . import lines, registry, running, taking
from .handing_over import hand_over_due
from .lanes import Lane, calls_in, due_lanes
from .queueing import place_mark
from .running import Outcome
from .taking import Call

_BATCH_SIZE = 20


class _CallError(Exception):
    """Carries a function's error past the code that would take it for an outage."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _never() -> bool:
    return False


class Sweep:
    """One pass over the due calls. It skips a database or a schema once that has failed."""

    def __init__(
        self,
        *,
        queues: Collection[str] = (),
        is_stopping: Callable[[], bool] = _never,
        raise_errors: bool = False,
        closes_connections: bool = False,
    ) -> None:
        self._queues = queues
        self._is_stopping = is_stopping
        self._raise_errors = raise_errors
        self._closes_connections = closes_connections
        self._served = 0
        # By database and schema.
        self._outages: dict[tuple[str, str], Error] = {}
        # The calls that it has served, and that are still in their table.
        self._kept_ids: set[str] = set()
        # Those that it could not serve, since an earlier call of their line has the turn.
        self._out_of_turn: set[str] = set()
        # In a long sweep those come due again. Each lane has nothing else before this time.
        self._unserved_from: dict[Lane, datetime] = {}

    def serve_all(self) -> int:
        """Serve each due call once, and those that they queue in turn. Gives their number."""
        registry.import_functions()
        try:
            while self._serve_round():
                pass
        except _CallError as failed:
            raise failed.error from failed.error.__cause__
        for outage in self._outages.values():
            raise outage
        return self._served

    def _serve_round(self) -> bool:
        """A batch from each lane, so that no backlog holds up another. False if none was due."""
        met_before = self._served + len(self._out_of_turn)
        for alias, schema in self._places():
            if (alias, schema) not in self._outages and not self._is_stopping():
                with self._surviving(alias, schema), tenants.in_place(alias, schema):
                    self._serve_table(alias, schema)
        return self._served + len(self._out_of_turn) > met_before

    def _places(self) -> list[tuple[str, str]]:
        places = []
        for alias in _settings.databases():
            if (alias, "") not in self._outages:
                with self._surviving(alias, ""):
                    places += tenants.places([alias])
        return places

    def _serve_table(self, alias: str, schema: str) -> None:
        if _settings.queue():
            self._served += hand_over_due(alias, self._queues)
            return
        for lane in due_lanes(alias, schema, self._queues):
            for call in self._unserved(lane):
                if not self._is_stopping():
                    self._serve(call)

    def _serve(self, call: Call) -> None:
        in_turn = in_its_turn(call)
        if in_turn is None:
            self._out_of_turn.add(call.id)
            return
        outcome = serve(in_turn)
        self._served += 1
        if self._closes_connections:
            _close_old_connections()
        if outcome.is_done:
            if call.line:  # The next in its line is due now, but from the time of its queueing.
                self._unserved_from.pop(call.lane, None)
            return
        self._kept_ids.add(call.id)
        if outcome.error is not None and self._raise_errors:
            raise _CallError(outcome.error)

    def _is_unserved(self, call: Call) -> bool:
        if call.is_out_of_turn:
            return call.id not in self._out_of_turn
        return call.id not in self._kept_ids

    def _unserved(self, lane: Lane) -> list[Call]:
        while True:
            due = lane.due_calls()
            if lane in self._unserved_from:
                due = due.filter(due_at__gte=self._unserved_from[lane])
            batch = taking.read(due, lane.schema, _BATCH_SIZE)
            unserved = [call for call in batch if self._is_unserved(call)]
            if unserved or len(batch) < _BATCH_SIZE:
                return unserved
            self._unserved_from[lane] = batch[-1].due_at + timedelta(microseconds=1)

    @contextmanager
    def _surviving(self, alias: str, schema: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._outages[alias, schema] = error


def _close_old_connections() -> None:
    """As after a request. One inside a transaction is a test's."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()


def in_its_turn(call: Call) -> Call | None:
    """The call as it may be served, or None if it has to wait for another of its line."""
    if not (call.line and call.is_out_of_turn):
        return call
    lines.put_in_order(call.lane.alias, call.line)
    in_turn = taking.read(call.row().due().exclude(turn=None), call.lane.schema, most=1)
    return in_turn[0] if in_turn else None


def serve_now(due: QueuedCallQuerySet, schema: str) -> Outcome | None:
    """Serve the one call that the queryset finds. None if it finds none."""
    found = taking.read(due, schema, most=1)
    if not found:
        return None
    call = in_its_turn(found[0])
    return serve(call) if call else Outcome(is_done=False)


def serve(call: Call) -> Outcome:
    """Make one attempt, unless another worker is quicker."""
    open_on = aliases_in_transaction()
    if open_on:
        raise ImproperlyConfigured(
            f"Each queued call must commit by itself, but a transaction is open on {open_on[0]!r}."
        )
    function = running.find_function(call)
    # Nobody renews this hold, so it is as long as the function may take.
    if isinstance(function, Function):
        is_taken = taking.take(call, function.rules.abandon_after, function.limits)
    else:
        is_taken = taking.take(call, Rules.abandon_after, Limits())
    if not is_taken:
        return Outcome(is_done=False)
    outcome = running.run(call, function, Watcher())
    if outcome.is_done:
        with_retries(call.lane.alias, partial(taking.finish, call))
    signals._raise_if_time_limit(outcome.error)
    return outcome


def serve_by_id(call_id: str) -> None:
    """For a task of the project's queue. The call may be gone by now, or not yet due."""
    registry.import_functions()
    for alias, schema in _likely_places(call_id):
        with tenants.in_place(alias, schema):
            outcome = serve_now(calls_in(alias).due().filter(pk=call_id), schema)
        if outcome and isinstance(outcome.error, SystemExit):
            raise outcome.error  # The queue's worker may be shutting down.
        if outcome:
            return


def _likely_places(call_id: str) -> list[tuple[str, str]]:
    places = tenants.places(_settings.databases())
    marked = [
        (alias, schema) for alias, schema in places if call_id.endswith(place_mark(alias, schema))
    ]
    if not marked:
        return places
    # A call in a shared table bears its tenant's mark, which may be another place's by chance.
    shared = [(alias, schema) for alias, schema in places if tenants.is_shared(schema)]
    return list(dict.fromkeys(marked + shared))
