"""What one request costs, beside other packages."""

from functools import partial
from itertools import cycle

from tests.app.models import Entry

from . import peers, views
from .counting import count_sql, count_writes
from .harness import InProcessClient, interleaved_medians, new_key, print_table, set_encryption

BATCH = 5
ENCRYPTED, KEYLESS = "`RECEIPT`, encrypted", "`RESERVATION`, no key sent"
OURS = {
    "Unprotected": "plain",
    "`RECEIPT`": "receipt",
    ENCRYPTED: "receipt",
    "`RESERVATION`": "reservation",
}
ROWS = {
    **OURS,
    KEYLESS: "reservation",
    "drf-idempotency 1.0.0 on Redis": "drf-idempotency",
    "justonce 0.2.0 inside `atomic()`": "justonce",
    "idemkit 1.0.2 on PostgreSQL": "idemkit",
}


def measure(postgres, rounds):
    views.VIEWS.update(peers.views())
    client, cases = InProcessClient(), {}

    def request(label, next_key):
        set_encryption(label == ENCRYPTED)
        return partial(client.post, ROWS[label], next_key())

    for label in ROWS:
        if label in ("Unprotected", KEYLESS):
            cases[label, "first"] = partial(request, label, lambda: None)
            continue
        used, before = [new_key() for _ in range(min(rounds, 100))], Entry.objects.count()
        cases[label, "first"] = partial(request, label, new_key)
        cases[label, "replay"] = again = partial(request, label, cycle(used).__next__)
        for _ in used * 2:
            again()()
        assert Entry.objects.count() == before + len(used), f"{label} does not replay"

    print_times(interleaved_medians(cases, rounds, BATCH), count_sql(postgres, cases), rounds)
    firsts = {label: cases[label, "first"] for label in OURS}
    print_writes(count_writes(postgres, firsts, rounds * 2), rounds * 2)
    set_encryption(False)


def print_times(seconds, sql, rounds):
    def cells(*case):
        if case not in seconds:
            return "", ""
        return f"{seconds[case] / base:.2f}", "{} / {}".format(*sql[case])

    base = seconds["Unprotected", "first"]
    print_table(
        f"One request: ratios to the unprotected {base * 1000:.2f} ms, {rounds * BATCH} each.",
        ["", "First request", "SQL", "Replay", "SQL"],
        [[label, *cells(label, "first"), *cells(label, "replay")] for label in ROWS],
    )


def print_writes(counts, requests):
    print_table(
        f"What a first request writes: means of {requests}.",
        ["", "WAL, bytes", "Dead rows"],
        [[label, f"{wal:.0f}", f"{dead:.2f}"] for label, (wal, dead) in counts.items()],
    )
