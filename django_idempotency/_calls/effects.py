"""Queueing and cancelling are writes of their caller's: which transaction, and whose effect."""

from dataclasses import dataclass

from django.core.exceptions import ImproperlyConfigured

from .._engine.context import callers
from .._engine.transactions import aliases_in_transaction, in_transaction, when_committed
from ..models import QueuedCall


def require_same_transaction(alias: str, name: str) -> None:
    open_on = aliases_in_transaction()
    apart = [each for each in open_on if each != alias]
    if alias in open_on:
        # It commits with that one. But a caller's receipt must be able to take it back, too.
        of_receipts = {each.operation.alias for each in callers() if each.operation.is_receipt}
        apart = [each for each in apart if each in of_receipts]
    if apart:
        raise ImproperlyConfigured(
            f"A call of {name} is stored in {alias!r}, so it cannot commit with the "
            f"transaction on {apart[0]!r}. Give the function using={apart[0]!r}."
        )


def count_as_effect(alias: str, call_id: str, *, is_insert: bool) -> None:
    """A receipt's calls roll back with it. Any other operation must keep its key."""
    keepers = [
        caller
        for caller in callers()
        if caller.operation.has_key and not caller.operation.is_receipt
    ]
    if not keepers:
        return
    commit = _Commit(alias, call_id, is_insert)
    when_committed(alias, commit.hear)
    for keeper in keepers:
        keeper.work.queue_call(commit.has_happened)


@dataclass
class _Commit:
    """Neither the hook nor the row tells of it alone.

    A hook is skipped if an earlier one raises, and the row may have been run and deleted.
    """

    alias: str
    call_id: str
    is_insert: bool
    is_heard: bool = False

    def hear(self) -> None:
        self.is_heard = True

    def has_happened(self) -> bool:
        if self.is_heard:
            return True
        if in_transaction(self.alias):
            return False
        return (
            QueuedCall.objects.using(self.alias).filter(pk=self.call_id).exists() == self.is_insert
        )
