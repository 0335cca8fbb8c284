"""The worker beside two other queues, and the cost of queueing a call."""

import random
import time
from collections import defaultdict
from functools import partial
from statistics import median

from django.db import connection

from django_idempotency import once
from django_idempotency.models import QueuedCall
from tests.app.models import Entry

from . import calls
from .contenders import Ours, OursReconnecting, PgQueuer, Procrastinate
from .harness import interleaved_medians, new_key, print_table

CONTENDERS = {
    "`idempotency_worker`": Ours(),
    "The same, with `CONN_MAX_AGE = 0`": OursReconnecting(),
    "procrastinate 3.10": Procrastinate(),
    "PgQueuer 1.6": PgQueuer(),
}


def seconds_to_start(contender):
    time.sleep(random.uniform(0.05, 0.15))  # So that it falls anywhere between two polls.
    committed, _ = contender.run(1)
    return float(Entry.objects.latest("pk").owner) - committed


def one_turn(contender, size):
    contender.run(1)
    idle_megabytes = contender.megabytes()
    before = contender.cpu_seconds()
    time.sleep(size / 400)
    idle_share = (contender.cpu_seconds() - before) / (size / 400)
    starts = [seconds_to_start(contender) for _ in range(max(size // 100, 1))]
    contender.run(size // 4)
    committed, ended = contender.run(size)
    busy_megabytes = contender.megabytes()
    slow_count = max(size // 20, 1)
    slow_committed, slow_ended = contender.run(slow_count, 0.2)
    return [
        size / (ended - committed),
        slow_count / (slow_ended - slow_committed),
        median(starts) * 1000,
        max(starts) * 1000,
        idle_share * 100,
        idle_megabytes,
        busy_megabytes,
    ]


def measure_rates(turns, size):
    figures = defaultdict(list)
    for _ in range(turns):
        for label, contender in CONTENDERS.items():
            with contender.running():
                figures[label].append(one_turn(contender, size))
    print_table(
        f"One worker: the median of {turns} turns, of {size} quick calls each.",
        [
            *("", "Quick calls a second", "Slow calls a second", "Start, ms", "Slowest start, ms"),
            *("Idle, % of a core", "Idle, MB", "Busy, MB"),
        ],
        [
            [label, *(f"{median(column):.1f}" for column in zip(*rows, strict=True))]
            for label, rows in figures.items()
        ],
    )


def bare_insert(key):
    with connection.cursor() as cursor:
        cursor.execute(
            "INSERT INTO django_idempotency_queuedcall (id, name, key, digest, module, "
            "schema_name, arguments, attempts, failure, handovers, created_at, waiting_since, "
            "next_try_at, hand_over_at) "
            "VALUES (%s, 'bare', %s, %s, 'bare', '', %s, 0, '', 0, now(), now(), now(), now())",
            [key, key, key, key * 8],
        )


@once("benchmark.batch", key=lambda key, *args: key, fingerprint=lambda *args: "", mode="receipt")
def batch(key, queue, keys):
    for each in keys:
        queue(each)


def measure_queueing(rounds):
    def one(queue):
        return partial(queue, new_key())

    def many(queue):
        return partial(batch, new_key(), queue, [new_key() for _ in range(500)])

    ways = {"`later()`": calls.other.later, "A bare INSERT of such a row": bare_insert}
    singly = interleaved_medians({k: partial(one, way) for k, way in ways.items()}, rounds, 20)
    together = interleaved_medians({k: partial(many, way) for k, way in ways.items()}, rounds, 1)
    QueuedCall.objects.all().delete()
    print_table(
        f"Queueing: {rounds} rounds.",
        ["", "One call, ms", "500 in a receipt, ms"],
        [[way, f"{singly[way] * 1000:.2f}", f"{together[way] * 1000:.0f}"] for way in ways],
    )


def measure(*, is_quick):
    measure_rates(*(1, 40) if is_quick else (3, 2000))
    measure_queueing(rounds=1 if is_quick else 20)
