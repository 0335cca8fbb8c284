"""`idempotency_worker`, as a process manager runs it, beside a database that has its troubles."""

import json

import pytest

from tests.support.concurrency import PATIENCE
from tests.support.servers import PgBouncer, Postgres, wait_until

from .project import CALLS, Project, hanging

pytestmark = [pytest.mark.slow, pytest.mark.any_database]


@pytest.fixture(scope="module")
def shared_project(new_project):
    with new_project() as project:
        yield project


def test_two_workers_share_a_backlog_and_outlive_a_restart_of_the_database(project, postgres):
    first, second = project.plan("hang"), project.plan("hang")
    project.web("queue", "pay", *([invoice] for invoice in range(100)))
    command = ["idempotency_worker", "--processes=1"]
    with project.manage(*command) as one, project.manage(*command) as two:
        with hanging(first), hanging(second):
            postgres.stop()  # Each is in the middle of a transaction.
        try:
            one.wait_for("Trying again")
            two.wait_for("Trying again")
        finally:
            postgres.start()
        project.finish(by="advance")
    assert project.paid() == list(range(100))


def test_a_result_outlasts_a_restart_of_the_database(project, postgres):
    met = project.plan("hang", "while_sending")
    project.web("queue", "mail", [1])
    with project.manage("idempotency_worker") as worker:
        wait_until(met.exists, "the mail")
        with postgres.stopped():
            met.unlink()
            worker.wait_for("Trying again", times=4)  # That is past its time limit.
        project.wait_until_done()
    assert project.web("result_of", "mail", None, 1) == "sent"


def test_after_an_outage_it_does_not_take_over_its_own_call(project, postgres):
    met = project.plan("hang", "while_sending")
    project.web("queue", "slow", [1])
    with project.manage("idempotency_worker") as worker:
        with hanging(met):
            project.query(f"UPDATE {CALLS} SET next_try_at = now() + '2 s'")
            with postgres.stopped():
                worker.wait_for("Trying again", times=4)
            project.web("queue", "slow", [2])
            wait_until(lambda: len(project.calls()) == 1, "a later call")
            assert project.calls() == [(1,)]
        project.wait_until_done()


@pytest.mark.parametrize("trouble", ["stopped", "frozen"])
def test_a_database_in_trouble_holds_up_no_other_and_no_shutdown(project, trouble):
    project.web("queue", "pay", [1])
    with Postgres() as other, getattr(other, trouble)():
        command = ["idempotency_worker", "--skip-checks"]
        with project.manage(*command, OTHER_DATABASE_URL=other.url) as worker:
            project.wait_until_done()
            worker.process.terminate()
            assert worker.process.wait(20) == 0


def test_a_call_whose_database_is_gone_holds_up_no_shutdown(project, postgres):
    met = project.plan("hang", "while_sending")
    project.web("queue", "mail", [1])
    with project.manage("idempotency_worker") as worker:
        wait_until(met.exists, "the mail")
        with postgres.stopped():
            met.unlink()
            worker.process.terminate()
            assert worker.process.wait(30) == 0


def test_it_works_behind_pgbouncer(project, postgres, program):
    program("pgbouncer")
    project.plan("die", "before_write")
    project.web("queue", "pay", *([invoice] for invoice in range(200)))
    with PgBouncer(postgres, pool_size=3) as bouncer:
        settings = json.dumps({"PORT": bouncer.port, "CONN_MAX_AGE": None})
        with project.manage("idempotency_worker", DATABASE_SETTINGS=settings):
            wait_until(lambda: len(project.paid()) == 199, "the others")
            project.finish(by="advance")
    assert project.paid() == list(range(200))


def test_it_follows_a_failover_under_a_connection_pool(program, tmp_path):
    program("initdb")
    with Postgres() as old, Project(old, tmp_path) as project, Postgres(standby_of=old) as new:
        hosts = {"HOST": "127.0.0.1,127.0.0.1", "PORT": f"{old.port},{new.port}"}
        options = {"pool": True, "target_session_attrs": "read-write"}
        settings = json.dumps({**hosts, "OPTIONS": options})
        with project.manage("idempotency_worker", DATABASE_SETTINGS=settings) as worker:
            project.web("queue", "pay", [1])
            project.wait_until_done()
            project.web("queue_for_tomorrow", "pay", [2], [3])
            calls = f"SELECT 1 FROM {CALLS} WHERE key = '3'"
            wait_until(lambda: new.query(calls, database=project.database), "the standby")
            new.query("SELECT pg_promote()")
            # The former primary keeps its connections, but only to read.
            old.query("ALTER SYSTEM SET default_transaction_read_only = on")
            old.query("SELECT pg_reload_conf()")
            for server in (new, old):
                with server.cursor(project.database) as cursor:
                    cursor.execute("SET default_transaction_read_only = off")
                    cursor.execute(f"UPDATE {CALLS} SET next_try_at = now()")
            project.postgres = new
            project.wait_until_done()
            assert "failed" not in worker.log
            worker.process.terminate()
            assert worker.process.wait(PATIENCE) == 0
        assert project.paid() == [1, 2, 3]


def test_it_serves_only_its_queues(project):
    project.web("queue", "pay", [1])
    project.web("queue", "hook", [2])
    with project.manage("idempotency_worker", "--queue=hooks"):
        wait_until(lambda: len(project.calls()) == 1, "the hook")
    assert project.paid() == [2]
    assert project.calls() == [(0,)]
