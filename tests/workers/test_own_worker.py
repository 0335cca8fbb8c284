"""`idempotency_worker`, as a process manager runs it."""

import pytest

from tests.support.concurrency import PATIENCE

from .project import hanging

pytestmark = [pytest.mark.slow, pytest.mark.any_database]


@pytest.fixture(scope="module")
def shared_project(new_project):
    with new_project() as project:
        yield project


def test_two_workers_share_a_backlog_and_outlive_a_restart_of_the_database(project, postgres):
    first, second = project.plan("hang"), project.plan("hang")
    project.web("queue", "pay", *([invoice] for invoice in range(100)))
    with project.manage("idempotency_worker") as one, project.manage("idempotency_worker") as two:
        with hanging(first), hanging(second):
            postgres.stop()  # Each is in the middle of a transaction.
        try:
            one.wait_for("Trying again")
            two.wait_for("Trying again")
            first, second = project.plan("hang"), project.plan("hang")
        finally:
            postgres.start()
        with hanging(first), hanging(second):
            assert project.paid() == []
        project.finish(by="advance")
        processes = project.query("SELECT DISTINCT process FROM workers_payment")
        assert set(processes) == {(one.process.pid,), (two.process.pid,)}
    assert project.paid() == list(range(100))


def test_sigterm_ends_it_after_the_call_in_hand_or_while_it_is_idle(project):
    met = project.plan("hang")
    project.web("queue", "charge", [1], [2])
    with project.manage("idempotency_worker") as busy:
        with hanging(met):
            busy.process.terminate()
        assert busy.process.wait(PATIENCE) == 0
    assert (project.paid(), project.calls()) == ([1], [(0,)])
    with project.manage("idempotency_worker") as idle:
        project.wait_until_done()
        idle.process.terminate()
        assert idle.process.wait(PATIENCE) == 0
    assert project.paid() == [1, 2]
