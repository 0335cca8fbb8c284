"""The statements of every request, written out for PostgreSQL.

Building them through the ORM costs more than running them.
"""

from __future__ import annotations

import json
from datetime import timedelta
from typing import Any

from ..models import Record
from .rows import Claim, Row, Sealed
from .store import Store
from .writes import completed_state, stored_mode

TABLE = Record._meta.db_table
LATER = "statement_timestamp() + %s::interval"
CLAIM_COLUMNS = ", ".join(Claim._fields)
CLAIM_VALUES = ", ".join("%s" for _ in Claim._fields)
ROW_COLUMNS = """state, mode, fingerprint, method, path, command_id::text, request_id,
    response_status, response_headers, response_body, object_hidden,
    abandon_at <= statement_timestamp(), expires_at <= statement_timestamp()"""

# The lock only spares a duplicate the wait for an uncommitted row: the primary key is what
# guarantees one owner. It ends with the transaction, as PgBouncer needs.
_INSERT = f"""
INSERT INTO {TABLE} (
    {CLAIM_COLUMNS}, abandon_at, resume_until,
    created_at, state, failure, notes, response_headers, object_hidden
)
SELECT {CLAIM_VALUES}, {LATER}, {LATER}, statement_timestamp(), 'running', '', '{{}}', '', false
WHERE pg_try_advisory_xact_lock(%s)
ON CONFLICT DO NOTHING
"""
_FIND = f"""
SELECT {ROW_COLUMNS},
    state = 'running' AND abandon_at <= statement_timestamp()
        AND resume_until > statement_timestamp()
FROM {TABLE} WHERE digest = %s
"""
_DELETE_EXPIRED = f"""
DELETE FROM {TABLE}
WHERE digest = %s AND expires_at <= statement_timestamp() AND pg_try_advisory_xact_lock(%s)
"""
# IS TRUE hides two indexed columns from the planner, which then weighs only the primary key.
_COMPLETE = f"""
UPDATE {TABLE}
SET state = %s, response_status = %s, response_headers = %s, response_body = %s,
    fingerprint = %s, notes = %s, object_hidden = %s, failure = '',
    completed_at = statement_timestamp(), expires_at = {LATER}
WHERE digest = %s AND (coalesce(attempt, command_id) = %s AND state = 'running') IS TRUE
"""


class PostgresStore(Store):
    def _complete(self, result: Sealed, notes: dict[str, Any], *, hidden: bool) -> bool:
        claim = self.claim
        columns = (*result, json.dumps(notes) if notes else "{}", hidden, claim.retention)
        fence = claim.attempt or claim.command_id
        return self._write(_COMPLETE, completed_state(claim), *columns, claim.digest, fence)

    def _insert(self) -> bool:
        claim = self.claim._replace(mode=stored_mode(self.claim, self.claim.mode))
        deadlines = (claim.abandon_after, claim.resume_within)
        return self._write(_INSERT, *claim, *deadlines, self._lock_id())

    def _find(self) -> Row | None:
        with self.connection.cursor() as cursor:
            cursor.execute(_FIND, [self.claim.digest])
            row = cursor.fetchone()
        return Row._make(row) if row else None

    def _delete_expired(self) -> None:
        self._write(_DELETE_EXPIRED, self.claim.digest, self._lock_id())

    def _lock_id(self) -> str:
        return str(int(self.claim.digest.replace("-", "")[:15], 16))

    def _write(self, sql: str, *params: Any) -> bool:
        with self.connection.cursor() as cursor:
            cursor.execute(sql, [*map(_as_text, params)])
            return cursor.rowcount == 1


def _as_text(value: object) -> str | None:
    """The driver sets up an adapter for each type in each statement, so give it one type."""
    if isinstance(value, timedelta):
        # In seconds, because an interval in days stretches with daylight saving time.
        return f"{value.total_seconds():f} seconds"
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    return None if value is None else str(value)
