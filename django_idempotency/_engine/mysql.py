"""The store on MySQL and MariaDB."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from django.db import OperationalError, transaction

from .store import Store
from .transactions import is_lock_timeout


class MySQLStore(Store):
    """A duplicate's INSERT would wait for as long as the first attempt runs."""

    def _insert(self) -> bool:
        with self._giving_way(after_seconds=0):
            if not self._is_locked_or_taken():
                return super()._insert()
        return False

    def _delete_expired(self) -> None:
        # Two duplicates can each hold a read lock on it. If both gave way, neither would run.
        with self._giving_way(after_seconds=1):
            super()._delete_expired()

    def _is_locked_or_taken(self) -> bool:
        """MySQL's INSERT waits for a second at the least, but a locking read need not wait.

        Above READ COMMITTED, that read would lock the gap in which other keys belong.
        """
        connection: Any = self.connection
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
            if not is_lock_timeout(error):
                raise


def _impatiently(
    seconds: int, execute: Any, sql: str, params: Any, many: bool, context: Any
) -> Any:
    """An execute wrapper that lets a write wait only this long for a lock."""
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
