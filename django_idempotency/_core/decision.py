"""The state machine: what a record can become, and what a duplicate is told.

    free --claim--> running --response stored-------> completed --retention passes--> free
                       |----rollback or no effect---> free
                       '----failure or abandonment--> indeterminate --release--> free
                                                                  '--complete--> completed

A receipt is running only inside its own transaction, so it is never indeterminate. If its handler
commits that transaction halfway, as MySQL allows, the record goes on as a reservation.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from datetime import timedelta

from .._db.rows import Claim, Row
from .._db.store import Store
from .._http import refusals
from .._http.refusals import Refused
from ..models import Mode, State
from .waiting import place_among_waiters, pooled_connections_given_back

_FIRST_PAUSE, _LONGEST_PAUSE = 0.025, 0.5
_REDIRECTS_THAT_RESEND = (307, 308)


def refusal_for(row: Row, claim: Claim) -> Refused | None:
    """Why a duplicate is refused, or None if it is due the row's response.

    An expired record never gets here: `Store.take_key` replaces it.
    """
    if row.state == State.RUNNING and row.mode == Mode.RECEIPT:
        return refusals.in_progress()  # It may yet roll back, so its fingerprint means nothing.
    if row.fingerprint != claim.fingerprint:
        if row.response_status in _REDIRECTS_THAT_RESEND:
            return refusals.redirected(row.response_status)
        return refusals.conflict(
            same_method=row.method == claim.method, same_path=row.path == claim.path
        )
    if row.state == State.RUNNING and not row.is_abandoned:
        return refusals.in_progress()
    if row.state in (State.RUNNING, State.INDETERMINATE):
        return refusals.indeterminate(row.request_id)
    return None


def claim_or_wait(store: Store, wait: timedelta, take_key: Callable[[], Row | None]) -> Row | None:
    """None once the key is ours, or the completed record to replay. Raises `Refused`."""
    deadline = time.monotonic() + wait.total_seconds()
    answer = _ask(store.claim, take_key)
    if wait and _may_change(answer):
        with place_among_waiters(store.alias, store.claim.digest) as has_room:
            pause = _FIRST_PAUSE
            while has_room and _may_change(answer) and (left := deadline - time.monotonic()) > 0:
                # Asking again, rather than blocking on a lock, needs no connection meanwhile.
                with pooled_connections_given_back():
                    time.sleep(min(pause * random.uniform(0.75, 1), left))
                pause = min(pause * 2, _LONGEST_PAUSE)
                answer = _ask(store.claim, take_key)
    if isinstance(answer, Refused):
        raise answer
    return answer


def _ask(claim: Claim, take_key: Callable[[], Row | None]) -> Row | Refused | None:
    try:
        row = take_key()
    except Refused as refused:
        return refused
    return row and (refusal_for(row, claim) or row)


def _may_change(answer: Row | Refused | None) -> bool:
    return isinstance(answer, Refused) and answer.code in refusals.RETRYABLE
