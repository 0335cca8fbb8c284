"""Which database errors may be gone when the client retries."""

from django.db import Error, InterfaceError, OperationalError

_SQLITE_BUSY, _SQLITE_LOCKED = 5, 6
MYSQL_LOCK_TIMEOUT = 1205

# Another transaction was in the way: a deadlock, a serialisation failure or a lock not granted.
_CONTENTION = {
    *("40001", "40P01", "55P03"),
    *(f"sqlite:{code}" for code in (_SQLITE_BUSY, _SQLITE_LOCKED)),
    *(f"mysql:{code}" for code in (1020, MYSQL_LOCK_TIMEOUT, 1213, 3572)),
}
# The server is gone, stopping, overloaded, out of time, or read-only during a failover.
_OUTAGE = (
    *("08", "53", "57", "25006", "25P03", "25P04"),
    *(f"mysql:{code}" for code in (1040, 1053, 1290, 1317, 1792, 1836, 1927, 1969, 3024, 4031)),
    *(f"mysql:{code}" for code in (2002, 2003, 2006, 2013, 2055)),
)


def is_contention(error: BaseException) -> bool:
    return isinstance(error, Error) and _code(error) in _CONTENTION


def is_transient(error: BaseException) -> bool:
    if not isinstance(error, Error):
        return False
    # The class alone would not do: SQLite reports a missing table as an OperationalError.
    if code := _code(error):
        return code in _CONTENTION or code.startswith(_OUTAGE)
    return isinstance(error, OperationalError | InterfaceError)


def _code(error: Error) -> str | None:
    cause = error.__cause__
    if sqlite_code := getattr(cause, "sqlite_errorcode", None):
        return f"sqlite:{sqlite_code & 0xFF}"
    if error.args and isinstance(error.args[0], int):
        return f"mysql:{error.args[0]}" if error.args[0] else None
    # psycopg 3 and psycopg2 give the SQLSTATE different names.
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
