"""Housekeeping that a task queue can call, and the counts that a monitor watches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.db import connections, transaction
from django.db.models import BooleanField, Count, Max, Min, Q
from django.db.models.expressions import RawSQL

from . import _settings
from ._calls import worker
from ._clock import UtcNow
from ._engine import tenants
from ._engine.store import delete_rows, finished_steps
from ._engine.tenants import seen_from_here
from ._phases import FINISHED, UNRESOLVED
from .models import QueuedCall, Reconciliation, Record, Reservation

__all__ = ["PurgeResult", "purge_expired", "run_due"]

_MAX_BATCH_SIZE = 10_000


@dataclass(frozen=True, kw_only=True)
class PurgeResult:
    deleted: int
    indeterminate: int
    audit_entries: int = 0


def run_due() -> int:
    """Try each queued call that is due, or hand it to IDEMPOTENCY_QUEUE. Gives their number."""
    return worker.serve_all()


def purge_expired(
    *,
    database: str | None = None,
    batch_size: int = 1000,
    dry_run: bool = False,
    progress: Callable[[int], object] | None = None,
) -> PurgeResult:
    """Delete what is past its retention: completed records, their steps, and audit entries.

    `progress` is called after each batch with the number of records deleted so far.
    """
    if not 1 <= batch_size <= _MAX_BATCH_SIZE:
        raise ValueError(f"The batch size must be from 1 to {_MAX_BATCH_SIZE}.")
    audit_retention = _settings.audit_retention()
    deleted = indeterminate = audit_entries = 0
    for alias in _settings.chosen_databases(database):
        expired = Record.objects.using(alias).expired()
        if dry_run:
            deleted += expired.count()
        else:
            # One state at a time, so that the index gives the rows in order.
            for state in FINISHED:
                for count in _delete_in_batches(
                    expired.filter(state=state), "expires_at", batch_size
                ):
                    deleted += count
                    if progress:
                        progress(deleted)
        if audit_retention is not None:
            old = Reconciliation.objects.using(alias).filter(
                created_at__lt=UtcNow() - audit_retention, needs_attention=None
            )
            audit_entries += (
                old.count() if dry_run else sum(_delete_in_batches(old, "created_at", batch_size))
            )
        indeterminate += Reservation.objects.using(alias).indeterminate().count()
    return PurgeResult(deleted=deleted, indeterminate=indeterminate, audit_entries=audit_entries)


def _delete_in_batches(expired: Any, time: str, size: int) -> Iterator[int]:
    # Skipping locked rows keeps a purge from waiting for a request or for another purge.
    # SQLite has no row locks, and fails a transaction that reads before it writes.
    connection = connections[expired.db]
    can_lock = connection.features.has_select_for_update_skip_locked
    # Primary keys are random, so each costs more to find as their index outgrows the cache.
    # PostgreSQL can name a row by its place instead, which holds for as long as it is locked.
    by_place = connection.vendor == "postgresql"
    ordered = expired.order_by(time).values_list(
        time, RawSQL("ctid::text", []) if by_place else "pk"
    )
    remaining = ordered = ordered.select_for_update(skip_locked=True) if can_lock else ordered
    while True:
        with transaction.atomic(expired.db) if can_lock else nullcontext():
            if not (batch := list(remaining[:size])):
                return
            names = [name for _, name in batch]
            rows = expired.filter(_at_places(names) if by_place else Q(pk__in=names))
            # First, so that a purge which stops in between leaves no step without its operation.
            if expired.model is Record:
                delete_rows(finished_steps(rows))
            count = delete_rows(rows)
        yield count
        if len(batch) < size:
            return
        # Starting over instead would walk the index entries of all that was deleted before.
        remaining = ordered.filter(**{f"{time}__gte": batch[-1][0]})


def _at_places(places: list[str]) -> RawSQL:
    return RawSQL("ctid = ANY(%s::tid[])", [places], output_field=BooleanField())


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
    # A committed receipt is never unresolved, so the index on the state is all these need.
    unresolved = records.filter(state__in=UNRESOLVED)
    running = unresolved.running().filter(operation_id=None)
    total.running += running.filter(stalls=None).count()
    total.add("indeterminate", unresolved.failed())
    total.add("abandoned", unresolved.abandoned())
    total.add("interrupted", unresolved.interrupted())
    # Or one that fails on every retry would pass whenever a retry is under way.
    total.add("interrupted", running.exclude(stalls=None))
    total.add("late_results", entries.filter(needs_attention=True))
    total.add("overdue_calls", calls.due(), "due_at")
    total.add("failing_calls", calls.failing(), "failing_since")
    total.add("given_up_calls", calls.given_up(), "failing_since")
