"""The manual's recipes under real workers, which are killed in the middle of a task."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.api import KEY
from tests.support.concurrency import PATIENCE
from tests.support.servers import ROOT, AppServer, Postgres, Redis

pytestmark = [pytest.mark.slow, pytest.mark.any_database]

PRELUDE = "from tests.workers.recipes import *\n"
OPEN_ACCOUNT = """
from django.contrib.auth.models import User
Account.objects.create(pk=1, owner=User.objects.create(pk=1, username="ana"))
"""
CLAIM_BONUS = f"""
from django.contrib.auth.models import User
from rest_framework.test import APIClient
(client := APIClient()).force_authenticate(User.objects.get())
print(client.post("/bonus/", headers={{"Idempotency-Key": "{KEY}"}}).status_code)
"""


class Project:
    def __init__(self, postgres, folder):
        self.postgres, self.folder = postgres, folder
        self.environment = {
            "DJANGO_SETTINGS_MODULE": "tests.workers.settings",
            "DATABASE_URL": postgres.url,
            "EXAMPLE_DATA_DIR": str(folder),
        }

    def python(self, *arguments, killed=False):
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env={**os.environ, **self.environment},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert result.returncode == (-signal.SIGKILL if killed else 0), result.stderr
        return result.stdout.strip()

    def run(self, code, **options):
        return self.python("-c", PRELUDE + code, **options)

    def work(self, **options):
        self.python(
            "manage.py", "db_worker", "--batch", "--no-startup-delay", "--no-reload", **options
        )

    def ledger(self):
        sql = "SELECT balance, (SELECT count(*) FROM ledger_deposit) FROM ledger_account"
        return self.postgres.query(sql)[0]


@pytest.fixture
def project(program, tmp_path):
    program("initdb")
    with Postgres() as postgres:
        project = Project(postgres, tmp_path)
        project.python("manage.py", "migrate")
        project.run(OPEN_ACCOUNT)
        yield project


class CeleryWorker(AppServer):
    def command(self):
        options = ["--concurrency=1", "--without-gossip", "--without-mingle", "--loglevel=INFO"]
        return [sys.executable, "-m", "celery", "-A", self.application, "worker", *options]

    def is_ready(self):
        return " ready." in self.log


def test_celery_delivers_again_what_a_killed_worker_had(project, program):
    program("redis-server")
    with Redis() as redis:
        project.environment["BROKER_URL"] = f"redis://127.0.0.1:{redis.port}"
        with CeleryWorker("tests.workers.recipes", project.environment) as worker:
            for invoice, moment in enumerate(["before_commit", "after_commit"], start=1):
                (project.folder / moment).touch()
                deposit = project.run(f"print(apply_invoice.delay({invoice}, 1, 70).get(50))")
                assert not (project.folder / moment).exists()
                assert project.ledger() == (70 * invoice, invoice)
                assert project.postgres.query("SELECT max(id) FROM ledger_deposit") == [
                    (int(deposit),)
                ]
            assert worker.log.count("exited with 'signal 9 (SIGKILL)'") == 2


@pytest.mark.parametrize("moment", ["before_commit", "after_commit"])
def test_a_task_queued_by_a_receipt_runs_once(project, moment):
    def tasks():
        return project.postgres.query("SELECT status FROM django_tasks_database_dbtaskresult")

    (project.folder / "queued").touch()
    project.run(CLAIM_BONUS, killed=True)
    assert tasks() == []
    assert project.run(CLAIM_BONUS * 2).split() == ["202", "202"]
    assert tasks() == [("READY",)]

    (project.folder / moment).touch()
    project.work(killed=True)
    assert tasks() == [("RUNNING",)]
    project.run("requeue_stalled_tasks(timedelta(0))")
    project.work()
    assert (tasks(), project.ledger()) == ([("SUCCESSFUL",)], (500, 1))
