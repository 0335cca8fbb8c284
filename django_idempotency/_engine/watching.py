"""What a worker learns of the records that a queued call's attempt holds.

A supervisor can see whether the call's process is alive. So it keeps those records running for as
long as it is, and ends them once it is not.
"""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from typing import NamedTuple

from django.db.models import Q

from .._clock import UtcNow
from .._phases import State
from . import queries, tenants


class HeldRecord(NamedTuple):
    """It is announced before its claim, so the record may be missing, or be another attempt's."""

    alias: str
    schema: str
    digest: str
    # The attempt's lease, or its command id if it has none.
    holder: str
    abandon_after: timedelta

    def keep_running(self) -> None:
        is_wearing_out = Q(abandon_at__lt=UtcNow() + self.abandon_after * 0.9)
        self._update(is_wearing_out, abandon_at=UtcNow() + self.abandon_after)

    def abandon(self) -> None:
        """It gets no `failure`, which a reconciler would take for the provider's answer."""
        self._update(Q(), abandon_at=UtcNow(), failed_at=UtcNow())

    def _update(self, condition: Q, **columns: object) -> None:
        is_ours = Q(lease=self.holder) | Q(lease=None, command_id=self.holder)
        is_open = Q(state=State.RUNNING, failed_at=None)
        with tenants.in_place(self.alias, self.schema):
            queries.by_key(self.alias, self.digest, is_ours & is_open & condition).update(**columns)


class Watcher:
    """This one is for a call that runs without a supervisor."""

    is_supervisor = False

    def holding(self, record: HeldRecord) -> AbstractContextManager[None]:
        return nullcontext()

    def storing(self, for_at_most: timedelta) -> None:
        """The call's function has ended, and only its outcome is left to store."""


# It is set only inside a queued call.
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def is_in_queued_call() -> bool:
    return watcher.get() is not None


def is_supervised() -> bool:
    current = watcher.get()
    return current is not None and current.is_supervisor


def holding(record: HeldRecord) -> AbstractContextManager[None]:
    current = watcher.get()
    return current.holding(record) if current else nullcontext()


def storing(for_at_most: timedelta) -> None:
    current = watcher.get()
    if current:
        current.storing(for_at_most)
