"""The state machine: what a record can become, and what a duplicate is told.

    free --claim--> running --response stored-------> completed --retention passes--> free
                       |----rollback or no effect---> free
                       '----failure or abandonment--> indeterminate --release--> free
                                                                  '--complete--> completed

A receipt is running only inside its own transaction, so it is never indeterminate.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from datetime import timedelta

from . import _refusals
from ._refusals import Refused
from ._store import Claim, Holder
from .models import Mode, State

_FIRST_PAUSE, _LONGEST_PAUSE = 0.025, 0.5


def refusal_for(holder: Holder, claim: Claim) -> Refused | None:
    """Why a duplicate is refused, or None if it is due the holder's response.

    An expired record never gets here: `Store.take_key` replaces it.
    """
    if holder.state == State.RUNNING and holder.mode == Mode.RECEIPT:
        return _refusals.in_progress()  # It may yet roll back, so its fingerprint means nothing.
    if holder.fingerprint != claim.fingerprint:
        return _refusals.conflict(
            same_method=holder.method == claim.method, same_path=holder.path == claim.path
        )
    if holder.state == State.RUNNING and not holder.is_abandoned:
        return _refusals.in_progress()
    if holder.state in (State.RUNNING, State.INDETERMINATE):
        return _refusals.indeterminate(holder.request_id)
    return None


def claim_or_wait(
    claim: Claim, wait: timedelta, take_key: Callable[[], Holder | None]
) -> Holder | None:
    """None once the key is ours, or the completed record to replay. Raises `Refused`."""
    deadline = time.monotonic() + wait.total_seconds()
    pause = _FIRST_PAUSE
    while True:
        try:
            holder = take_key()
            if holder and (refusal := refusal_for(holder, claim)):
                raise refusal
            return holder
        except Refused as refused:
            remaining = deadline - time.monotonic()
            if refused.code not in _refusals.RETRYABLE or remaining <= 0:
                raise
        # Asking again, rather than blocking on a lock, needs no time-out set on the connection
        # and holds none of a pooler's connections.
        time.sleep(min(pause * random.uniform(0.75, 1), remaining))
        pause = min(pause * 2, _LONGEST_PAUSE)
