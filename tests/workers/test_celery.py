"""IDEMPOTENCY_QUEUE on Celery and Redis. `run_after` does what `idempotency_worker` would."""

import pytest
from redis import Redis

from tests.support.servers import free_port, wait_until

from .project import hanging

pytestmark = [pytest.mark.slow, pytest.mark.any_database]


@pytest.fixture(scope="module")
def shared_project(new_project, redis):
    with new_project(
        QUEUE="celery", CELERY_BROKER_URL=f"redis://127.0.0.1:{redis.port}"
    ) as project:
        yield project


@pytest.fixture(autouse=True)
def broker(redis):
    with Redis("127.0.0.1", redis.port) as client:
        client.flushall()
        yield client


def test_a_request_hands_its_call_over_and_the_task_stores_no_result(project, broker):
    assert project.web("order", 1) == 202
    ((call_id,),) = project.calls("id")
    assert str(call_id) in str(broker.lindex("celery", 0))
    with project.celery() as worker:
        worker.wait_for("succeeded")
    assert (project.paid(), project.calls()) == ([1], [])
    assert broker.keys("celery-task-meta*") == []


def test_a_call_goes_to_its_functions_queue(project, broker):
    project.web("queue", "hook", [1])
    assert project.web("run_after", seconds=6) == 1
    assert broker.llen("hooks") == 2
    assert broker.llen("celery") == 0


def test_a_failover_broker_takes_the_call_if_the_first_is_down(new_project, redis, broker):
    brokers = f"redis://127.0.0.1:{free_port()};redis://127.0.0.1:{redis.port}"
    with new_project(QUEUE="celery", CELERY_BROKER_URL=brokers) as project:
        project.web("queue", "pay", [1], [2])
    assert broker.llen("celery") == 2


def test_a_slow_task_is_left_alone_for_its_abandon_after(project):
    met = project.plan("hang", "before_write")
    project.web("queue", "charge", [1])
    with project.celery("--concurrency=2"):
        with hanging(met):
            assert project.web("run_after", minutes=4) == 0
            assert project.web("counts") == {"running": 1}
        project.wait_until_done()
    assert project.paid() == [1]


def test_calls_keep_their_order_and_a_waiting_one_can_be_cancelled(project):
    met = project.plan("hang", "before_write")
    project.web("queue", "ordered", [0])
    with project.celery("--concurrency=3"), project.manage("idempotency_worker"):
        with hanging(met):
            project.web("queue", "ordered", *([invoice] for invoice in range(1, 20)))
            wait_until(lambda: len(project.paid()) == 10, "the other line")
            assert project.paid() == list(range(1, 20, 2))
            assert project.web("cancel", "ordered", 0) is False
            assert project.web("cancel", "ordered", 2) is True
        project.wait_until_done()
    in_order = project.query("SELECT invoice_id FROM workers_payment ORDER BY id")
    assert [invoice for (invoice,) in in_order] == [*range(1, 20, 2), 0, *range(4, 20, 2)]


def test_the_worker_hands_over_again_what_a_flush_lost(project, broker):
    project.web("order", 1)
    assert broker.delete("celery") == 1
    with project.celery(), project.manage("idempotency_worker"):
        project.web("advance", seconds=6)
        project.wait_until_done()
    assert project.paid() == [1]


@pytest.mark.parametrize("trouble", ["stopped", "frozen"])
def test_requests_are_answered_while_the_broker_is_in_trouble(project, redis, trouble):
    project.web("order", 0)  # The web process has a connection, which then goes bad.
    invoices = list(range(1, 16))  # More threads than Celery's pool has connections.
    with getattr(redis, trouble)():
        assert project.web("order_at_once", invoices) == [202] * 15
        project.web("queue", "pay", *([number] for number in range(16, 30)))
    assert (project.paid(), len(project.calls())) == ([], 30)
    assert project.web("run_after", seconds=6) == 30
    with project.celery():
        project.wait_until_done()
    assert project.paid() == list(range(30))


def test_a_backlog_gets_few_copies_of_a_call_and_each_runs_once(project, broker):
    for invoice in range(5):
        project.web("order", invoice)
    for _ in range(60):
        project.web("run_after", minutes=1)
    messages = broker.llen("celery")
    assert 5 < messages <= 5 * 10
    assert project.calls() == [(0,)] * 5
    with project.celery("--concurrency=3") as worker:
        worker.wait_for("succeeded", messages)
    assert (project.paid(), project.calls()) == (list(range(5)), [])


def test_a_task_that_passes_its_time_limit_is_tried_again(project):
    endings = {"hang": "unexpected: SoftTimeLimitExceeded", "ignore_soft_limit": "Hard time limit"}
    with project.celery("--soft-time-limit=1", "--time-limit=2") as worker:
        for invoice, (mishap, words) in enumerate(endings.items()):
            met = project.plan(mishap)
            project.web("queue", "pay", [invoice])
            worker.wait_for(words)
            assert (met.exists(), project.calls()) == (True, [(1,)])
            project.finish()
    assert project.paid() == [0, 1]


def test_a_whole_worker_is_killed_with_the_messages_that_it_had_fetched(project, broker):
    met = project.plan("hang", "before_write")
    project.web("queue", "charge", [1])
    project.web("queue", "pay", [2], [3])
    with project.celery() as worker, hanging(met):
        wait_until(lambda: not broker.llen("celery"), "the worker to fetch them all")
        worker.stop()
    assert project.web("run_after", minutes=6) == 3
    with project.celery() as worker:
        worker.wait_for("succeeded", 3)
        assert project.paid() == [2, 3]
        assert project.calls("waiting_for") == [("person",)]
        project.web("release")
        assert project.web("run_after") == 1
        project.wait_until_done()
    assert project.paid() == [1, 2, 3]
