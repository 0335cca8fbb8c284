"""A record's state as its caller may know it."""

from typing import Any

from django.db.models import Case, Q, Value, When

from ..models import ABANDONED, FAILED, FINISHED, INTERRUPTED, Mode, Record, State, UtcNow

_STATE = Case(
    When(state__in=FINISHED, then=Value("completed")),
    When(FAILED | ABANDONED, then=Value("indeterminate")),
    When(INTERRUPTED, then=Value("interrupted")),
    default=Value("running"),
)
# A running receipt may yet roll back, and an expired key is free.
_AS_GOOD_AS_NONE = Q(state=State.RUNNING, mode=Mode.RECEIPT) | Q(expires_at__lte=UtcNow())


def state_of(alias: str, digest: str) -> dict[str, Any] | None:
    records = Record.objects.using(alias)
    found = records.filter(digest=digest).exclude(_AS_GOOD_AS_NONE)
    row = found.values_list(_STATE, "command_id", "response_status", "created_at").first()
    if row is None:
        return None
    state, command_id, status, created_at = row
    if state == "interrupted" and records.indeterminate().filter(operation_id=command_id).exists():
        state = "indeterminate"
    return {"state": state, "command_id": command_id, "status": status, "created_at": created_at}
