"""Queued calls under django-tenants, wherever the package's tables are."""

from contextlib import contextmanager

import pytest
from django.db import ProgrammingError

from tests.support.servers import wait_until

from .project import CALLS

pytestmark = [pytest.mark.slow, pytest.mark.any_database]

SERVED = pytest.mark.parametrize("serve", ["run_after", "run_by_id_after"])


@pytest.fixture(scope="module", params=["SHARED_APPS", "TENANT_APPS", "SHARED_APPS TENANT_APPS"])
def shared_project(request, new_project):
    with new_project(APP_IS_IN=request.param) as project:
        project.web("add_tenant", "a")
        project.web("add_tenant", "b")
        yield project


@pytest.fixture
def schemas(project):
    """Those that can queue a call. Each has queued the payment of its own invoice."""
    project.query("DELETE FROM a.workers_payment; DELETE FROM b.workers_payment")
    names = ["a", "b", *(["public"] if "SHARED_APPS" in project.environment["APP_IS_IN"] else [])]
    for invoice, name in enumerate(names):
        project.web("queue", "pay", [invoice], schema=name)
    return names


def payments(project):
    return [project.paid(schema) for schema in ("a", "b", "public")]


def own_payments(schemas, but=None):
    names = enumerate(("a", "b", "public"))
    return [[invoice] if name in schemas and name != but else [] for invoice, name in names]


@contextmanager
def changed(project, sql, undo):
    project.query(sql)
    try:
        yield
    finally:
        project.query(undo)


@SERVED
def test_a_call_runs_in_the_schema_that_queued_it(project, schemas, serve):
    project.web("queue", "name_the_tenant", [], schema="b")
    assert project.web(serve) == len(schemas) + 1
    assert payments(project) == own_payments(schemas)
    assert project.web("result_of", "name_the_tenant", "b") == ["Tenant", "b"]
    assert project.web("alarm_after", hours=1) is None


def test_the_alert_and_the_worker_visit_every_schema(project, schemas):
    assert project.web("alarm_after", minutes=9) is None
    assert project.web("alarm_after", minutes=2) == {"overdue_calls": len(schemas)}
    with project.manage("idempotency_worker", "--once") as worker:
        assert worker.process.wait(60) == 0
    assert payments(project) == own_payments(schemas)


def test_the_supervisor_serves_every_schema_and_ends_a_dead_calls_record(project, schemas):
    project.plan("die", "while_sending")
    project.web("queue", "mail", [1], schema="b")
    with project.manage("idempotency_worker") as worker:
        worker.wait_for("killed by SIGKILL")
        wait_until(lambda: payments(project) == own_payments(schemas), "the payments")
        worker.process.terminate()
        assert worker.process.wait(60) == 0
    assert project.web("counts") == {"abandoned": 1, "failing_calls": 1}


@SERVED
@pytest.mark.parametrize("gone", ["row", "schema"])
def test_the_call_of_a_tenant_that_is_gone_runs_nowhere(project, schemas, serve, gone):
    rename = {
        "row": "UPDATE tenants_tenant SET schema_name = '{1}' WHERE schema_name = '{0}'",
        "schema": "ALTER SCHEMA {0} RENAME TO {1}",
    }[gone]
    with changed(project, rename.format("a", "gone"), rename.format("gone", "a")):
        project.web(serve)
        project.web(serve, days=4)
        assert project.web("alarm_after") == {"given_up_calls": 1}
    assert payments(project) == own_payments(schemas, but="a")


def test_a_schema_whose_table_is_broken_holds_up_no_other(project, schemas):
    broken = f'CREATE SCHEMA "0"; CREATE TABLE "0".{CALLS} (id uuid)'
    with changed(project, broken, 'DROP SCHEMA "0" CASCADE'), pytest.raises(ProgrammingError):
        project.web("maintenance.run_due")
    assert payments(project) == own_payments(schemas)
