"""Signals for metrics and alerts. Each passes one `event`, once its fact is committed."""

from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from django.dispatch import Signal

__all__ = [
    "Event",
    "became_indeterminate",
    "completed",
    "key_missing",
    "reconciled",
    "refused",
    "replayed",
]


@dataclass(frozen=True, kw_only=True)
class Event:
    mode: str
    key: str | None
    command_id: UUID | None
    request_id: str
    view_name: str
    database: str | None
    status: int | None
    reason: str
    # Who called. Only `key_missing` says.
    actor: str = ""
    # How long the attempt had taken. None for `reconciled` and `key_missing`.
    duration: timedelta | None = None


completed = Signal(use_caching=True)
replayed = Signal(use_caching=True)
refused = Signal(use_caching=True)
became_indeterminate = Signal(use_caching=True)
reconciled = Signal(use_caching=True)
key_missing = Signal(use_caching=True)
