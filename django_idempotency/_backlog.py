"""The counts of unfinished work, for `idempotency_status` and the admin's front page."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.db.models import Count, Max, Min, Q

from ._clock import UtcNow
from ._engine import tenants
from ._engine.tenants import seen_from_here
from .models import QueuedCall, Reconciliation, Record


@dataclass
class _Backlog:
    running: int = 0
    indeterminate: int = 0
    abandoned: int = 0
    interrupted: int = 0
    late_results: int = 0
    overdue_calls: int = 0
    failing_calls: int = 0
    given_up_calls: int = 0
    # How long the longest of them has been stuck. One that is simply running is not.
    oldest: timedelta | None = None

    def add(self, name: str, rows: Any, since: str = "created_at") -> None:
        found = rows.aggregate(count=Count("*"), first=Min(since), now=Max(UtcNow()))
        setattr(self, name, getattr(self, name) + found["count"])
        if found["first"]:
            self.oldest = max(found["now"] - found["first"], self.oldest or timedelta(0))


def _backlog(aliases: Sequence[str], *, every_schema: bool = False) -> _Backlog:
    total = _Backlog()
    for alias, schema in tenants.places(aliases) if every_schema else [(a, "") for a in aliases]:
        with tenants.in_place(alias, schema):
            _count(total, alias, Q() if every_schema else seen_from_here(alias))
    return total


def _count(total: _Backlog, alias: str, seen: Q) -> None:
    records = Record.objects.using(alias).filter(seen)
    entries = Reconciliation.objects.using(alias).filter(seen)
    calls = QueuedCall.objects.using(alias).filter(seen)
    running = records.running().filter(operation_id=None)
    total.running += running.filter(stalls=None).count()
    total.add("indeterminate", records.failed())
    total.add("abandoned", records.abandoned())
    total.add("interrupted", records.interrupted())
    # Or one that fails on every retry would pass whenever a retry is under way.
    total.add("interrupted", running.exclude(stalls=None))
    total.add("late_results", entries.filter(needs_attention=True))
    total.add("overdue_calls", calls.due(), "due_at")
    total.add("failing_calls", calls.failing(), "failing_since")
    total.add("given_up_calls", calls.given_up(), "failing_since")
