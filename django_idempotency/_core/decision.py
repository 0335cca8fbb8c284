"""The state machine: what a record can become, and what a duplicate is told.

    free --claim--> running --result stored---------> completed --retention passes--> free
                       |----rollback or no effect---> free
                       '----failure or abandonment--> indeterminate --release--> free
                                                                  '--complete--> completed

A receipt is running only inside its own transaction, so it is never indeterminate. If its handler
commits that transaction halfway, the record goes on as a reservation.

A resumable record that fails or is abandoned stays running, as "interrupted", and the next attempt
takes it over. It is indeterminate once `resume_within` has passed.
"""

import random
import time
from collections.abc import Callable
from datetime import timedelta

from .. import _codes
from .._db.rows import Claim, Row
from .._db.store import Store
from .._db.waiting import place_among_waiters, pooled_connections_given_back
from .._keyring import CannotDecrypt
from ..models import UNRESOLVED, Mode, State
from . import events
from .operation import TurnedAway

_FIRST_PAUSE, _LONGEST_PAUSE = 0.025, 0.5


def refusal_for(row: Row, claim: Claim) -> str | None:
    """Why a duplicate is refused, or None if it is due the record's result.

    An expired record never gets here: `Store.take_key` replaces it.
    """
    if row.state == State.RUNNING and row.mode == Mode.RECEIPT:
        return _codes.IN_PROGRESS  # It may yet roll back, so its fingerprint means nothing.
    if claim.fingerprint and not row.fingerprint:
        return _codes.RESPONSE_GONE  # Its caller was erased, so there is nothing to compare.
    if row.fingerprint != claim.fingerprint:
        return _codes.CONFLICT
    if row.state == State.RUNNING and not row.is_abandoned:
        return _codes.IN_PROGRESS
    if row.state in UNRESOLVED:
        return _codes.INDETERMINATE
    return None


def claim_or_wait(store: Store, wait: timedelta, take_key: Callable[[], Row | None]) -> Row | None:
    """None once the key is ours, or the completed record to replay. Raises `TurnedAway`."""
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
    if isinstance(answer, TurnedAway):
        raise answer
    return answer


def _ask(claim: Claim, take_key: Callable[[], Row | None]) -> Row | TurnedAway | None:
    try:
        row = take_key()
    except TurnedAway as refused:
        return refused
    except CannotDecrypt as error:
        events.log_undecryptable(claim, error)
        raise TurnedAway(_codes.UNAVAILABLE) from error  # At once: waiting brings no key.
    code = row and refusal_for(row, claim)
    return TurnedAway(code, row) if code else row


def _may_change(answer: Row | TurnedAway | None) -> bool:
    return isinstance(answer, TurnedAway) and answer.code in _codes.RETRYABLE
