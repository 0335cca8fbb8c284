"""How many calls a worker runs in a second, beside django-tasks-db, and behind a backlog."""

from functools import partial

from django.core.management import call_command
from django.db import connection, connections, transaction
from django_tasks import task

from django_idempotency import once
from django_idempotency._calls.worker import Sweep
from django_idempotency.models import QueuedCall
from tests.app.models import Entry

from .harness import Database, interleaved_medians, new_key, print_table

# Each copy is due a little later than the last, and all of them after the calls that are timed.
COPIES = """
INSERT INTO django_idempotency_queuedcall
SELECT (jsonb_populate_record(call, jsonb_build_object(
    'id', gen_random_uuid(), 'key', gen_random_uuid(), 'due_at', due, 'hand_over_at', due
))).*
FROM django_idempotency_queuedcall call, generate_series(1, %s) n,
    LATERAL (SELECT now() + %s::interval + n * interval '1 ms' AS due) times
"""
ROUND = 20


@once("benchmark.call", key=lambda key: key, mode="receipt")
def insert(key):
    return Entry.objects.create().pk


@task
def insert_as_task(key):
    return insert(key)


def measure_rates(rounds, calls):
    def backlog(queue, *command):
        with transaction.atomic():
            for _ in range(calls):
                queue(new_key())
        return partial(call_command, *command, verbosity=0)

    theirs = ("db_worker", "--batch", "--no-startup-delay", "--no-reload")
    cases = {
        "`idempotency_worker`": partial(backlog, insert.later, "idempotency_worker", "--once"),
        "django-tasks-db 0.13.0": partial(backlog, insert_as_task.enqueue, *theirs),
    }
    for label, case in cases.items():
        before = Entry.objects.count()
        case()()
        assert Entry.objects.count() == before + calls, f"{label} ran too few"
    seconds = interleaved_medians(cases, rounds, batch=1)
    print_table(
        f"One worker: {rounds} backlogs of {calls} calls each.",
        ["", "Calls a second"],
        [[label, f"{calls / seconds[label]:.0f}"] for label in cases],
    )


class Backlog(Database):
    def __init__(self, postgres, name, size, due_in):
        super().__init__(postgres, name)
        insert.later(new_key())
        with connection.cursor() as cursor:
            cursor.execute(COPIES, [size, due_in])
            QueuedCall.objects.filter(pk=QueuedCall.objects.earliest("created_at").pk).delete()
            cursor.execute("VACUUM ANALYZE django_idempotency_queuedcall")

    def next_round(self):
        self.use()
        keys = [new_key() for _ in range(ROUND)]
        for key in keys:
            insert.later(key)
        QueuedCall.objects.filter(key__in=keys).update(due_at="2000-01-01T00:00Z")
        return Sweep(is_stopping=bool).serve_round


def measure(postgres, rounds, most):
    measure_rates(max(rounds // 5, 1), calls=min(most, 200))
    original = connections["default"]
    kinds = {
        "100 waiting": (100, "-1 day"),
        f"{most:,} waiting": (most, "-1 day"),
        f"{most:,} not yet due": (most, "1 day"),
    }
    cases = {
        label: Backlog(postgres, f"calls_{number}", *kind).next_round
        for number, (label, kind) in enumerate(kinds.items())
    }
    seconds = interleaved_medians(cases, rounds, batch=1)
    connections["default"] = original
    print_table(
        f"Taking and running a call: {rounds * ROUND} each.",
        ["", "ms"],
        [[label, f"{seconds[label] / ROUND * 1000:.2f}"] for label in cases],
    )
