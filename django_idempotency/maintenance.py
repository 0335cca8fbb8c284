"""Housekeeping that a task queue can call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from django.db import connections, transaction

from . import _settings
from ._columns import SPELLINGS
from ._db.writes import delete_rows, finished_steps
from .models import FINISHED, Record, Reservation, State

__all__ = ["PurgeResult", "purge_expired"]

_MAX_BATCH_SIZE = 10_000


@dataclass(frozen=True, kw_only=True)
class PurgeResult:
    deleted: int
    indeterminate: int


def purge_expired(
    *,
    database: str | None = None,
    batch_size: int = 1000,
    dry_run: bool = False,
    progress: Callable[[int], object] | None = None,
) -> PurgeResult:
    """Delete the completed records that are past their retention, with their steps.

    `progress` is called after each batch with the number deleted so far.
    """
    if not 1 <= batch_size <= _MAX_BATCH_SIZE:
        raise ValueError(f"The batch size must be from 1 to {_MAX_BATCH_SIZE}.")
    deleted = indeterminate = 0
    for alias in _settings.chosen_databases(database):
        expired = Record.objects.using(alias).expired()
        if dry_run:
            deleted += expired.count()
        else:
            # One state at a time, so that the index gives the rows in order.
            for state in FINISHED:
                with_steps = state == SPELLINGS[State.COMPLETED]
                in_state = expired.filter(state=state)
                for count in _delete_in_batches(in_state, batch_size, with_steps=with_steps):
                    deleted += count
                    if progress:
                        progress(deleted)
        indeterminate += Reservation.objects.using(alias).indeterminate().count()
    return PurgeResult(deleted=deleted, indeterminate=indeterminate)


def _delete_in_batches(expired: Any, size: int, *, with_steps: bool) -> Iterator[int]:
    # Skipping locked rows keeps a purge from waiting for a request or for another purge.
    # SQLite has no row locks, and fails a transaction that reads before it writes.
    can_lock = connections[expired.db].features.has_select_for_update_skip_locked
    ordered = expired.order_by("expires_at").values_list("expires_at", "digest")
    remaining = ordered = ordered.select_for_update(skip_locked=True) if can_lock else ordered
    while True:
        with transaction.atomic(expired.db) if can_lock else nullcontext():
            if not (batch := list(remaining[:size])):
                return
            operations = expired.filter(digest__in=[digest for _, digest in batch])
            # First, so that a purge which stops in between leaves no step without its operation.
            for steps in finished_steps(operations) if with_steps else ():
                delete_rows(steps)
            count = delete_rows(operations)
        yield count
        if len(batch) < size:
            return
        # Starting over instead would walk the index entries of all that was deleted before.
        remaining = ordered.filter(expires_at__gte=batch[-1][0])
