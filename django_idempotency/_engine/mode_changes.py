"""An interrupted operation whose code is no longer resumable, since a deploy has changed its mode.

Its finished steps cannot be skipped now, so a person decides whether it may run from its start.
"""

from django.db import transaction
from django.db.models import Q

from .. import signals
from .._phases import Phase, State, has_phase
from ..models import Reconciliation, Record
from . import queries
from .store import Store

NO_LONGER_RESUMABLE = "its code is no longer resumable, so a release runs it from its start"


def free_if_released(store: Store) -> bool:
    """After a refusal. True if the key is now free, and otherwise it waits for a person."""
    row = store.attempt.ending.row
    if row is None or row.phase != Phase.INTERRUPTED or store.operation.rules.mode == "resumable":
        return False
    record = store.with_key(command_id=row.command_id).interrupted().first()
    if record is None:
        return False  # One of its steps has to be settled first.
    as_read = store.with_key(has_phase(Phase.INTERRUPTED), Q(lease=record.lease))
    if not _is_released(record):
        if as_read.update(state=State.INDETERMINATE, failure=NO_LONGER_RESUMABLE):
            store.attempt.announce(
                signals.became_indeterminate,
                reason=NO_LONGER_RESUMABLE,
                command_id=record.command_id,
            )
        return False
    with transaction.atomic(store.alias):
        if not queries.delete_rows(as_read):
            return False
        queries.close_steps(store.alias, record.command_id)
        steps = Record.objects.using(store.alias).filter(operation_id=record.command_id)
        queries.expire_if_orphaned(steps, record.command_id)
    return True


def _is_released(record: Record) -> bool:
    """Since its last attempt. A release sets `abandon_at`, and then writes its entry."""
    entries = Reconciliation.objects.using(record._state.db).filter(command_id=record.command_id)
    released = entries.filter(action=Reconciliation.Action.RELEASED)
    return released.filter(created_at__gte=record.abandon_at).exists()
