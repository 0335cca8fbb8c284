"""What MySQL and MariaDB need beyond the portable store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import OperationalError

from ._database_errors import MYSQL_LOCK_TIMEOUT
from ._store import Store


class MySQLStore(Store):
    def _insert(self) -> bool:
        with self._giving_way(after_seconds=0):
            return super()._insert()
        return False

    def _delete_expired(self) -> None:
        # Two duplicates can each hold a read lock on it. Were both to give way, none would run.
        with self._giving_way(after_seconds=1):
            super()._delete_expired()

    @contextmanager
    def _giving_way(self, *, after_seconds: int) -> Iterator[None]:
        """On MariaDB, skip a write that would have to wait for an uncommitted duplicate."""
        if not getattr(self.connection, "mysql_is_mariadb", False):
            yield
            return

        def impatient(execute: Any, sql: str, *args: Any) -> Any:
            if sql.startswith(("INSERT", "DELETE")):
                sql = f"SET STATEMENT innodb_lock_wait_timeout = {after_seconds} FOR {sql}"
            return execute(sql, *args)

        try:
            with self.connection.execute_wrapper(impatient):
                yield
        except OperationalError as error:
            if error.args[:1] != (MYSQL_LOCK_TIMEOUT,):
                raise
