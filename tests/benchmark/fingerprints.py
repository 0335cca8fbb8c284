"""How the fingerprint's time grows with the body."""

import json
from functools import partial

from rest_framework.request import Request
from rest_framework.test import APIRequestFactory

from django_idempotency._adapters.drf.parsing import fingerprint

from .harness import interleaved_medians, print_table

SIZES = (200_000, 500_000, 2_000_000)
# The same for every size: the median of short samples would leave out the garbage collector.
BYTES_A_SAMPLE = 2_000_000
LINE = {"sku": "A-1000", "quantity": 3, "price": 10.25, "tags": ["x", "é"]}
BODIES = {
    "JSON, a list of objects": lambda size: json.dumps([LINE] * (size // len(json.dumps(LINE)))),
    "JSON, one wide object": lambda size: json.dumps({f"{n:010}": 1 for n in range(size // 17)}),
    "JSON, one long number": lambda size: "7" * size,
}


def measure(rounds):
    post = partial(APIRequestFactory(HTTP_HOST="localhost").post, content_type="application/json")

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
