"""What state a transaction is in, and what a database error means."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple, TypeVar

from django.db import Error, InterfaceError, OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import TransactionManagementError

from .commit_hooks import raised_by_commit_hook

_Result = TypeVar("_Result")
_FIRST_PAUSES = (0.02, 0.2)
_LATER_PAUSE = 0.5
# The status that libpq gives a healthy transaction. Those above it are of a failed one.
_PQTRANS_INTRANS = 2
_PQTRANS_INERROR = 3

_LOCK_TIMEOUTS = {"55P03", "mysql:1205", "mysql:3572"}
# Another transaction was in the way: a deadlock, a serialisation failure or a lock not granted.
_CONTENTION = {
    *_LOCK_TIMEOUTS,
    "40001",
    "40P01",
    "sqlite:5",
    "sqlite:6",
    "mysql:1020",
    "mysql:1213",
}
# After a failover, the former primary may still answer.
_READ_ONLY = ("25006", "mysql:1290", "mysql:1792", "mysql:1836")
# The server is gone, stopping, overloaded, out of time, or read-only.
_OUTAGE = (
    *_READ_ONLY,
    *("08", "53", "57", "25P03", "25P04"),
    *(f"mysql:{code}" for code in (1040, 1053, 1317, 1927, 1969, 3024, 4031)),
    *(f"mysql:{code}" for code in (2002, 2003, 2006, 2013, 2055)),
)


def is_lock_timeout(error: Error) -> bool:
    return _code(error) in _LOCK_TIMEOUTS


def is_contention(error: BaseException | None) -> bool:
    return isinstance(error, Error) and _code(error) in _CONTENTION


def is_transient(error: BaseException) -> bool:
    """Whether a retry may clear it. A commit hook's error comes too late for one."""
    if not isinstance(error, Error) or raised_by_commit_hook(error):
        return False
    # The class alone would not do: SQLite reports a missing table as an OperationalError.
    code = _code(error)
    if code:
        return code in _CONTENTION or code.startswith(_OUTAGE)
    return isinstance(error, OperationalError | InterfaceError)


def _code(error: Error) -> str | None:
    cause = error.__cause__
    sqlite_code = getattr(cause, "sqlite_errorcode", None)
    if sqlite_code:
        return f"sqlite:{sqlite_code & 0xFF}"  # The higher bits only refine the code.
    if error.args and isinstance(error.args[0], int):
        return f"mysql:{error.args[0]}" if error.args[0] else None
    # psycopg 3 and psycopg2 give the SQLSTATE different names.
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)


def with_retries(alias: str, write: Callable[[], _Result], *, until: float = 0) -> _Result:
    """Try a write again after a transient error. It must be safe to repeat if it committed.

    It gets three tries, and more for as long as `time.monotonic()` is below `until`.
    """
    first_pauses = iter(_FIRST_PAUSES)
    while True:
        try:
            reconnect_if_lost(alias)
            return write()
        except Error as error:
            if not is_transient(error) or in_transaction(alias):
                raise
            if _code(error) in _READ_ONLY:
                discard_connection(alias)
            pause = next(first_pauses, None)
            if pause is None and time.monotonic() >= until:
                raise
        time.sleep(pause or _LATER_PAUSE)


def discard_connection(alias: str) -> None:
    """Django's `close()` alone would give it back to a pool, which would hand it out again."""
    connection = connections[alias]
    if connection.connection is not None and getattr(connection, "pool", None):
        connection.connection.close()
    connection.close()


def reconnect_if_lost(alias: str) -> None:
    connection = connections[alias]
    if connection.connection is None or connection.in_atomic_block:
        return
    if connection.errors_occurred and not connection.is_usable():
        connection.close()


# Open transactions


def in_transaction(alias: str) -> bool:
    """Whether a write would wait for a later commit. A TestCase's transaction does not count."""
    connection = connections[alias]
    if connection.in_atomic_block:
        # Django refuses a durable block inside any other, unless that is a TestCase's.
        with suppress(RuntimeError), transaction.atomic(alias, savepoint=False, durable=True):
            return False
        return True
    if connection.connection is None:  # Asking a closed connection would open it.
        return not connection.settings_dict["AUTOCOMMIT"]
    return not connection.get_autocommit()


def aliases_in_transaction() -> list[str]:
    in_use = connections.all(initialized_only=True)
    return [each.alias for each in in_use if each.in_atomic_block and in_transaction(each.alias)]


def aliases_left_open() -> list[str]:
    """Those with a transaction that no `atomic()` will end: a raw BEGIN, or autocommit off."""
    in_use = connections.all(initialized_only=True)
    return [each.alias for each in in_use if _is_left_open(each)]


def _is_left_open(connection: BaseDatabaseWrapper) -> bool:
    if connection.connection is None or connection.in_atomic_block:
        return False
    if not connection.settings_dict["AUTOCOMMIT"]:
        return False  # The project ends this database's transactions itself.
    if not connection.get_autocommit():
        return True
    if connection.vendor == "postgresql":
        return connection.connection.info.transaction_status in (_PQTRANS_INTRANS, _PQTRANS_INERROR)
    if connection.vendor == "mysql":
        return _keeps_a_savepoint(connection)
    return connection.vendor == "sqlite" and connection.connection.in_transaction


def _keeps_a_savepoint(connection: BaseDatabaseWrapper) -> bool:
    """MySQL's drivers do not tell of a transaction. Outside one, a savepoint is gone at once."""
    try:
        with closing(connection.connection.cursor()) as cursor:
            cursor.execute("SAVEPOINT django_idempotency")
            cursor.execute("RELEASE SAVEPOINT django_idempotency")
    except connection.Database.Error:  # type: ignore[attr-defined]
        return False
    return True


@contextmanager
def leaving_no_block_open() -> Iterator[None]:
    """Around a function. An `atomic()` that it has entered and not left is rolled back."""
    in_use = connections.all(initialized_only=True)
    depths = {connection.alias: len(connection.atomic_blocks) for connection in in_use}
    error = None
    try:
        yield
    finally:
        for connection in connections.all(initialized_only=True):
            for block in reversed(connection.atomic_blocks[depths.get(connection.alias, 0) :]):
                error = TransactionManagementError(
                    f"The function left an atomic() open on {connection.alias!r}, as a suspended "
                    "generator may. It was rolled back."
                )
                block.__exit__(type(error), error, None)
    if error:
        raise error


@contextmanager
def leaving_nothing_open() -> Iterator[None]:
    """Around a handler. A transaction that it leaves open is rolled back, and the handler fails."""
    try:
        yield
    finally:
        left_open = _drop_open_transactions()
    if left_open:
        raise TransactionManagementError(
            f"The handler left a transaction open on {left_open[0]!r}, by a raw BEGIN or by "
            "turning autocommit off. It was rolled back. Use atomic()."
        )


def _drop_open_transactions() -> list[str]:
    left_open = aliases_left_open()
    for alias in left_open:
        with suppress(Error):  # Closing an in-memory database does nothing.
            connections[alias].rollback()
        connections[alias].close()
    return left_open


def is_rollback_only(alias: str) -> bool:
    """An error in raw SQL sets no flag, yet PostgreSQL answers the COMMIT with a rollback."""
    connection = connections[alias]
    if transaction.get_rollback(alias):
        return True
    if connection.vendor != "postgresql":
        return False
    return connection.connection.info.transaction_status > _PQTRANS_INTRANS


class Savepoint(NamedTuple):
    """Taken before a handler, to show afterwards whether the transaction is the same one."""

    id: str
    # Those of the `atomic()` blocks around it.
    enclosing: list[str]


def savepoint(alias: str) -> Savepoint:
    # Django 6.1 has renamed it, and warns about the old name.
    create = getattr(transaction, "savepoint_create", None) or transaction.savepoint
    return Savepoint(create(alias), _open_savepoints(alias))


def _open_savepoints(alias: str) -> list[str]:
    return list(filter(None, connections[alias].savepoint_ids))


def require_intact(alias: str, savepoint: Savepoint | None) -> None:
    """Raise if a handler's writes were lost.

    Raw SQL can end a transaction, MySQL rolls back at a deadlock and carries on, and so does SQLite
    on a full disk. Django notices none of that, and only a lost savepoint tells.
    """
    if is_rollback_only(alias):
        raise marked_for_rollback()
    try:
        # An `atomic()` on a view's `dispatch` has ended by now, and its RELEASE was the same test.
        if savepoint and savepoint.enclosing == _open_savepoints(alias):
            transaction.savepoint_commit(savepoint.id, alias)
    except Error as error:
        if is_transient(error):
            raise
        raise TransactionManagementError(
            "The handler returned a success, but its transaction had already ended. Either it "
            "swallowed an error that rolled back, or it ran COMMIT, ROLLBACK or a statement that "
            "commits, as TRUNCATE does on MySQL and MariaDB."
        ) from error


def marked_for_rollback() -> TransactionManagementError:
    return TransactionManagementError(
        "The handler returned a success, but its transaction is marked for rollback. If it "
        "swallowed an error, put the code that may fail in its own atomic(). If it is a "
        "dry run, call mark_no_effect()."
    )


def has_ended(alias: str, savepoint: Savepoint, failure: Exception) -> bool:
    """After a handler's failure: whether some of its writes may have committed before it."""
    if is_transient(failure) and connections[alias].vendor != "postgresql":
        return False  # The database itself has rolled back, savepoint and all.
    transaction.set_rollback(False, alias)
    try:
        transaction.savepoint_rollback(savepoint.id, alias)
    except Error as error:
        return not is_transient(error)
    return False


def require_open(alias: str) -> None:
    """Otherwise the errors that follow would pass for an outage, and be retried for ever."""
    if connections[alias].closed_in_transaction:
        raise TransactionManagementError(
            "The handler closed the connection that holds its receipt, as close_old_connections() "
            "and Channels' database_sync_to_async do. Use asgiref's sync_to_async."
        )


def explain_durable_block(error: BaseException) -> None:
    if isinstance(error, RuntimeError) and str(error).startswith("A durable atomic block"):
        error.add_note(
            "A receipt's transaction is around its whole handler. "
            "Remove durable=True, or use a reservation."
        )


def when_committed(alias: str, callback: Callable[[], object]) -> None:
    """Like `on_commit`, but at once inside a TestCase."""
    if in_transaction(alias):
        transaction.on_commit(callback, alias)
    else:
        callback()
