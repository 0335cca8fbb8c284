"""The writes that attempts, operators and the purge have in common."""

from datetime import timedelta
from typing import Any

from .._ids import new_id
from ..models import Reconciliation, Record, State, UtcNow
from .rows import Claim, Result

_AUDITED = (
    "digest",
    "mode",
    "key",
    "command_id",
    "request_id",
    "actor",
    "view_name",
    "method",
    "path",
)


def completion(response: Result, retention: timedelta | None, *, hidden: bool) -> dict[str, Any]:
    return {
        "state": State.COMPLETED,
        "object_hidden": hidden,
        "completed_at": UtcNow(),
        "expires_at": retention and UtcNow() + retention,
        **response.columns(),
    }


def audit(
    alias: str, subject: Claim | Record | Reconciliation, action: str, **columns: Any
) -> None:
    identity = {name: getattr(subject, name) for name in _AUDITED}
    entry = Reconciliation(id=new_id(), action=action, created_at=UtcNow(), **identity, **columns)
    # Unlike save(), this hands no response body to the project's post_save receivers.
    Reconciliation.objects.using(alias).bulk_create([entry])


def delete_rows(queryset: Any) -> int:
    """One DELETE with the queryset's conditions.

    If anything listens to the deletion signals, `delete()` selects first and then deletes by
    primary key, which would take a record that had changed in between.
    """
    return queryset._raw_delete(queryset.db)
