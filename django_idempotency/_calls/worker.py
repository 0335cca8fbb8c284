"""Finds the queued calls that are due, and runs them or hands them to the project's queue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from uuid import UUID

from django.db import Error
from django.db.models import QuerySet

from .. import _settings
from .._clock import UtcNow
from .._engine import tenants
from ..models import QueuedCall
from . import registry, running, schedule
from .handing_over import hand_over
from .queueing import place_mark

_BATCH_SIZE = 20


def _never() -> bool:
    return False


def serve_all(is_stopping: Callable[[], bool] = _never, *, raise_errors: bool = False) -> int:
    """Serve each due call once, and those that they queue in turn. Gives their number."""
    registry.import_functions()
    sweep = Sweep(is_stopping, raise_errors=raise_errors)
    try:
        while sweep.serve_round():
            pass
    except running.CallError as failed:
        raise failed.error from failed.error.__cause__
    for outage in sweep.outages.values():
        raise outage
    return sweep.served


class Sweep:
    """One pass over the due calls. It skips a database or a schema once that has failed."""

    def __init__(self, is_stopping: Callable[[], bool], *, raise_errors: bool = False) -> None:
        self.served = 0
        # By database and schema.
        self.outages: dict[tuple[str, str], Error] = {}
        self._is_stopping = is_stopping
        self._raise_errors = raise_errors
        # The calls that it has served, and that are still in their table.
        self._kept_ids: set[UUID] = set()

    def serve_round(self) -> bool:
        """A batch from each schema, so that no backlog holds up another. False if none was due."""
        served_before = self.served
        for alias, schema in self._places():
            if (alias, schema) not in self.outages:
                with self._surviving(alias, schema), tenants.in_place(alias, schema):
                    self._serve_batch(alias)
        return self.served > served_before

    def _places(self) -> list[tuple[str, str]]:
        places = []
        for alias in _settings.databases():
            if (alias, "") not in self.outages:
                with self._surviving(alias, ""):
                    places += tenants.places([alias])
        return places

    def _serve_batch(self, alias: str) -> None:
        calls = QueuedCall.objects.using(alias)
        has_queue = _settings.queue() is not None
        if has_queue:
            due = calls.filter(hand_over_at__lte=UtcNow()).order_by("hand_over_at")
        else:
            due = calls.due().order_by("due_at")
        for call in self._unserved(due):
            if self._is_stopping():
                return
            if has_queue:
                _hand_over_again(call)
                self._kept_ids.add(call.pk)
            elif not running.run(call, raise_errors=self._raise_errors):
                self._kept_ids.add(call.pk)
            self.served += 1

    def _unserved(self, due: QuerySet[QueuedCall]) -> list[QueuedCall]:
        """The next batch. In a long sweep, calls that have failed in it come due again."""
        batch = list(due[:_BATCH_SIZE])
        if any(call.pk in self._kept_ids for call in batch):
            # Those may be more than a statement has room for, so they are left out here.
            ids = (pk for pk in due.values_list("pk", flat=True) if pk not in self._kept_ids)
            return list(due.filter(pk__in=list(islice(ids, _BATCH_SIZE))))
        return batch

    @contextmanager
    def _surviving(self, alias: str, schema: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.outages[alias, schema] = error


def _hand_over_again(call: QueuedCall) -> None:
    """Unless another worker has been quicker."""
    handovers = call.handovers + 1
    as_read = running.row_of(call).filter(handovers=call.handovers, hand_over_at__lte=UtcNow())
    if as_read.update(hand_over_at=UtcNow() + schedule.pause_after(handovers), handovers=handovers):
        hand_over(str(call.pk))


def run_by_id(call_id: str) -> None:
    """For a task of the project's queue. The call may be gone by now, or not yet due."""
    registry.import_functions()
    for alias, schema in _likely_places(call_id):
        with tenants.in_place(alias, schema):
            call = QueuedCall.objects.using(alias).due().filter(pk=call_id).first()
            if call:
                running.run(call)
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
