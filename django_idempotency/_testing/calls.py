"""Runs the calls that the operation under test has queued."""

from __future__ import annotations

from .. import _settings
from .._calls import sweeping
from .._calls.lanes import calls_in
from .._clock import UtcNow
from .._phases import CallPhase, in_call_phase
from ..models import QueuedCall, QueuedCallQuerySet
from .crash import Crash


class NewCalls:
    """The calls that are queued after this object is made."""

    def __init__(self) -> None:
        self._earlier_ids = {call.pk for call in _all_calls()}

    def remaining(self) -> list[QueuedCall]:
        return [call for call in _all_calls() if call.pk not in self._earlier_ids]

    def run(self, crash: Crash | None = None) -> None:
        """Try each call once, and the delayed ones last.

        A delayed call that one of those queues is left, or a call that queues itself would never
        let this end.
        """
        tried_ids: set[object] = set()
        self._run_ready(tried_ids, crash, delayed=[])
        self._run_ready(tried_ids, crash, delayed=self.remaining())

    def _run_ready(
        self, tried_ids: set[object], crash: Crash | None, delayed: list[QueuedCall]
    ) -> None:
        # A call may queue others, so look again until none is left.
        while True:
            untried = [call for call in self.remaining() if call.pk not in tried_ids]
            ready = [call for call in untried if _is_ready(call) or call in delayed]
            if not ready:
                return
            for call in ready:
                tried_ids.add(call.pk)
                if crash:
                    crash.call = call.name
                _run_now(call)


def _run_now(call: QueuedCall) -> None:
    row = _row_of(call).exclude(in_call_phase(CallPhase.GIVEN_UP))
    row.update(due_at=UtcNow())
    sweeping.serve_now(row, schema="")


def _row_of(call: QueuedCall) -> QueuedCallQuerySet:
    return calls_in(str(call._state.db)).filter(pk=call.pk)


def _all_calls() -> list[QueuedCall]:
    calls: list[QueuedCall] = []
    for alias in _settings.databases():
        calls += QueuedCall.objects.using(alias).order_by("created_at", "id")
    return calls


def _is_ready(call: QueuedCall) -> bool:
    """Whether the call is due, or waits only for the pause after an earlier attempt."""
    return call.attempts > 0 or _row_of(call).due().exists()
