"""IDEMPOTENCY_QUEUE on the database back end of django-tasks, which is django.tasks from 6.0."""

import signal

import pytest

from tests.support.concurrency import PATIENCE

pytestmark = [pytest.mark.slow, pytest.mark.any_database]

TASKS = "django_tasks_database_dbtaskresult"


@pytest.fixture(scope="module")
def shared_project(new_project):
    with new_project(QUEUE="django_tasks") as project:
        yield project


def work(project):
    with project.manage("db_worker", "--batch", "--no-startup-delay", "--no-reload") as worker:
        return worker.process.wait(PATIENCE)


def test_a_call_outlives_a_task_that_fails_and_one_that_is_left_running(project):
    assert [project.web("order", invoice) for invoice in (1, 2, 3)] == [202] * 3
    project.plan("decline", "before_write")
    project.plan("die", "after_commit")
    assert work(project) == -signal.SIGKILL
    tasks = project.query(f"SELECT status FROM {TASKS} ORDER BY enqueued_at")
    assert (tasks, project.paid()) == ([("SUCCESSFUL",), ("RUNNING",), ("READY",)], [2])
    assert project.web("run_after", minutes=6) == 3
    assert work(project) == 0
    assert (project.paid(), project.calls()) == ([1, 2, 3], [])


def test_a_call_goes_to_its_functions_queue(project):
    project.query(f"DELETE FROM {TASKS}")
    project.web("queue", "hook", [1])
    assert project.query(f"SELECT queue_name FROM {TASKS}") == [("hooks",)]


def test_a_table_of_tasks_that_is_missing_fails_no_request(project):
    project.query(f"ALTER TABLE {TASKS} RENAME TO away")
    try:
        assert project.web("order", 1) == 202
    finally:
        project.query(f"ALTER TABLE away RENAME TO {TASKS}")
    assert project.web("run_after", seconds=6) == 1
    assert work(project) == 0
    assert project.paid() == [1]
