"""Sixteen clients against gunicorn."""

import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from statistics import quantiles
from uuid import uuid4

from tests.support.servers import Gunicorn

from .harness import BODY, InProcessClient, print_table

CLIENTS, WORKERS = 16, 4
CASES = [
    ("Unprotected", "plain", False),
    ("`RECEIPT`, distinct keys", "receipt", False),
    ("`RESERVATION`, distinct keys", "reservation", False),
    ("`RECEIPT`, one hot key", "receipt", True),
    ("`RESERVATION`, one hot key", "reservation", True),
]


def measure(turns, turn_seconds):
    headers = {
        "Authorization": f"Token {InProcessClient().token.key}",
        "Content-Type": "application/json",
    }

    def client(view, hot_key, deadline):
        results = []
        while (start := time.perf_counter()) < deadline:
            key = {"Idempotency-Key": hot_key or str(uuid4())}
            with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
                connection.request("POST", f"/{view}/", BODY, {**headers, **key})
                status = connection.getresponse().status
            results.append((time.perf_counter() - start, status))
        return results

    results = defaultdict(list)
    with (
        Gunicorn("example_project.wsgi", {}, f"--workers={WORKERS}") as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for turn in range(turns + 1):
            for label, view, is_hot in CASES:
                arguments = (view, is_hot and str(uuid4()), time.perf_counter() + turn_seconds)
                futures = [pool.submit(client, *arguments) for _ in range(CLIENTS)]
                answers = [answer for future in futures for answer in future.result()]
                results[label] += answers if turn else []  # The first turn is a warm-up.

    rows = []
    for label, answers in results.items():
        statuses = Counter(status for _, status in answers)
        assert set(statuses) <= {201, 503}, statuses
        p99 = quantiles([seconds for seconds, _ in answers], n=100)[-1]
        rate = statuses[201] / (turns * turn_seconds)
        rows.append([label, f"{rate:.0f}", f"{p99 * 1000:.0f}", statuses[503]])
    print_table(
        f"Under load: {CLIENTS} clients, {WORKERS} workers, {turns * turn_seconds} s each.",
        ["", "201s a second", "p99, ms", "Told to retry"],
        rows,
    )
