"""Restarts, poolers, failover and shards."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from uuid import uuid4

import pytest

from tests.support.servers import PgBouncer, Postgres, wait_until

from .audit import assert_sound
from .client import Operation, retried, send, settled
from .ledger import database
from .load import Load
from .test_kills import kill_at_every_moment

pytestmark = pytest.mark.slow


def finish(load, server):
    """A payout whose worker lost the database stays abandoned until that worker is gone."""
    while not load.finishes_within(3):
        server.stop()
        server.start()


def test_postgresql_stops_in_immediate_mode_under_load(ledger):
    server = ledger.serve("--workers=4")
    with ledger.housekeeping(), Load([server], 240) as load:
        for share in (0.4, 0.7):
            load.begin_until(share)
            ledger.postgres.stop()
            ledger.postgres.start()
        finish(load, server)
    assert ledger.postgres.log.count("automatic recovery in progress") == 2
    assert_sound(ledger, load.answers)


def test_failover_to_a_synchronous_standby(ledger):
    primary = ledger.postgres
    standby = ledger.enter_context(Postgres(durable=True, standby_of=primary))
    primary.query("ALTER SYSTEM SET synchronous_standby_names = '*'")
    primary.query("SELECT pg_reload_conf()")
    in_sync = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
    wait_until(lambda: primary.query(in_sync), "the standby")
    ledger.databases["default"] |= {
        "HOST": "127.0.0.1,127.0.0.1",
        "PORT": f"{primary.port},{standby.port}",
        "OPTIONS": {"target_session_attrs": "read-write"},
    }
    server = ledger.serve("--workers=4")
    with ledger.housekeeping(), Load([server], 240) as load:
        load.begin_until(0.5)
        primary.stop()
        assert standby.query("SELECT pg_promote()") == [(True,)]
        ledger.postgres = standby
        finish(load, server)
    assert_sound(ledger, load.answers)


@pytest.mark.parametrize("atomic", [False, True])
def test_two_app_servers_behind_pgbouncer(ledger, program, atomic):
    program("pgbouncer")
    bouncer = ledger.enter_context(PgBouncer(ledger.postgres, pool_size=3))
    ledger.databases["default"] |= {"PORT": bouncer.port, "ATOMIC_REQUESTS": atomic}
    with Load([ledger.serve("--workers=4") for _ in range(2)], 200) as load:
        pass
    assert_sound(ledger, load.answers)
    assert set(load.attempts) <= {"201", "201 replayed", "503 idempotency_in_progress"}
    assert ledger.postgres.query("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'") == []


@pytest.mark.parametrize("atomic", [False, True])
def test_djangos_pool_with_one_connection(ledger, atomic):
    pool = {"pool": {"min_size": 1, "max_size": 1}}
    ledger.databases["default"] |= {"CONN_MAX_AGE": 0, "OPTIONS": pool, "ATOMIC_REQUESTS": atomic}
    with Load([ledger.serve("--threads=8")], 150) as load:
        pass
    assert_sound(ledger, load.answers)
    assert set(load.attempts) == {"201", "201 replayed"}


def test_two_shards_whose_replicas_lag(ledger, mode):
    primary = ledger.postgres
    for shard in ("east", "west"):
        primary.query(f"CREATE DATABASE {shard}")
        ledger.databases[shard] = database(primary.port, NAME=shard)
    for shard in ("east", "west"):
        ledger.manage("migrate", "--run-syncdb", f"--database={shard}")
    replica = ledger.enter_context(Postgres(standby_of=primary))
    replica.query("SELECT pg_wal_replay_pause()")
    for shard in ("east", "west"):
        ledger.databases[f"{shard}_replica"] = database(replica.port, NAME=shard)
    server = ledger.serve("--workers=4")

    def create(shard, key, **headers):
        return send(server, Operation(mode, key), shard=shard, **headers)

    def entries(shard, postgres=primary):
        return postgres.query("SELECT count(*) FROM app_entry", database=shard)[0][0]

    key = str(uuid4())
    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda shard: retried(partial(create, shard, key)), ["east", "west"] * 8)
    assert sorted(map(str, answers)) == ["201"] * 2 + ["201 replayed"] * 14
    assert (entries("east"), entries("west"), entries("east", replica)) == (1, 1, 0)

    for key in kill_at_every_moment(partial(create, "west")):
        survived = entries("west")
        answer = (
            create("west", key) if mode == "reservation" else settled(partial(create, "west", key))
        )
        assert entries("west") - survived == (str(answer) == "201")
        assert answer.status == 201 or mode == "reservation"
    [(keys,)] = primary.query("SELECT count(*) FROM django_idempotency_record", database="west")
    assert entries("west") == keys if mode == "receipt" else entries("west") <= keys
    assert entries("east") == 1
