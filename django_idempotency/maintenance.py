"""Housekeeping that a task queue can call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from django.db import connections, transaction
from django.db.models import BooleanField, Q
from django.db.models.expressions import RawSQL

from . import _settings
from ._calls import worker
from ._clock import UtcNow
from ._engine.store import delete_rows, finished_steps
from ._phases import FINISHED
from .models import Reconciliation, Record, Reservation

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
