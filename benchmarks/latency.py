"""What one request costs, beside other packages."""

import re
from functools import partial
from itertools import cycle
from uuid import uuid4

from tests.app.models import Entry
from tests.support.servers import wait_until

from . import peers, sketch, views
from .harness import InProcessClient, interleaved_medians, print_table

BATCH = 5
ROWS = [
    ("Unprotected", "plain", False),
    ("`RECEIPT`", "receipt", True),
    ("`RESERVATION`", "reservation", True),
    ("`RESERVATION`, no key sent", "reservation", False),
    ("A bare sketch of a receipt", "sketch", True),
    ("drf-idempotency on Redis", "drf-idempotency", True),
    ("justonce inside `atomic()`", "justonce", True),
    ("idemkit on PostgreSQL", "idemkit", True),
]


def measure(postgres, rounds):
    views.VIEWS.update(peers.views(), sketch=sketch.view())
    client, cases = InProcessClient(), {}

    def request(view, keys):
        return partial(client.post, view, next(keys))

    for label, view, keyed in ROWS:
        new_keys = iter(lambda: str(uuid4()), None) if keyed else cycle([None])
        cases[label, "first"] = partial(request, view, new_keys)
        if keyed:
            used = [next(new_keys) for _ in range(100)]
            before = Entry.objects.count()
            for key in used * 2:
                client.post(view, key)
            assert Entry.objects.count() == before + len(used), f"{label} does not replay"
            cases[label, "replay"] = partial(request, view, cycle(used))

    seconds = interleaved_medians(cases, rounds, batch=BATCH)
    sql = count_sql(postgres, cases)
    base = seconds["Unprotected", "first"]
    rows = []
    for label, _, _ in ROWS:
        row = [label]
        for case in ((label, "first"), (label, "replay")):
            row += [f"{seconds[case] / base:.2f}", sql[case]] if case in cases else ["", ""]
        rows.append(row)
    print_table(
        f"Median time as a ratio to the unprotected view ({base * 1000:.2f} ms), "
        f"{rounds * BATCH} requests each. SQL is statements / commits that wrote.",
        ["", "First request", "SQL", "Replay", "SQL"],
        rows,
    )


def count_sql(postgres, cases):
    """From the server's log, which also sees the packages that have their own connections."""

    def set_logging(value):
        postgres.query(f"ALTER SYSTEM SET log_statement = '{value}'")
        postgres.query("SELECT pg_reload_conf()")
        wait_until(lambda: postgres.query("SHOW log_statement") == [(value,)], "the reload")

    def next_transaction_id():
        return postgres.query("SELECT txid_current()")[0][0]

    counts = {}
    set_logging("all")
    for name, case in cases.items():
        request, first_id, start = case(), next_transaction_id(), len(postgres.log)
        request()
        logged = postgres.log[start:]
        verbs = re.findall(r"LOG: +(?:statement|execute [^:]*):\s+(\w+)", logged)
        statements = [verb for verb in verbs if verb not in ("BEGIN", "COMMIT", "ROLLBACK")]
        counts[name] = f"{len(statements)} / {next_transaction_id() - first_id - 1}"
    set_logging("none")
    return counts
