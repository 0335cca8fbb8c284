"""A receipt on PostgreSQL: lock the key and read it, and later insert the finished record.

Nobody else can see a running receipt, so its row would only be work for vacuum. Every claim tries
the same advisory lock, which keeps duplicates from starting. The primary key still decides.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from ..models import Mode
from .postgres import CLAIM_COLUMNS, CLAIM_VALUES, LATER, ROW_COLUMNS, TABLE, PostgresStore
from .rows import Row, Sealed
from .store import UNCOMMITTED, KeyTaken, Store
from .writes import completed_state, stored_mode

# Two statements, because one would take its snapshot before it had the lock, and could miss the
# last holder's commit. Only the last result of a query is sure to reach us, so the first hands
# its answer on in a setting that ends with the transaction.
_LOCK_AND_READ = f"""
SELECT set_config('django_idempotency.locked', pg_try_advisory_xact_lock(%s)::text, true);
SELECT current_setting('transaction_isolation') = 'read committed'
        AND current_setting('transaction_read_only') = 'off',
    CASE WHEN digest IS NULL AND current_setting('django_idempotency.locked') = 'true'
        THEN pg_current_xact_id()::text END,
    '{TABLE}'::regclass::oid::text, statement_timestamp()::text, {ROW_COLUMNS}
FROM (SELECT) AS always LEFT JOIN {TABLE} ON digest = %s
"""
# With no row of ours to miss, these notice a ROLLBACK in raw SQL, or another tenant's schema.
_INTACT = f"pg_xact_status(%s::xid8) <> 'aborted' AND '{TABLE}'::regclass = %s::oid"
_COMMITTED = "pg_xact_status(%s::xid8) = 'committed'"
_INSERT_FINISHED = f"""
INSERT INTO {TABLE} (
    {CLAIM_COLUMNS}, state, response_status, response_headers, response_body,
    notes, object_hidden, created_at, abandon_at, expires_at, completed_at, failure
)
SELECT {CLAIM_VALUES}, %s, %s, %s, %s,
    %s, %s, %s, %s, {LATER}, statement_timestamp(), ''
WHERE {_INTACT}
ON CONFLICT DO NOTHING
"""


class _Hold(NamedTuple):
    transaction_id: str
    table: str
    since: str


# The lock lets its own connection in again, as when a function calls itself with its own key.
_held: set[tuple[Any, str, str]] = set()


class PostgresReceiptStore(PostgresStore):
    """Where a read would prove nothing, it claims and then completes, as other stores do."""

    _hold: _Hold | None = None

    def take_key(self) -> Row | None:
        if not _suits(self.connection):
            return super().take_key()
        read_suffices, transaction_id, table, now, *columns = self._lock_and_read()
        row = Row(*columns) if columns[0] else None
        if row and not row.is_expired:
            return row.opened(self.claim.digest)
        if row or not read_suffices:
            return super().take_key()
        if transaction_id is None or self._place(table) in _held:
            return UNCOMMITTED
        self._hold, self._session = _Hold(transaction_id, table, now), self.connection.connection
        _held.add(self._place(table))
        return None

    def outlived_rollback(self) -> bool:
        """After a COMMIT in raw SQL, the key is claimed after all, as a reservation."""
        # After a crash, the server may have given our transaction's id to another.
        if not self._hold or self.connection.connection is not self._session:
            return False
        # With a record, the commit was our own or the key is another's.
        if not self._is_true(_COMMITTED, self._hold.transaction_id) or self._find():
            return False
        return Store(self.alias, self.claim._replace(mode=Mode.RESERVATION)).take_key() is None

    def let_go(self) -> None:
        if self._hold:
            _held.discard(self._place(self._hold.table))

    def _complete(self, result: Sealed, notes: dict[str, Any], *, hidden: bool) -> bool:
        if (hold := self._hold) is None:
            return super()._complete(result, notes, hidden=hidden)
        claim, fence = self.claim, (hold.transaction_id, hold.table)
        response = result.response_status, result.response_headers, result.response_body
        is_written = self._write(
            _INSERT_FINISHED,
            *claim._replace(mode=stored_mode(claim, claim.mode), fingerprint=result.fingerprint),
            *(completed_state(claim), *response, json.dumps(notes) if notes else "{}", hidden),
            *(hold.since, hold.since, claim.retention, *fence),
        )
        # Only work that can still be undone may pass for a duplicate that never ran.
        if not is_written and self._is_true(f"NOT {_COMMITTED} AND {_INTACT}", fence[0], *fence):
            raise KeyTaken
        return is_written

    def _place(self, table: str) -> tuple[Any, str, str]:
        return self.connection, table, self.claim.digest

    def _lock_and_read(self) -> tuple[Any, ...]:
        connection: Any = self.connection
        with connection.cursor() as cursor:
            cursor.execute(_LOCK_AND_READ, [self._lock_id(), self.claim.digest])
            # psycopg 3 starts at the first result, and psycopg2 keeps only the last.
            while connection.Database.__name__ == "psycopg" and cursor.nextset():
                pass
            return cursor.fetchone()

    def _is_true(self, condition: str, *params: str) -> bool:
        with self.connection.cursor() as cursor:
            cursor.execute(f"SELECT {condition}", params)
            return bool(cursor.fetchone()[0])


def _suits(connection: Any) -> bool:
    """The server binds only one statement at a time, and a stricter level keeps its snapshot."""
    options = connection.settings_dict["OPTIONS"]
    may_bind_on_server = options.get("server_side_binding") or "cursor_factory" in options
    level = getattr(options.get("isolation_level"), "name", "READ_COMMITTED")
    return not may_bind_on_server and level == "READ_COMMITTED"
