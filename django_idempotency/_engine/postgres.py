"""The store on PostgreSQL.

Its statements are written out, since the ORM takes longer to build them than the server to run
them. The driver sets up an adapter for each type in each statement, so every parameter is text.
"""

import json
from datetime import timedelta
from functools import lru_cache
from typing import Any

from django.db import OperationalError, connections

from .._phases import Kind
from ..exceptions import InProgress
from ..models import Record
from . import watching
from .attempt import Attempt
from .rows import Result, Row
from .rules import FOR_EVER
from .store import Progress, Store
from .transactions import is_lock_timeout

_TABLE = Record._meta.db_table
_Parameters = dict[str, str | None]

# The advisory lock only spares a duplicate the wait for an uncommitted row: the primary key is
# what guarantees one owner. It ends with the transaction, as PgBouncer needs. A lock spans
# schemas, and each tenant may have a table of its own, so the table's oid is part of its id.
_GETS_LOCK = (
    f"coalesce(pg_try_advisory_xact_lock(%(lock_id)s::bigint # '{_TABLE}'::regclass::bigint), true)"
)

_INSERT = f"""
INSERT INTO {_TABLE} (
    key_digest, command_id, lease, request_id, kind, mode, state,
    key, actor, caller_id, schema_name, view_name, method, path,
    parent_id, former_digest, fingerprint, keyed_fingerprint,
    retention, store_response, created_at,
    abandon_after, abandon_at,
    resume_within, resume_deadline, keeps_deadline,
    failure, notes, response_headers, object_hidden
)
SELECT
    %(digest)s, %(command_id)s, %(lease)s, %(request_id)s, %(kind)s, %(mode)s, %(state)s,
    %(key)s, %(actor)s, %(caller_id)s, %(schema_name)s, %(view_name)s, %(method)s, %(path)s,
    %(parent_id)s, %(former_digest)s, %(fingerprint)s, %(keyed_fingerprint)s,
    %(retention)s, %(store_response)s, statement_timestamp(),
    %(abandon_after)s::interval, statement_timestamp() + %(abandon_after)s::interval,
    %(resume_within)s::interval, statement_timestamp() + %(resume_within)s::interval,
    %(keeps_deadline)s,
    '', '{{}}', '', false
WHERE {_GETS_LOCK}
ON CONFLICT DO NOTHING
RETURNING pg_current_xact_id()::text
"""

# This is `OWN_PHASE`, and a test holds the two together.
PHASE = """
CASE
    WHEN state = 'indeterminate' THEN 'indeterminate'
    WHEN state = 'running' OR state = 'completed' AND completed_at IS NULL THEN CASE
        WHEN abandon_at IS NULL OR abandon_at > statement_timestamp() THEN 'running'
        WHEN resume_deadline IS NULL THEN 'abandoned'
        WHEN resume_deadline > statement_timestamp() THEN 'interrupted'
        ELSE 'indeterminate'
    END
    WHEN expiry <= statement_timestamp() THEN 'expired'
    ELSE state
END
"""

_FIND = f"""
SELECT {PHASE}, mode, fingerprint, keyed_fingerprint, schema_name, former_digest::text,
    method, path, command_id::text, request_id,
    response_status, response_headers, response_body, object_hidden, failure
FROM {_TABLE}
WHERE key_digest = %(digest)s
"""

_DELETE_EXPIRED = f"""
DELETE FROM {_TABLE}
WHERE key_digest = %(digest)s AND expiry <= statement_timestamp() AND {_GETS_LOCK}
"""

# Behind a CASE, the conditions cost the planner nothing. Only a receipt has a transaction id.
_COMPLETE = f"""
UPDATE {_TABLE}
SET state = 'completed', mode = %(mode)s, failure = '', notes = %(notes)s,
    response_status = %(status)s, response_headers = %(headers)s, response_body = %(body)s,
    object_hidden = %(object_hidden)s, completed_at = statement_timestamp(),
    retention = %(retention)s::interval, expiry = statement_timestamp() + %(retention)s::interval
WHERE key_digest = %(digest)s AND CASE
    WHEN completed_at IS NOT NULL OR state = 'indeterminate' THEN false
    WHEN pg_current_xact_id()::text <> %(transaction_id)s THEN false
    ELSE coalesce(lease, command_id) = %(holder)s
END
"""

_IS_HELD = "key_digest = %(held_digest)s AND lease = %(held_lease)s AND state = 'running'"

_IS_HELD_FOR = f"""
SELECT FROM {_TABLE}
WHERE {_IS_HELD} AND abandon_at > statement_timestamp() + %(length)s::interval
"""

_RENEW = f"""
UPDATE {_TABLE}
SET abandon_at = statement_timestamp() + %(length)s::interval,
    step_names = coalesce(%(step_names)s, step_names),
    stalls = coalesce(%(stalls)s, stalls),
    object_hidden = coalesce(%(object_hidden)s, object_hidden),
    keeps_deadline = coalesce(%(keeps_deadline)s, keeps_deadline),
    resume_deadline = CASE
        WHEN %(is_out_of_doubt)s THEN statement_timestamp() + interval '{FOR_EVER.days} days'
        ELSE resume_deadline
    END
WHERE {_IS_HELD}
"""

_CREATE_STEP = f"""
WITH operation AS ({_RENEW} RETURNING command_id)
INSERT INTO {_TABLE} (
    key_digest, command_id, lease, request_id, kind, mode, state,
    key, actor, caller_id, schema_name, view_name, method, path,
    operation_id, step_name, fingerprint, keyed_fingerprint,
    notes, response_headers, response_body, created_at,
    abandon_after, abandon_at,
    completed_at,
    resume_deadline, settles_within,
    failure, object_hidden
)
SELECT
    %(digest)s, %(command_id)s, %(lease)s, %(request_id)s, %(kind)s, %(mode)s, %(state)s,
    %(key)s, %(actor)s, %(caller_id)s, %(schema_name)s, %(view_name)s, %(method)s, %(path)s,
    operation.command_id, %(step_name)s, %(fingerprint)s, %(keyed_fingerprint)s,
    %(notes)s, %(headers)s, %(body)s, statement_timestamp(),
    %(abandon_after)s::interval, statement_timestamp() + %(abandon_after)s::interval,
    CASE WHEN %(is_completed)s THEN statement_timestamp() END,
    statement_timestamp() + %(resume_within)s::interval, %(settles_within)s,
    '', false
FROM operation
"""

# It gives the value that was in force. The column's name shows that the statement is ours.
_SET_LOCK_TIMEOUT = """
SELECT current_setting('lock_timeout') AS django_idempotency,
    set_config('lock_timeout', %(timeout)s, true)
"""


class PostgresStore(Store):
    """A receipt is inserted in the state in which it will commit, so that its UPDATE changes no
    indexed column. Until then it has no `completed_at`, and its phase is "running".
    """

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        # The id of the transaction that claimed a receipt. Its UPDATE must be in the same one.
        self._transaction_id: str | None = None
        # A caller's transaction may hold more receipts than the server has room for locks.
        self._is_function = self.operation.kind == Kind.FUNCTION
        self._may_lock = not (self._is_function and self.connection.in_atomic_block)

    def claim(self) -> Row | None:
        """One statement for a new key, and two for a retry."""
        if not (self._is_function and self.operation.is_receipt):
            return super().claim()
        if self._may_lock and watching.is_supervised():
            return super().claim()  # It has a process to itself, so a wait holds up no other call.
        # A duplicate may meet a row that no lock warns of, and must not wait for its whole batch.
        usual_timeout, _ = self._fetch(_SET_LOCK_TIMEOUT, {"timeout": "200ms"})
        try:
            row = super().claim()
        except OperationalError as error:
            if is_lock_timeout(error):
                raise self.attempt.refuse(InProgress) from None
            raise
        self._fetch(_SET_LOCK_TIMEOUT, {"timeout": usual_timeout})
        return row

    def savepoint(self) -> None:
        return None

    def is_held_for(self, length: timedelta) -> bool:
        return self._matches_one_row(_IS_HELD_FOR, _renewal(self, length, {}))

    def renew(self, length: timedelta, progress: Progress) -> bool:
        return self._matches_one_row(_RENEW, _renewal(self, length, progress))

    def create_step(
        self, owner: Store, result: Result | None, length: timedelta, progress: Progress
    ) -> bool:
        mode = self.operation.rules.mode
        if mode == "receipt" and result is None:
            mode = "reservation"  # A receipt that raw SQL has committed halfway goes on as one.
        columns = {
            "mode": mode,
            "state": "completed" if result else "running",
            "notes": json.dumps(self.attempt.work.notes),
            "headers": result.headers if result else "",
            "body": _bytea(result.body) if result else None,
            "abandon_after": interval(self.operation.rules.abandon_after),
            "settles_within": interval(self.operation.settles_within),
            "is_completed": str(result is not None),
            "resume_within": self._resume_within(),
        }
        parameters = _renewal(owner, length, progress) | self._description() | columns
        return self._matches_one_row(_CREATE_STEP, parameters)

    def _insert(self) -> bool:
        rules = self.operation.rules
        is_receipt = rules.mode == "receipt"
        parameters = self._description() | {
            "mode": rules.mode,
            "state": "completed" if is_receipt else "running",
            "retention": interval(self.operation.retention(took_downstream_key=True)),
            "store_response": str(rules.store_response),
            "abandon_after": interval(rules.abandon_after),
            "resume_within": self._resume_within(),
            "keeps_deadline": "false" if rules.mode == "resumable" else None,
            "lock_id": self._lock_id(),
        }
        inserted = self._fetch(_INSERT, parameters)
        if inserted and is_receipt:
            self._transaction_id = inserted[0]
        return inserted is not None

    def _find(self) -> Row | None:
        values = self._fetch(_FIND, {"digest": self.operation.digest})
        return Row._make(values) if values else None

    def _delete_expired(self) -> None:
        parameters = {"digest": self.operation.digest, "lock_id": self._lock_id()}
        self._matches_one_row(_DELETE_EXPIRED, parameters)

    def _complete(self, result: Result, *, hidden: bool) -> bool:
        hold = self.attempt.hold
        parameters = {
            "mode": self.operation.rules.mode,
            "notes": json.dumps(self.attempt.work.notes),
            "status": str(result.status) if result.status else None,
            "headers": result.headers,
            "body": _bytea(result.body),
            "object_hidden": str(hidden),
            "retention": interval(self._retention()),
            "digest": self.operation.digest,
            "holder": hold.lease or hold.command_id,
            "transaction_id": self._transaction_id,
        }
        return self._matches_one_row(_COMPLETE, parameters)

    def _resume_within(self) -> str | None:
        rules = self.operation.rules
        return interval(rules.doubt_may_last) if rules.mode == "resumable" else None

    def _lock_id(self) -> str | None:
        if not self._may_lock:
            return None
        first_60_bits = self.operation.digest.replace("-", "")[:15]
        return str(int(first_60_bits, 16))

    # A step may run on another thread, so these two do not use `self.connection`.

    def _fetch(self, sql: str, parameters: _Parameters) -> Any:
        with connections[self.alias].cursor() as cursor:
            cursor.execute(sql, parameters)
            return cursor.fetchone()

    def _matches_one_row(self, sql: str, parameters: _Parameters) -> bool:
        with connections[self.alias].cursor() as cursor:
            cursor.execute(sql, parameters)
            return cursor.rowcount == 1


def _renewal(owner: Store, length: timedelta, progress: Progress) -> _Parameters:
    """A column that `progress` leaves out keeps its value."""
    parameters: _Parameters = {
        "held_digest": owner.operation.digest,
        "held_lease": owner.attempt.hold.lease,
        "length": interval(length),
        "step_names": None,
        "stalls": None,
        "object_hidden": None,
        "keeps_deadline": None,
        "is_out_of_doubt": None,
    }
    return parameters | {name: json.dumps(value) for name, value in progress.items()}


@lru_cache(maxsize=64)
def interval(length: timedelta | None) -> str | None:
    # It is in seconds, because an interval in days stretches with daylight saving time.
    return None if length is None else f"{length.total_seconds():f} seconds"


def _bytea(body: bytes | None) -> str | None:
    return None if body is None else f"\\x{body.hex()}"
