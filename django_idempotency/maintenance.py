"""Housekeeping that a task queue can call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta

from django.db import connections, transaction
from django.db.models import BooleanField, QuerySet
from django.db.models.expressions import RawSQL

from . import _settings
from ._calls.sweeping import Sweep
from ._clock import UtcNow
from ._engine.queries import delete_rows, finished_steps
from ._phases import FINISHED
from .models import PastCall, Reconciliation, Record, Reservation

__all__ = ["PurgeResult", "purge_expired", "run_due"]

_MAX_BATCH_SIZE = 10_000


@dataclass(frozen=True, kw_only=True)
class PurgeResult:
    """What `purge_expired()` did or, in a dry run, would have done.

    Attributes:
        deleted: How many expired records it deleted. The steps that went with them do not count.
        indeterminate: How many records wait to be reconciled. A purge never deletes those.
        audit_entries: How many audit entries it deleted, for being older than
            `IDEMPOTENCY_AUDIT_RETENTION`.
    """

    deleted: int
    indeterminate: int
    audit_entries: int = 0


def run_due(*, raise_errors: bool = False) -> int:
    """Try each queued call that is due, or hand it to `IDEMPOTENCY_QUEUE` if that is set.

    This is `idempotency_worker --once` as a function. It also serves the calls that those queue
    in turn. A call's failure is stored with it.

    Args:
        raise_errors: For tests: stop at the first call that raises, and raise its exception.

    Returns:
        How many calls it tried or handed over, whether or not they succeeded.

    Raises:
        django.db.Error: A database failed. The calls in the other databases were served first.
    """
    return Sweep(raise_errors=raise_errors).serve_all()


def purge_expired(
    *,
    database: str | None = None,
    batch_size: int = 1000,
    dry_run: bool = False,
    progress: Callable[[int], object] | None = None,
) -> PurgeResult:
    """Delete what is past its retention: completed records, their steps, and audit entries.

    It is safe to stop, and to run beside requests or another purge.

    Args:
        database: The alias of the one database to purge. By default it purges each of
            `IDEMPOTENCY_DATABASES`.
        batch_size: How many records or audit entries to delete at a time, from 1 to 10,000.
        dry_run: Count, but delete nothing.
        progress: Called after each batch of records, with the number deleted so far. A dry run
            does not call it.

    Returns:
        The counts, added up over the databases.

    Raises:
        ValueError: `batch_size` is out of range, or `database` is not in `IDEMPOTENCY_DATABASES`.
        ImproperlyConfigured: `IDEMPOTENCY_AUDIT_RETENTION` has an unusable value.
    """
    if not 1 <= batch_size <= _MAX_BATCH_SIZE:
        raise ValueError(f"The batch size must be from 1 to {_MAX_BATCH_SIZE}.")
    audit_retention = _settings.audit_retention()
    deleted = 0
    indeterminate = 0
    audit_entries = 0
    for alias in _settings.chosen_databases(database):
        if dry_run:
            deleted += Record.objects.using(alias).expired().count()
        else:
            for count in _purge_records(alias, batch_size):
                deleted += count
                if progress:
                    progress(deleted)
            _purge_past_calls(alias, batch_size)
        if audit_retention is not None:
            audit_entries += _purge_audit_trail(alias, audit_retention, batch_size, dry_run=dry_run)
        indeterminate += Reservation.objects.using(alias).indeterminate().count()
    return PurgeResult(deleted=deleted, indeterminate=indeterminate, audit_entries=audit_entries)


def _purge_records(alias: str, batch_size: int) -> Iterator[int]:
    expired = Record.objects.using(alias).expired()
    # The index is on the state and then the expiry, so it gives one state at a time in order.
    for state in FINISHED:
        yield from _delete_in_batches(expired.filter(state=state), "expires_at", batch_size)


def _purge_past_calls(alias: str, batch_size: int) -> int:
    expired = PastCall.objects.using(alias).filter(expires_at__lte=UtcNow())
    return sum(_delete_in_batches(expired, "expires_at", batch_size))


def _purge_audit_trail(alias: str, retention: timedelta, batch_size: int, *, dry_run: bool) -> int:
    entries = Reconciliation.objects.using(alias)
    # A late result stays until someone has noted it.
    old = entries.filter(created_at__lt=UtcNow() - retention, needs_attention=None)
    if dry_run:
        return old.count()
    return sum(_delete_in_batches(old, "created_at", batch_size))


def _delete_in_batches(
    rows: QuerySet[Record | Reconciliation | PastCall], time_field: str, batch_size: int
) -> Iterator[int]:
    """Delete the rows in order of `time_field`, and yield how many each batch deleted."""
    can_lock = connections[rows.db].features.has_select_for_update_skip_locked
    ordered = rows.order_by(time_field).values_list(time_field, _row_id(rows.db))
    if can_lock:
        # Skipping locked rows keeps a purge from waiting for a request or for another purge.
        ordered = ordered.select_for_update(skip_locked=True)
    remaining = ordered
    while True:
        # SQLite has no row locks, and fails a transaction that reads before it writes.
        with transaction.atomic(rows.db) if can_lock else nullcontext():
            batch = list(remaining[:batch_size])
            if not batch:
                return
            chosen = _with_row_ids(rows, [row_id for _time, row_id in batch])
            if rows.model is Record:
                # Steps go first, so that a purge that stops here leaves none without its operation.
                delete_rows(finished_steps(chosen))
            count = delete_rows(chosen)
        yield count
        if len(batch) < batch_size:
            return
        # Starting over would walk the index entries of all the rows that are already deleted.
        last_time, _last_id = batch[-1]
        remaining = ordered.filter(**{f"{time_field}__gte": last_time})


def _row_id(alias: str) -> RawSQL | str:
    """What to select so as to find a row again."""
    if connections[alias].vendor == "postgresql":
        # Primary keys are random, so each costs more to find as their index outgrows the cache.
        # A ctid is the row's place in the table, and holds for as long as the row is locked.
        return RawSQL("ctid::text", [])
    return "pk"


def _with_row_ids(
    rows: QuerySet[Record | Reconciliation | PastCall], row_ids: list[object]
) -> QuerySet[Record | Reconciliation | PastCall]:
    if connections[rows.db].vendor == "postgresql":
        return rows.filter(RawSQL("ctid = ANY(%s::tid[])", [row_ids], output_field=BooleanField()))
    return rows.filter(pk__in=row_ids)
