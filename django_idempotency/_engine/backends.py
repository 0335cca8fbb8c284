"""What PostgreSQL, MySQL and MariaDB need beyond the portable store."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Any

from django.db import OperationalError, connections, transaction

from ..models import Record
from .attempt import Attempt, Result, Row
from .store import IDENTITY, Store


def store_for(attempt: Attempt) -> Store:
    return _STORES.get(connections[attempt.alias].vendor, Store)(attempt)


# PostgreSQL's statements are written out, since the ORM takes longer to build them than the server
# to run them. The advisory lock only spares a duplicate the wait for an uncommitted row: the
# primary key is what guarantees one owner. It ends with the transaction, as PgBouncer needs.
_TABLE = Record._meta.db_table
_LATER = "statement_timestamp() + %s::interval"
_INSERT = f"""
INSERT INTO {_TABLE} (
    key_digest, {", ".join(IDENTITY[1:])}, kind, lease,
    fingerprint, mode, state, retention, abandon_after, resume_within,
    abandon_at, resume_until, created_at, failure, notes, response_headers, object_hidden
)
SELECT {"%s, " * len(IDENTITY)} %s, %s, %s, %s, %s, %s, %s, %s,
    {_LATER}, {_LATER}, statement_timestamp(), '', '{{}}', '', false
WHERE pg_try_advisory_xact_lock(%s)
ON CONFLICT DO NOTHING
"""
_FIND = f"""
SELECT CASE WHEN state = 'completed' AND completed_at IS NULL THEN 'running' ELSE state END,
    mode, fingerprint, method, path, command_id::text, request_id,
    response_status, response_headers, response_body, object_hidden,
    abandon_at <= statement_timestamp(), expiry <= statement_timestamp(),
    state = 'running' AND abandon_at <= statement_timestamp()
        AND resume_until > statement_timestamp()
FROM {_TABLE} WHERE key_digest = %s
"""
_DELETE_EXPIRED = f"""
DELETE FROM {_TABLE}
WHERE key_digest = %s AND expiry <= statement_timestamp() AND pg_try_advisory_xact_lock(%s)
"""
_COMPLETE = f"""
UPDATE {_TABLE}
SET state = 'completed', mode = %s, response_status = %s, response_headers = %s, response_body = %s,
    notes = %s, object_hidden = %s, failure = '',
    completed_at = statement_timestamp(), expiry = {_LATER}
WHERE key_digest = %s AND coalesce(lease, command_id) = %s
    AND completed_at IS NULL AND state <> 'indeterminate'
"""
_identity = attrgetter(*IDENTITY, "kind", "lease")


class PostgresStore(Store):
    """A receipt is inserted in the state in which it will commit, so that its UPDATE changes no
    indexed column. Until then it has no `completed_at`, and `_FIND` reads it as running.
    """

    def _insert(self) -> bool:
        attempt, rules = self.attempt, self.attempt.rules
        state = "completed" if rules.mode == "receipt" else "running"
        abandon_after = _interval(rules.abandon_after)
        resume_within = _interval(rules.resume_within) if attempt.lease else None
        return self._write(
            _INSERT,
            *_identity(attempt),
            *(self._stored_fingerprint(), rules.mode, state, _interval(rules.retention)),
            *(abandon_after, resume_within, abandon_after, resume_within, self._lock_id()),
        )

    def _find(self) -> Row | None:
        with self.connection.cursor() as cursor:
            cursor.execute(_FIND, [self.attempt.digest])
            row = cursor.fetchone()
        return Row._make(row) if row else None

    def _delete_expired(self) -> None:
        self._write(_DELETE_EXPIRED, self.attempt.digest, self._lock_id())

    def _complete(self, result: Result, *, hidden: bool) -> bool:
        attempt, (status, headers, body) = self.attempt, result
        return self._write(
            _COMPLETE,
            *(attempt.rules.mode, str(status) if status else None, headers),
            None if body is None else f"\\x{body.hex()}",
            *(json.dumps(attempt.notes), str(hidden), _interval(attempt.rules.retention)),
            *(attempt.digest, attempt.lease or attempt.command_id),
        )

    def _lock_id(self) -> str:
        return str(int(self.attempt.digest.replace("-", "")[:15], 16))

    def _write(self, sql: str, *texts: str | None) -> bool:
        """The driver sets up an adapter for each type in each statement, so it gets only text."""
        with self.connection.cursor() as cursor:
            cursor.execute(sql, texts)
            return cursor.rowcount == 1


def _interval(length: timedelta | None) -> str | None:
    # In seconds, because an interval in days stretches with daylight saving time.
    return None if length is None else f"{length.total_seconds():f} seconds"


_LOCK_TIMEOUT, _LOCKED_NOWAIT = 1205, 3572


class MySQLStore(Store):
    """A duplicate's INSERT would wait for as long as the first attempt runs."""

    def _insert(self) -> bool:
        with self._giving_way(after_seconds=0):
            return not self._is_locked_or_taken() and super()._insert()
        return False

    def _delete_expired(self) -> None:
        # Two duplicates can each hold a read lock on it. Were both to give way, none would run.
        with self._giving_way(after_seconds=1):
            super()._delete_expired()

    def _is_locked_or_taken(self) -> bool:
        """MySQL's INSERT waits for a second at the least, but a locking read need not wait.

        Above READ COMMITTED, that read would lock the gap in which other keys belong.
        """
        connection = self.connection
        if connection.mysql_is_mariadb or connection.isolation_level != "read committed":
            return False
        with transaction.atomic(self.alias):
            return self.with_key().select_for_update(nowait=True).exists()

    @contextmanager
    def _giving_way(self, *, after_seconds: int) -> Iterator[None]:
        """Skip a write that would have to wait for an uncommitted duplicate."""
        try:
            with self.connection.execute_wrapper(partial(_impatiently, after_seconds)):
                yield
        except OperationalError as error:
            if error.args[:1] not in ((_LOCK_TIMEOUT,), (_LOCKED_NOWAIT,)):
                raise


def _impatiently(
    seconds: int, execute: Any, sql: str, params: Any, many: bool, context: Any
) -> Any:
    connection = context["connection"]
    if not sql.startswith(("INSERT", "DELETE")):
        return execute(sql, params, many, context)
    if connection.mysql_is_mariadb:
        sql = f"SET STATEMENT innodb_lock_wait_timeout = {seconds} FOR {sql}"
        return execute(sql, params, many, context)
    with connection.cursor() as cursor:
        cursor.execute(
            "SET @idempotency_usual_wait = @@innodb_lock_wait_timeout, "
            f"innodb_lock_wait_timeout = {max(seconds, 1)}"
        )
        try:
            return execute(sql, params, many, context)
        finally:
            cursor.execute("SET innodb_lock_wait_timeout = @idempotency_usual_wait")


_STORES: dict[str, type[Store]] = {"postgresql": PostgresStore, "mysql": MySQLStore}
