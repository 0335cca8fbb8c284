"""`status_of`: what has become of one of the caller's own keys."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from .. import _ids, _settings
from .._http import keys
from .._http.policy import Policy
from .._http.readings import Reader
from .._http.threads import load_user
from .._phases import Mode, Phase
from .tables import is_routed_to_ninja

_State = Literal["running", "interrupted", "indeterminate", "completed"]
# An expired key is free, so it has no state.
_STATES: dict[str, _State] = {
    Phase.RUNNING: "running",
    Phase.INTERRUPTED: "interrupted",
    Phase.ABANDONED: "indeterminate",
    Phase.BLOCKED: "indeterminate",
    Phase.INDETERMINATE: "indeterminate",
    Phase.COMPLETED: "completed",
    Phase.HOOK_FAILED: "completed",
}


@dataclass(frozen=True, kw_only=True)
class KeyStatus:
    """What `status_of` gives.

    Attributes:
        state: A retry resumes an "interrupted" operation. An "indeterminate" one needs a person.
        command_id: The id of the operation's record.
        status: That of the stored response, or None until there is one.
        created_at: When the first attempt began.
    """

    state: _State
    command_id: UUID
    status: int | None
    created_at: datetime


def status_of(request: Any, key: str | int | UUID, policy: Policy) -> KeyStatus | None:
    """What has become of a key that this request's caller has used, for a status endpoint.

    Args:
        request: The authenticated request that asks. It sees only keys in its own scope.
        key: The key that the caller sent with its write.
        policy: That of the view which the write went to.

    Returns:
        None if the caller has no record under the key, so that a retry would run.
    """
    # These import the models, and the package's root must not.
    from .._engine import format_1, tenants
    from ..models import Record

    load_user(request)
    has_ninjas_auth = is_routed_to_ninja(request) and getattr(request, "auth", None) is not None
    reader = Reader(
        request,
        policy,
        lambda spelling: keys.valid_key(key, policy.key_format),
        auth_names_caller=has_ninjas_auth,
    )
    digest = reader.digest_if_valid(_ids.TODAY)
    if digest is None:
        return None  # A write with this key, from this caller, would have been refused.
    alias = _settings.database(policy.using, request)
    digest = format_1.stored_digest(alias, reader.digest_if_valid) or digest
    records = Record.objects.using(alias).filter(tenants.of_this_tenant(alias), digest=digest)
    record = (
        records.only("mode", "command_id", "response_status", "created_at").with_phase().first()
    )
    if record is None or record.phase not in _STATES:
        return None
    if record.phase == Phase.RUNNING and record.mode == Mode.RECEIPT:
        return None  # It may yet roll back.
    return KeyStatus(
        state=_STATES[record.phase],
        command_id=record.command_id,
        status=record.response_status,
        created_at=record.created_at,
    )
