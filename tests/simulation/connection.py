"""A real connection to PostgreSQL, through which the world's faults and clock reach the package."""

import re
from datetime import timedelta
from functools import lru_cache

from django.db import OperationalError
from django.db.backends.postgresql.base import DatabaseWrapper

_CLOCK = r"(?i:statement_timestamp\(\))"
_TICK = timedelta(microseconds=1)


class Connection(DatabaseWrapper):
    """A lost session is rolled back, as the server would, and then serves as the next one."""

    world = _session = None
    is_lost = False
    # How many more attempts to connect will fail.
    outage = 0

    def __init__(self, settings_dict):
        super().__init__(settings_dict)
        self.inc_thread_sharing()
        self.execute_wrappers.append(self._execute)

    def end_session(self):
        if self._session:
            self._session.rollback()

    def get_new_connection(self, conn_params):
        if self.outage:
            self.outage -= 1
            self.world.record("fault: reconnection refused")
            self._fail()
        self.is_lost = False
        self._session = self._session or super().get_new_connection(conn_params)
        return self._session

    def is_usable(self):
        return not self.is_lost

    def _close(self):
        self.end_session()

    def _execute(self, execute, sql, params, many, context):
        world = self.world
        summary = sql.split()[0]
        self._pass("before a statement", summary)
        world.now += _TICK
        sql, params = _with_our_clock(sql, params, str(world.now))
        try:
            result = execute(sql, params, many, context)
        except OperationalError as error:
            # Whoever has the lock is stalled, so the wait could only end like this.
            world.require("lock timeout" in str(error), f"PostgreSQL said: {error}")
            world.record("fault: lock time-out", summary)
            self._disturb()
            raise
        if self.autocommit and not summary.startswith("SELECT"):
            self._pass("after a commit", summary)
        return result

    def _commit(self):
        self._pass("before a commit")
        super()._commit()
        self._pass("after a commit")

    def _rollback(self):
        self._require_connected()
        super()._rollback()

    def _set_autocommit(self, autocommit):
        self._require_connected()
        super()._set_autocommit(autocommit)

    def _pass(self, when, detail=""):
        self._require_connected()
        if self.world.moment(when, detail):
            self.world.record(f"fault: connection lost {when}", detail)
            self.end_session()
            self.is_lost, self.outage = True, self.world.dice.choice([0, 0, 0, 1, 4, 99])
            self._disturb()
            self._fail()

    def _require_connected(self):
        if self.is_lost:
            self._fail()

    def _disturb(self):
        call = self.world.worker.call
        if call and self is not self.world.supervisors_connection:
            call.is_disturbed = True

    def _fail(self):
        with self.wrap_database_errors:
            raise self.Database.OperationalError("The connection is lost.")


def _with_our_clock(sql, params, now):
    """The statement and its parameters, with a parameter for each reading of the clock."""
    if isinstance(params, dict):
        return _replacing_clock(sql, "%(now)s"), {**params, "now": now}
    given = iter(params or ())
    params = [next(given) if found == "%s" else now for found in _parameters_and_clocks(sql)]
    return _replacing_clock(sql, "%s"), params


@lru_cache(maxsize=1024)
def _parameters_and_clocks(sql):
    return re.findall(f"%s|{_CLOCK}", sql)


@lru_cache(maxsize=1024)
def _replacing_clock(sql, placeholder):
    return re.sub(_CLOCK, f"{placeholder}::timestamptz", sql)
