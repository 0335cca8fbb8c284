"""What a large backlog costs those who are not in it: other calls, and the console."""

import time
from functools import partial
from statistics import median

from django.contrib.auth.models import User
from django.db import connection, connections, transaction
from django.test import RequestFactory
from django.urls import resolve

from django_idempotency._calls import lanes, taking
from django_idempotency.models import QueuedCall
from tests.support.servers import wait_until

from . import calls
from .contenders import Ours
from .harness import Database, interleaved_medians, new_key, print_table

# Each copy is due a little later than the last.
COPIES = """
INSERT INTO django_idempotency_queuedcall
SELECT copy.*
FROM django_idempotency_queuedcall call,
    generate_series(1, %(size)s) n,
    lpad(to_hex(n), 32, '0') serial,
    LATERAL (SELECT now() + %(due_in)s::interval + n * interval '1 ms' AS due) times,
    jsonb_populate_record(call, jsonb_build_object(
        'id', serial::uuid, 'key', serial, 'next_try_at', due, 'hand_over_at', due,
        'attempts', %(has_failed)s::int, 'failing_since', CASE WHEN %(has_failed)s THEN now() END
    )) copy
"""
BATCH = 20
CALLS = "/console/admin/django_idempotency/queuedcall/"


class Backlog(Database):
    def __init__(self, postgres, name, function, size, due_in, *, has_failed=False):
        super().__init__(postgres, name)
        self.operator = User.objects.create_superuser("operator")
        function.later(new_key())
        with connection.cursor() as cursor:
            cursor.execute(COPIES, {"size": size, "due_in": due_in, "has_failed": has_failed})
            cursor.execute("VACUUM ANALYZE django_idempotency_queuedcall")

    def next_batch(self):
        self.use()
        for _ in range(BATCH):
            calls.call.later(new_key())
        return self.take

    def take(self):
        due = lanes.due_lanes("default", "")
        [lane] = [lane for lane in due if lane.name == "benchmark.call"]
        taken = taking.take_batch(lane, BATCH)
        assert len(taken) == BATCH
        taking.delete(taken)

    def page(self, address):
        self.use()
        request = RequestFactory(HTTP_HOST="localhost").get(address)
        request.user = self.operator
        return lambda: resolve(request.path).func(request).render()


def measure_backlogs(postgres, rounds, most):
    original = connections["default"]
    few = max(most // 500, BATCH)
    backlogs = {
        f"{few:,} due": Backlog(postgres, "few", calls.call, few, "-1 day"),
        f"{most:,} due": Backlog(postgres, "due", calls.call, most, "-1 day"),
        f"{most:,} delayed": Backlog(postgres, "delayed", calls.call, most, "1 day"),
        f"{most:,} failing": Backlog(
            postgres, "failing", calls.call, most, "1 day", has_failed=True
        ),
        f"{most:,} due, of another function": Backlog(
            postgres, "another", calls.other, most, "-1 day"
        ),
    }
    jobs = {
        f"Taking {BATCH} calls": Backlog.next_batch,
        "Front page": partial(Backlog.page, address="/console/admin/"),
        "List of all": partial(Backlog.page, address=f"{CALLS}?state=all"),
        "List of failing": partial(Backlog.page, address=f"{CALLS}?state=failing"),
    }
    cases = {
        (label, name): partial(job, backlog)
        for label, backlog in backlogs.items()
        for name, job in jobs.items()
    }
    seconds = interleaved_medians(cases, rounds, batch=1)
    connections["default"] = original
    print_table(
        f"Behind a backlog, in milliseconds: {rounds} times.",
        ["Backlog", *jobs],
        [[label, *(f"{seconds[label, name] * 1000:.1f}" for name in jobs)] for label in backlogs],
    )


class Merchant(Ours):
    name = "up"

    def queue(self, count, seconds):
        with transaction.atomic():
            for _ in range(count):
                calls.notify.later(new_key(), self.name)

    def rate(self, count):
        turns = [self.run(count) for _ in range(3)]
        return median(count / (ended - committed) for committed, ended in turns)


def measure_held(held, count):
    def all_are_held():
        time.sleep(0.2)  # Counting must leave the worker its core.
        return QueuedCall.objects.filter(waiting_for="turn").count() >= held

    with Merchant().running() as merchant:
        merchant.run(count)
        alone = merchant.rate(count)
        with transaction.atomic():
            for _ in range(held + 1):
                calls.notify.later(new_key(), "down")
        while_holding = merchant.rate(count)
        wait_until(all_are_held, "the failing merchant's calls to be held", 300)
        beside = merchant.rate(count)
    QueuedCall.objects.all().delete()
    print_table(
        f"One merchant's {count} calls in order, in calls a second.",
        ["Alone", f"As {held:,} of another's arrive", "Once those are held"],
        [[f"{rate:.0f}" for rate in (alone, while_holding, beside)]],
    )


def measure(postgres, *, is_quick):
    measure_held(*(50, 5) if is_quick else (100_000, 200))
    measure_backlogs(postgres, *(2, 100) if is_quick else (20, 1_000_000))
