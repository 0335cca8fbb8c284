"""The SQL of a resumable operation, by the number of its steps."""

from contextlib import suppress
from functools import partial

from django_idempotency import current, once
from tests.app.models import Entry

from .counting import count_sql
from .harness import new_key, print_table

COUNTS = (1, 10, 100)


@once("benchmark", key=lambda key, *_: key, fingerprint=lambda *_: "", mode="resumable")
def operation(key, steps, fails):
    for number in range(steps):
        current().step(f"step-{number}", lambda: Entry.objects.create().pk, mode="receipt")
    if fails:
        raise TimeoutError


def first_attempt(steps):
    return partial(operation, new_key(), steps, False)


def resumed_attempt(steps):
    key = new_key()
    with suppress(TimeoutError):
        operation(key, steps, True)
    return partial(operation, key, steps, False)


def measure(postgres):
    attempts = {"First attempt": first_attempt, "Resumed after the last step": resumed_attempt}
    rows = []
    for label, attempt in attempts.items():
        sql = count_sql(postgres, {count: partial(attempt, count) for count in COUNTS})
        pairs = zip(sql[COUNTS[0]], sql[COUNTS[-1]], strict=True)
        each = [(most - least) / (COUNTS[-1] - COUNTS[0]) for least, most in pairs]
        rows.append([label, *("{:g} / {:g}".format(*pair) for pair in (*sql.values(), each))])
    print_table(
        "Resumable operations: queries / commits that wrote.",
        ["Receipt steps", *COUNTS, "Each further step"],
        rows,
    )
