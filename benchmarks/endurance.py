"""Whether a worker leaks, under calls of which some raise, die or hang."""

import time
from itertools import count

from django.db import connection

from django_idempotency.models import QueuedCall

from . import calls
from .contenders import Ours
from .harness import new_key, print_table

SAMPLES = 6
CALLS_A_SECOND = 20
MISHAPS = ["raises", "succeeds", "dies", "succeeds", "hangs"]


def figures(worker):
    supervisor, clerk, *_ = family = worker.family()
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
        [connections] = cursor.fetchone()
    return [
        f"{supervisor.memory_info().rss / 1e6:.1f}",
        f"{clerk.memory_info().rss / 1e6:.1f}",
        f"{worker.megabytes():.0f}",
        len(family),
        connections,
        supervisor.num_fds(),
    ]


def measure(seconds):
    rows = []
    with Ours().running() as worker:
        worker.run(1)
        began = time.monotonic()
        for second in count(1):
            worker.queue(CALLS_A_SECOND, 0)
            calls.mishap.later(new_key(), MISHAPS[second % len(MISHAPS)])
            time.sleep(max(began + second - time.monotonic(), 0))
            if second % (seconds // SAMPLES) == 0:
                rows.append([second, *figures(worker), QueuedCall.objects.due().count()])
            if second >= seconds:
                break
    print_table(
        f"{CALLS_A_SECOND} calls a second. Every five seconds one raises, one dies and one hangs.",
        [
            *("Second", "Supervisor, MB", "Clerk, MB", "All, MB"),
            *("Processes", "Connections", "Supervisor's files", "Calls due"),
        ],
        rows,
    )
    QueuedCall.objects.all().delete()
