"""What the server says that it did. It also sees the packages that have their own connections."""

import re
from contextlib import contextmanager

from django.db import connection

from django_idempotency.models import Record
from tests.support.servers import wait_until


@contextmanager
def server_setting(postgres, name, value):
    def change_to(value):
        postgres.query(f"ALTER SYSTEM SET {name} = '{value}'")
        postgres.query("SELECT pg_reload_conf()")
        wait_until(lambda: postgres.query(f"SHOW {name}") == [(value,)], "the reload")

    [(usual,)] = postgres.query(f"SHOW {name}")
    change_to(value)
    yield
    change_to(usual)


def count_sql(postgres, cases):
    """For each case: its queries, and its commits that wrote."""

    def next_transaction_id():
        return postgres.query("SELECT txid_current()")[0][0]

    counts = {}
    with (
        server_setting(postgres, "autovacuum", "off"),
        server_setting(postgres, "log_statement", "all"),
    ):
        for name, case in cases.items():
            request, first_id, start = case(), next_transaction_id(), len(postgres.log)
            request()
            verbs = re.findall(r"LOG: +(?:statement|execute [^:]*):\s+(\w+)", postgres.log[start:])
            queries = [verb for verb in verbs if verb not in ("BEGIN", "COMMIT", "ROLLBACK")]
            counts[name] = len(queries), next_transaction_id() - first_id - 1
    return counts


def count_writes(postgres, cases, requests):
    """For each case: the mean bytes of WAL, and of the records' dead rows that need a vacuum."""
    counts = {}
    with server_setting(postgres, "autovacuum", "off"):
        for name, case in cases.items():
            before = _written(postgres)
            for _ in range(requests):
                case()()
            counts[name] = [
                (b - a) / requests for a, b in zip(before, _written(postgres), strict=True)
            ]
    return counts


def _written(postgres):
    # A session reports its statistics when it ends, at the latest.
    connection.ensure_connection()
    is_open = f"SELECT FROM pg_stat_activity WHERE pid = {connection.connection.info.backend_pid}"
    connection.close()
    wait_until(lambda: not postgres.query(is_open), "the session's end")
    return postgres.query(
        "SELECT pg_current_wal_insert_lsn() - '0/0', n_tup_upd - n_tup_hot_upd + n_tup_del "
        "FROM pg_stat_user_tables WHERE relname = %s",
        [Record._meta.db_table],
    )[0]
