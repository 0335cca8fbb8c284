"""How the fingerprint's time grows with the body, and what it costs beside parsing that body."""

import gc
import json
from functools import partial

from rest_framework.request import Request
from rest_framework.test import APIRequestFactory

from tests.support.api import fingerprint

from .harness import interleaved_medians, peak_bytes, print_table

SIZES = (200_000, 500_000, 2_000_000)
# The same for every size: the median of short samples would leave out the garbage collector.
BYTES_A_SAMPLE = 2_000_000
LINE = {"sku": "A-1000", "quantity": 3, "price": 10.25, "tags": ["x", "é"]}
BODIES = {
    "JSON, a list of objects": lambda size: json.dumps([LINE] * (size // len(json.dumps(LINE)))),
    "JSON, one wide object": lambda size: json.dumps({f"{n:010}": 1 for n in range(size // 17)}),
    "JSON, one long number": lambda size: "7" * size,
}
LARGE_BODIES = {
    "Order lines": lambda: [
        {**LINE, "sku": f"A-{n}", "quantity": n % 12, "price": n % 9973 / 100}
        for n in range(27_000)
    ],
    "A list of small integers": lambda: [n % 10 for n in range(650_000)],
    "A list of small decimals": lambda: [n % 100 / 10 for n in range(400_000)],
    "One long string, which `json.loads` merely copies": lambda: {"base64": "QUJD" * 500_000},
}
post = partial(APIRequestFactory(HTTP_HOST="localhost").post, content_type="application/json")


def measure(rounds):
    # Or a full collection, of all that the earlier parts have left, would fall on one case.
    gc.collect()
    gc.freeze()
    measure_growth(rounds)
    measure_against_parsing(rounds)


def measure_growth(rounds):
    def case(body, copies):
        requests = [Request(post("/", body)) for _ in range(copies)]
        return lambda: [fingerprint(request, None) for request in requests]

    cases = {
        (label, size): partial(case, make(size), BYTES_A_SAMPLE // size)
        for label, make in BODIES.items()
        for size in SIZES
    }
    seconds = interleaved_medians(cases, rounds, batch=1)
    print_table(
        "Fingerprint time in ms for each MB of body, by the body's size.",
        ["", *(f"{size // 1000} KB" for size in SIZES)],
        [
            [label, *(f"{seconds[label, size] / BYTES_A_SAMPLE * 1e9:.0f}" for size in SIZES)]
            for label in BODIES
        ],
    )


def measure_against_parsing(rounds):
    rows = []
    for label, make in LARGE_BODIES.items():
        body = json.dumps(make()).encode()
        cases = {
            "key": lambda body=body: partial(fingerprint, Request(post("/", body)), None),
            "parse": lambda body=body: partial(json.loads, body),
        }
        seconds = interleaved_medians(cases, rounds, batch=1)
        peaks = {name: peak_bytes(case()) for name, case in cases.items()}
        ratios = (f"{cost['key'] / cost['parse']:.1f}" for cost in (seconds, peaks))
        rows.append([label, *ratios])
    print_table(
        "Large bodies: the fingerprint, as a multiple of json.loads of that body.",
        ["Body", "Time", "Peak memory"],
        rows,
    )
