"""A queue of the project's own. The real ones are in tests/workers."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.core import checks
from django.db import transaction

from django_idempotency import presets, queues
from django_idempotency._calls import handing_over, queueing, registry
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall
from tests.app.models import Entry

from .functions import raising, receipt, run_after, sharded, the_call, write
from .test_queueing import queue_and_create


@pytest.fixture
def messages(settings):
    sent = []
    settings.IDEMPOTENCY_QUEUE = lambda call_id: sent.append(call_id)
    return sent


def test_a_call_is_handed_over_by_its_id_once_it_has_committed(messages):
    with transaction.atomic():
        receipt.later(1)
        assert messages == []
    assert messages == [str(the_call().pk)]
    for message in messages * 2:
        queues.run(message)
    assert (Entry.objects.count(), QueuedCall.objects.count()) == (1, 0)


def test_the_worker_runs_nothing_and_hands_over_with_a_doubling_pause(messages, body):
    receipt.later(1)
    handed = [run_after(seconds=seconds) for seconds in (0, 6, 6, 6, 12, 12)]
    assert (handed, len(messages), body.runs) == ([0, 1, 0, 1, 0, 1], 4, [])


def test_a_message_that_comes_early_does_nothing(messages, body):
    receipt.after(timedelta(hours=1), 1)
    queues.run(the_call().pk)
    assert (run_due(), messages, body.runs) == (0, [], [])
    assert run_after(hours=1) == 1
    queues.run(messages[0])
    assert Entry.objects.count() == 1


def test_a_failed_call_is_handed_over_when_it_is_due_again(messages, body):
    body.act = raising(TimeoutError())
    receipt.later(1)
    queues.run(messages.pop())
    body.act = write
    assert (run_due(), run_after(seconds=6)) == (0, 1)
    queues.run(messages.pop())
    assert Entry.objects.count() == 1


def test_a_queue_that_is_down_fails_no_request(settings, serve, alice, caplog):
    def down(call_id):
        raise ConnectionError("redis://:password@broker")

    settings.IDEMPOTENCY_QUEUE = down
    serve(queue_and_create, presets.RECEIPT)
    assert alice.post().status_code == 201
    assert "ConnectionError" in caplog.text
    assert "password" not in caplog.text
    settings.IDEMPOTENCY_QUEUE = queues.run
    run_after(minutes=1)
    assert not QueuedCall.objects.exists()


def test_an_id_is_enough_to_find_a_shard(messages, shards):
    sharded.later(1, "other")
    queues.run(messages[0])
    assert sharded.record(1, "other").state == "completed"


def test_a_call_is_found_even_if_its_id_looks_like_another_places(messages, shards):
    sharded.later(1, "other")
    misleading = messages[0][:-4] + queueing.place_mark("default", "")
    QueuedCall.objects.using("other").update(id=misleading)
    queues.run(misleading)
    assert sharded.record(1, "other").state == "completed"


@pytest.mark.parametrize(("seconds", "handed"), [(0.001, 50), (0.4, 3), (5, 1)])
def test_a_slow_queue_is_left_to_the_worker(settings, monkeypatch, seconds, handed):
    sent = []
    settings.IDEMPOTENCY_QUEUE = lambda call_id: sent.append(call_id)
    monkeypatch.setattr(
        handing_over, "time", SimpleNamespace(monotonic=lambda: len(sent) * seconds)
    )
    with transaction.atomic():
        for key in range(50):
            receipt.later(key)
    assert len(sent) == handed
    run_after(seconds=6)
    assert len(set(sent)) == 50


def test_a_queue_in_a_database_cannot_roll_back_the_callers_writes(settings, shards, caplog):
    settings.IDEMPOTENCY_QUEUE = lambda call_id: Entry.objects.create(owner=None)
    with transaction.atomic(), transaction.atomic("other"):
        write()
        sharded.later(1, "other")
    assert "IntegrityError" in caplog.text
    assert Entry.objects.count() == 1


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        ({}, ["E041"]),
        ({"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"}, ["E041"]),
        ({"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": ["hooks"]}, ["E042"]),
        ({"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": []}, []),
        ({"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": ["default", "hooks"]}, []),
        ({"BACKEND": "django_tasks_db.DatabaseBackend"}, ["E042"]),
    ],
)
def test_django_tasks_needs_a_worker_and_its_queue(settings, monkeypatch, backend, expected):
    # Other functions that the suite has imported name queues of their own.
    monkeypatch.setattr(registry, "all_functions", registry.registry["hook"].values)
    settings.IDEMPOTENCY_QUEUE = "django_idempotency.queues.django_tasks"
    settings.TASKS = {"default": backend}
    errors = checks.run_checks(tags=["django_idempotency"])
    assert [error.id.rpartition(".")[2] for error in errors] == expected
