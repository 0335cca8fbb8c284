"""Runs the calls that the operation under test has queued."""

from __future__ import annotations

from typing import Any

from .. import _settings
from .._calls import worker
from .._clock import UtcNow
from ..models import QueuedCall
from .crash import Crash


class NewCalls:
    """Those that are queued from now on."""

    def __init__(self) -> None:
        self._earlier: set[object] = set()
        self._earlier = {call.pk for call in self.remaining()}

    def remaining(self) -> list[QueuedCall]:
        tables = (QueuedCall.objects.using(alias) for alias in _settings.databases())
        calls = (call for table in tables for call in table.order_by("due_at"))
        return [call for call in calls if call.pk not in self._earlier]

    def run(self, crash: Crash | None = None) -> None:
        """Each once, and the delayed ones last. A call that queues itself with `after` stops."""
        tried: set[object] = set()
        for is_first_pass in (True, False):
            delayed = [] if is_first_pass else self.remaining()
            while calls := [
                call
                for call in self.remaining()
                if call.pk not in tried and (call.attempts or _is_due(call) or call in delayed)
            ]:
                for call in calls:
                    tried.add(call.pk)
                    if crash:
                        crash.call = call.name
                    _row_of(call).exclude(due_at=None).update(due_at=UtcNow())
                    worker.run(call)


def _row_of(call: QueuedCall) -> Any:
    return QueuedCall.objects.using(call._state.db).filter(pk=call.pk)


def _is_due(call: QueuedCall) -> bool:
    return _row_of(call).due().exists()
