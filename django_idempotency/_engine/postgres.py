"""The store on PostgreSQL."""

import json
from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from operator import attrgetter
from typing import Any

from django.db import OperationalError, connections

from ..exceptions import InProgress
from ..models import Reconciliation, Record
from .attempt import Attempt
from .rows import Result, Row
from .store import IDENTITY, Store
from .transactions import is_lock_timeout

# PostgreSQL's statements are written out, since the ORM takes longer to build them than the server
# to run them. The advisory lock only spares a duplicate the wait for an uncommitted row: the
# primary key is what guarantees one owner. It ends with the transaction, as PgBouncer needs.
_TABLE = Record._meta.db_table
_LATER = "statement_timestamp() + %s::interval"
# With the table's oid, since a lock spans schemas and each tenant may have a table of its own.
_LOCK = f"coalesce(pg_try_advisory_xact_lock(%s::bigint # '{_TABLE}'::regclass::bigint), true)"
_PLAIN = (*IDENTITY[1:], "kind", "lease", "former_digest", "parent_id")
_INSERT = f"""
INSERT INTO {_TABLE} (
    key_digest, {", ".join(_PLAIN)}, fingerprint, keyed_fingerprint,
    mode, state, retention, store_response, abandon_after, resume_within,
    abandon_at, resume_until, created_at, failure, notes, response_headers, object_hidden
)
SELECT {"%s, " * (len(_PLAIN) + 9)}
    {_LATER}, {_LATER}, statement_timestamp(), '', '{{}}', '', false
WHERE {_LOCK}
"""
_NO_FORMER_RECORD = f"AND NOT EXISTS (SELECT FROM {_TABLE} WHERE key_digest = %s)\n"
_NO_FORMER_ENTRY = f"""AND NOT EXISTS (
    SELECT FROM {Reconciliation._meta.db_table} WHERE digest = %s AND schema_name IS NULL
)
"""
_UNLESS_TAKEN = "ON CONFLICT DO NOTHING RETURNING pg_current_xact_id()::text"
_FIND = f"""
SELECT CASE WHEN state = 'completed' AND completed_at IS NULL THEN 'running' ELSE state END,
    mode, fingerprint, keyed_fingerprint, schema_name, method, path, command_id::text, request_id,
    response_status, response_headers, response_body, object_hidden,
    abandon_at <= statement_timestamp(), expiry <= statement_timestamp(),
    state = 'running' AND abandon_at <= statement_timestamp()
        AND resume_until > statement_timestamp()
FROM {_TABLE} WHERE key_digest = %s
"""
_DELETE_EXPIRED = f"""
DELETE FROM {_TABLE} WHERE key_digest = %s AND expiry <= statement_timestamp() AND {_LOCK}
"""
_COMPLETE = f"""
UPDATE {_TABLE}
SET state = 'completed', mode = %s, response_status = %s, response_headers = %s, response_body = %s,
    notes = %s, object_hidden = %s, failure = '',
    completed_at = statement_timestamp(), retention = %s, expiry = {_LATER}
WHERE key_digest = %s AND coalesce(lease, command_id) = %s
    AND completed_at IS NULL AND state <> 'indeterminate'
    AND coalesce(pg_current_xact_id()::text = %s, true)
"""
_HELD = "key_digest = %s AND lease = %s AND state = 'running'"
_IS_HELD_FOR = f"SELECT FROM {_TABLE} WHERE {_HELD} AND abandon_at > {_LATER}"
_RENEW = f"""
UPDATE {_TABLE}
SET abandon_at = {_LATER}, step_names = coalesce(%s, step_names), stalls = coalesce(%s, stalls),
    object_hidden = coalesce(%s, object_hidden)
WHERE {_HELD}
"""
_CREATE_STEP = f"""
WITH operation AS ({_RENEW} RETURNING command_id, resume_until)
INSERT INTO {_TABLE} (
    key_digest, {", ".join(_PLAIN)}, fingerprint, keyed_fingerprint, step_name,
    mode, state, notes, response_headers, response_body, abandon_after, abandon_at, created_at,
    completed_at, resume_until, operation_id, failure, object_hidden
)
SELECT {"%s, " * (len(_PLAIN) + 10)} {_LATER}, statement_timestamp(),
    CASE WHEN %s THEN statement_timestamp() END, CASE WHEN %s THEN resume_until END,
    command_id, '', false
FROM operation
"""
_SET_LOCK_TIMEOUT = """
SELECT current_setting('lock_timeout') AS django_idempotency, set_config('lock_timeout', %s, true)
"""
_plain_values = attrgetter("digest", *_PLAIN)


class PostgresStore(Store):
    """A receipt is inserted in the state in which it will commit, so that its UPDATE changes no
    indexed column. Until then it has no `completed_at`, and `_FIND` reads it as running.
    """

    # The id of the transaction that claimed a receipt. Its UPDATE must be in the same one.
    _transaction: str | None = None

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        # A caller's transaction may hold more receipts than the server has room for locks.
        self._may_lock = not (attempt.kind == "function" and self.connection.in_atomic_block)

    def claim(self) -> Row | None:
        if (self.attempt.kind, self.attempt.rules.mode) != ("function", "receipt"):
            return self._claim()
        # A duplicate may then meet a row that no lock warns of, and must not wait for its batch.
        usual, _ = self._execute(_SET_LOCK_TIMEOUT, "200ms", fetch=True)
        try:
            row = self._claim()
        except OperationalError as error:
            if is_lock_timeout(error):
                raise self.attempt.refuse(InProgress) from None
            raise
        self._execute(_SET_LOCK_TIMEOUT, usual)
        return row

    def _claim(self) -> Row | None:
        """One statement for a new key, and two for a retry. Only a key with a past takes more."""
        attempt = self.attempt
        attempt.digest = self._new_digest
        if attempt.digest:
            if self._insert(attempt.former_digests, self._with_other_downstream_keys()):
                return None
            if (row := self.find()) and row.schema_name is not None and not row.is_expired:
                return row
        return super().claim()

    def savepoint(self) -> None:
        return None

    def is_held_for(self, length: timedelta) -> bool:
        attempt = self.attempt
        return self._execute(_IS_HELD_FOR, attempt.digest, attempt.lease, _interval(length))

    def renew(self, length: timedelta, progress: dict[str, Any]) -> bool:
        return self._execute(_RENEW, *_renewal(self.attempt, length, progress))

    def create_step(
        self, operation: Store, result: Result | None, length: timedelta, progress: dict[str, Any]
    ) -> bool:
        step, abandon_after = self.attempt, _interval(self.attempt.rules.abandon_after)
        # One that is running is never a receipt: it is what a half-committed one becomes.
        mode = "receipt" if result else "resumable" if step.lease else "reservation"
        _, headers, body = result or Result(None, "", None)
        return self._execute(
            _CREATE_STEP,
            *_renewal(operation.attempt, length, progress),
            *_plain_values(step),
            *(self._stored_fingerprint(), step.fingerprint.keyed(step.digest)),
            *(step.step_name, mode, "completed" if result else "running"),
            *(json.dumps(step.notes), headers, _bytea(body), abandon_after, abandon_after),
            *(str(bool(result)), str(bool(step.lease))),
        )

    def _insert(self, no_records: Sequence[str] = (), no_entries: Sequence[str] = ()) -> bool:
        attempt, rules = self.attempt, self.attempt.rules
        is_receipt, abandon_after = rules.mode == "receipt", _interval(rules.abandon_after)
        resume_within = _interval(rules.resume_within) if attempt.lease else None
        unless = _NO_FORMER_RECORD * len(no_records) + _NO_FORMER_ENTRY * len(no_entries)
        inserted = self._execute(
            _INSERT + unless + _UNLESS_TAKEN,
            *_plain_values(attempt),
            *(self._stored_fingerprint(), attempt.fingerprint.keyed(attempt.digest)),
            *(rules.mode, "completed" if is_receipt else "running"),
            *(_interval(attempt.retention(took_downstream_key=True)), str(rules.store_response)),
            *(abandon_after, resume_within, abandon_after, resume_within, self._lock_id()),
            *(*no_records, *no_entries),
            fetch=True,
        )
        self._transaction = inserted[0] if inserted and is_receipt else None
        return bool(inserted)

    def _find(self) -> Row | None:
        row = self._execute(_FIND, self.attempt.digest, fetch=True)
        return Row._make(row) if row else None

    def _delete_expired(self) -> None:
        self._execute(_DELETE_EXPIRED, self.attempt.digest, self._lock_id())

    def _complete(self, result: Result, *, hidden: bool) -> bool:
        attempt, (status, headers, body) = self.attempt, result
        retention = _interval(self._retention())
        return self._execute(
            _COMPLETE,
            *(attempt.rules.mode, str(status) if status else None, headers, _bytea(body)),
            *(json.dumps(attempt.notes), str(hidden), retention, retention),
            *(attempt.digest, attempt.lease or attempt.command_id, self._transaction),
        )

    def _lock_id(self) -> str | None:
        return str(int(self.attempt.digest.replace("-", "")[:15], 16)) if self._may_lock else None

    def _execute(self, sql: str, *texts: str | None, fetch: bool = False) -> Any:
        """The driver sets up an adapter for each type in each statement, so it gets only text."""
        with connections[self.alias].cursor() as cursor:  # A step may run on another thread.
            cursor.execute(sql, texts)
            return cursor.fetchone() if fetch else cursor.rowcount == 1


def _renewal(operation: Attempt, length: timedelta, progress: dict[str, Any]) -> list[str | None]:
    names = ("step_names", "stalls", "object_hidden")
    texts = [json.dumps(progress[name]) if name in progress else None for name in names]
    return [_interval(length), *texts, operation.digest, operation.lease]


@lru_cache(maxsize=64)
def _interval(length: timedelta | None) -> str | None:
    # In seconds, because an interval in days stretches with daylight saving time.
    return None if length is None else f"{length.total_seconds():f} seconds"


def _bytea(body: bytes | None) -> str | None:
    return None if body is None else f"\\x{body.hex()}"
