"""Keeps the place of a call that is about to be deleted, if no record will tell who queued it."""

from datetime import datetime

from ..models import PastCall, QueuedCall, Record
from .taking import Call


def keep_duplicate(call: Call) -> None:
    """Another call, which another operation may have queued, has made its key's record."""
    records = Record.objects.using(call.lane.alias).filter(digest=call.digest)
    for record in records.exclude(parent_id=call.parent_id).only("expires_at"):
        for stored in call.row().defer("arguments", "failure_details"):
            _keep(stored, was_discarded=False, expires_at=record.expires_at)


def keep_discarded(call: QueuedCall) -> None:
    _keep(call, was_discarded=True, expires_at=None)


def _keep(call: QueuedCall, *, was_discarded: bool, expires_at: datetime | None) -> None:
    if call.parent_id is None:
        return
    past = PastCall(
        id=call.pk,
        name=call.name,
        digest=call.digest,
        parent_id=call.parent_id,
        schema_name=call.schema_name,
        was_discarded=was_discarded,
        created_at=call.created_at,
        expires_at=expires_at,
    )
    # An earlier attempt may have died just after it had done this.
    PastCall.objects.using(call._state.db).bulk_create([past], ignore_conflicts=True)
