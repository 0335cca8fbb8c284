"""`status_of`: what has become of one of the caller's own keys."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from .. import _ids, _settings, scopes
from .._core.attempt import Attempt
from .._core.context import IdempotencyContext
from .._core.operation import TurnedAway
from .._http import keys
from .._http.policy import Policy
from .django.users import load_user
from .ninja.routes import is_routed_to_ninja


@dataclass(frozen=True, kw_only=True)
class KeyStatus:
    state: Literal["running", "interrupted", "indeterminate", "completed"]
    command_id: UUID
    # Of the stored response, once there is one.
    status: int | None
    created_at: datetime


def status_of(request: Any, key: str | int | UUID, policy: Policy) -> KeyStatus | None:
    """None if this caller has no record under the key. `policy` is that of the view it went to."""
    from .._db.states import state_of  # Imports the models.

    text = str(key) if type(key) in (int, UUID) else key
    if not isinstance(text, str) or not keys.fits(text, policy.key_format):
        return None
    text = _ids.normalised(text)
    load_user(request)
    with _as_if_sent_with(request, text):
        try:
            scope = scopes._evaluate(policy.scope or _settings.scope(), request)
        except TurnedAway:
            return None  # A write from this caller would have been refused.
        alias = _settings.database(policy.using, request)
    found = state_of(alias, _ids.digest(scope, text))
    return KeyStatus(**found) if found else None


@contextmanager
def _as_if_sent_with(request: Any, key: str) -> Iterator[None]:
    """Give the request what a scope finds on a protected one."""
    lent: dict[str, object] = {"idempotency": IdempotencyContext(Attempt(_ids.new_id(), key))}
    if is_routed_to_ninja(request):
        lent[scopes._AUTH_NAMES_CALLER] = getattr(request, "auth", None) is not None
    attributes = vars(request)
    own = {name: attributes[name] for name in lent if name in attributes}
    attributes.update(lent)
    try:
        yield
    finally:
        for name in lent:
            del attributes[name]
        attributes.update(own)
