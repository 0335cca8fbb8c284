"""What an attempt gets if its key is taken: a wait, a refusal or a replay."""

import random
import threading
import time
from collections.abc import Callable, Generator

from django.db import connections

from .. import signals
from .._encryption import CannotDecrypt
from .._phases import Mode, Phase
from ..exceptions import (
    Conflict,
    Discarded,
    Indeterminate,
    InProgress,
    Refused,
    ResultGone,
    Unavailable,
)
from .attempt import Attempt, OtherTenant, OutOfReach
from .rows import Row
from .transactions import in_transaction, is_contention

# Gives None if the key is now the attempt's, or else the row that has it.
Claim = Callable[[], Row | None]

_FIRST_PAUSE_SECONDS = 0.025
_LONGEST_PAUSE_SECONDS = 0.5
_MOST_WAITERS = 32
_waiters: set[Attempt] = set()
_waiters_lock = threading.Lock()


def take_key(attempt: Attempt, claim: Claim) -> bool:
    """False if the operation has a result already. Raises the attempt's refusal."""
    try:
        row = claim()
    except CannotDecrypt as error:
        attempt.log(f"could not open the record {attempt.operation.digest}. {error}")
        raise attempt.refuse(Unavailable, why=f"Its record cannot be opened. {error}") from error
    if row is not None:
        refusal = _refusal_for(row, attempt)
        if refusal:
            raise attempt.refuse(refusal, row)
    attempt.ending.admitted(row)
    return row is None


def _refusal_for(row: Row, attempt: Attempt) -> type[Refused] | None:
    """An expired record never gets here: the store replaces it."""
    operation = attempt.operation
    if row.phase == Phase.RUNNING and row.mode == Mode.RECEIPT:
        return InProgress  # It may yet roll back, so its fingerprint means nothing.
    # A step is found by its operation's command id, and `Steps` compares its arguments.
    if not operation.is_step:
        if operation.is_of_other_tenant(row):
            return OtherTenant
        if not operation.is_retry_of(row):
            return _refusal_of_other_request(row)
    if row.phase == Phase.RUNNING:
        return InProgress
    if row.phase == Phase.DISCARDED:
        return Discarded
    if row.is_unresolved:
        return Indeterminate
    return None


def _refusal_of_other_request(row: Row) -> type[Refused]:
    if not row.is_erased:
        return Conflict
    return Indeterminate if row.is_unresolved else ResultGone


def replay(attempt: Attempt, *, status_suffices: bool = False) -> Row:
    """After `Completed`: the row to answer with, if the caller may have it."""
    row = attempt.ending.row
    assert row
    try:
        with attempt.unavailable_if_transient():
            attempt.origin.authorise(row)
    except OutOfReach:
        # A 404 would say that the operation never happened, so only its status is given.
        row = row._replace(response_body=None)
        attempt.ending.admitted(row)
    if row.response_body is None and not status_suffices:
        raise attempt.refuse(ResultGone, row)
    attempt.announce(signals.replayed, row.response_status, command_id=row.command_id)
    return row


def may_clear(refusal: Refused, attempt: Attempt) -> bool:
    """Whether waiting can help."""
    if isinstance(refusal, InProgress):
        return True
    # Under REPEATABLE READ, a claim that is newer than our snapshot shows as contention. Only a
    # new transaction can see it.
    return is_contention(refusal.__cause__) and not in_transaction(attempt.operation.alias)


def pauses(attempt: Attempt) -> Generator[bool]:
    """Sleeps before each further try, for as long as the attempt may wait."""
    deadline = time.monotonic() + attempt.operation.rules.wait.total_seconds()
    with _waiters_lock:
        if len(_waiters) >= _room_for_waiters():
            return
        _waiters.add(attempt)
    try:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            time_left = deadline - time.monotonic()
            if time_left <= 0:
                return
            time.sleep(min(pause * random.uniform(0.75, 1), time_left))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            yield True
    finally:
        _waiters.discard(attempt)


def _room_for_waiters() -> int:
    """A waiter holds a thread and its connections, so it must leave half of each pool to others."""
    room = _MOST_WAITERS
    for connection in connections.all(initialized_only=True):
        pool = getattr(connection, "pool", None)
        if pool:
            room = min(room, max(pool.max_size // 2, 1))
    return room
