"""An interrupted operation whose code is no longer resumable, since a deploy has changed its mode.

Its finished steps cannot be skipped now, so a person decides whether it may run from its start.
"""

from django.db import transaction

from .. import signals
from .._ids import new_id
from .._phases import STOPPED, Mode, State, has_phase
from ..models import Record
from . import queries
from .store import Store

NO_LONGER_RESUMABLE = "its code is no longer resumable, so a release runs it from its start"


def free_if_released(store: Store) -> bool:
    """After a refusal. True if the key is now free, and otherwise it waits for a person."""
    row = store.attempt.ending.row
    if row is None or row.mode != Mode.RESUMABLE or store.operation.rules.mode == "resumable":
        return False
    record = store.with_key(has_phase(*STOPPED), command_id=row.command_id).first()
    if record is None or record.steps.in_the_way().exists():
        return False  # One of its steps has to be settled first.
    as_read = store.with_key(has_phase(*STOPPED), lease=record.lease)
    if record.failure != NO_LONGER_RESUMABLE:
        # The new lease turns away a release by someone who has not read this.
        if as_read.update(state=State.INDETERMINATE, failure=NO_LONGER_RESUMABLE, lease=new_id()):
            store.attempt.announce(
                signals.became_indeterminate,
                reason=NO_LONGER_RESUMABLE,
                command_id=record.command_id,
            )
        return False
    if record.state == State.INDETERMINATE:
        return False  # Only a release changes that.
    with transaction.atomic(store.alias):
        if not queries.delete_rows(as_read):
            return False
        queries.close_steps(store.alias, record.command_id)
        steps = Record.objects.using(store.alias).filter(operation_id=record.command_id)
        queries.expire_if_orphaned(steps, record.command_id)
    return True
