"""`status_of`: what has become of one of the caller's own keys."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Literal
from uuid import UUID

from django.db.models import Case, Q, Value, When

from .. import _settings
from .._http import keys
from .._http.policy import Policy
from .._http.threads import load_user
from .tables import is_routed_to_ninja


@dataclass(frozen=True, kw_only=True)
class KeyStatus:
    state: Literal["running", "interrupted", "indeterminate", "completed"]
    command_id: UUID
    # Of the stored response, once there is one.
    status: int | None
    created_at: datetime


def status_of(request: Any, key: str | int | UUID, policy: Policy) -> KeyStatus | None:
    """None if this caller has no record under the key. `policy` is that of the view it went to."""
    from .._clock import UtcNow
    from .._engine.tenants import of_this_tenant
    from .._phases import FINISHED, Mode, Phase, in_phase
    from ..models import Record

    load_user(request)
    reading = keys.Reading(
        is_routed_to_ninja(request) and getattr(request, "auth", None) is not None
    )
    digests = reading.digests(request, policy, partial(keys.valid_key, key, policy.key_format))
    if not digests[0]:
        return None  # A write with this key, from this caller, would have been refused.
    records = Record.objects.using(_settings.database(policy.using, request))
    state = Case(
        When(state__in=FINISHED, then=Value("completed")),
        When(
            in_phase(Phase.INDETERMINATE) | in_phase(Phase.ABANDONED), then=Value("indeterminate")
        ),
        When(in_phase(Phase.INTERRUPTED), then=Value("interrupted")),
        default=Value("running"),
    )
    # A running receipt may yet roll back, and an expired key is free.
    as_good_as_none = Q(mode=Mode.RECEIPT, completed_at=None) | Q(expires_at__lte=UtcNow())
    found = records.filter(digest__in=digests).exclude(as_good_as_none).order_by("created_at")
    found = found.filter(Q(digest=digests[0]) | Q(schema_name=None), of_this_tenant(records.db))
    if not (row := found.values_list(state, "command_id", "response_status", "created_at").first()):
        return None
    now, command_id, status, created_at = row
    if now == "interrupted" and records.indeterminate().filter(operation_id=command_id).exists():
        now = "indeterminate"
    return KeyStatus(state=now, command_id=command_id, status=status, created_at=created_at)
