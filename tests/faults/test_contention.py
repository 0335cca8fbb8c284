"""Real deadlocks, lock time-outs and serialisation failures."""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from tests.support.servers import wait_until

from .audit import assert_sound
from .client import payout, transfer
from .load import Load

pytestmark = pytest.mark.slow

ISOLATION = {
    "repeatable read": {"options": r"-c default_transaction_isolation=repeatable\ read"},
    "serializable": {"options": "-c default_transaction_isolation=serializable"},
}
# The app's connection options, what a rival does once the request waits for it, and the error.
FAULTS = {
    "deadlock": (
        {"options": "-c deadlock_timeout=3s"},
        "SET deadlock_timeout = '1min'; LOCK TABLE ledger_account; COMMIT",
        "deadlock detected",
    ),
    "lock time-out": ({"options": "-c lock_timeout=200ms"}, "SELECT", "due to lock timeout"),
    **{level: (options, "COMMIT", "could not serialize") for level, options in ISOLATION.items()},
}


def wait_for_lock(ledger, request):
    """Until the request waits for a lock, or has timed out on it."""
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
    wait_until(lambda: request.done() or ledger.postgres.query(waiting), "the request")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_request_that_loses_to_another_transaction(ledger, fault):
    options, rivals_move, error = FAULTS[fault]
    ledger.databases["default"]["OPTIONS"] = options
    server, outcomes = ledger.serve(), []
    for request in (transfer, payout):
        key = str(uuid4())
        with ThreadPoolExecutor() as pool, ledger.postgres.cursor() as rival:
            rival.execute("BEGIN")
            rival.execute("UPDATE ledger_account SET name = 'held' WHERE id = 1")
            future = pool.submit(request, server, key)
            wait_for_lock(ledger, future)
            rival.execute(rivals_move)
            first = future.result()
            rival.execute("COMMIT")
        outcomes.append((str(first), str(request(server, key)), ledger.effects(key)))
    assert outcomes == [
        ("503 idempotency_unavailable", "201", 1),
        ("500", "503 idempotency_indeterminate", 0),
    ]
    assert ledger.postgres.log.count(error) == 2


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("level", ISOLATION)
def test_duplicates_under_stricter_isolation(ledger, level, atomic):
    ledger.databases["default"] |= {"OPTIONS": ISOLATION[level], "ATOMIC_REQUESTS": atomic}
    server = ledger.serve("--workers=4")
    with Load([server], 150, {"transfers": 1}) as load:
        pass
    assert_sound(ledger, load.answers)
    assert load.attempts["503 idempotency_unavailable"]
    assert "500" not in load.attempts
