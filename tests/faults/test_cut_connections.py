"""The connection is cut just before, and just after, a commit reaches the server."""

from functools import partial
from uuid import uuid4

import pytest

from .client import payout, settled, transfer
from .proxy import CuttingProxy

pytestmark = pytest.mark.slow

UNAVAILABLE, BLOCKED = "503 idempotency_unavailable", "503 idempotency_indeterminate"
# A statement is known by what it carries: the table's name, the request's path or the response.
# Outside a transaction each is its own commit.
FIRST, CLAIM, COMPLETION = "django_idempotency_record", "/payouts/", "application/json"

# The request, the cut, the first answer, the retry's answer, and the effects in the end.
CASES = [
    (transfer, "before", "COMMIT", UNAVAILABLE, "201", 1),
    (transfer, "after", "COMMIT", UNAVAILABLE, "201 replayed", 1),
    (transfer, "after", FIRST, UNAVAILABLE, "201", 1),
    (transfer, "after", COMPLETION, UNAVAILABLE, "201", 1),
    (payout, "before", CLAIM, UNAVAILABLE, "201", 1),
    (payout, "after", CLAIM, UNAVAILABLE, "201", 1),
    (payout, "before", "COMMIT", "500", BLOCKED, 0),
    (payout, "after", "COMMIT", "500", BLOCKED, 0),
    (payout, "before", COMPLETION, "201", "201 replayed", 1),
    (payout, "after", COMPLETION, "201", "201 replayed", 1),
]


@pytest.mark.parametrize("atomic", [False, True])
def test_a_cut_connection(ledger, atomic):
    proxy = ledger.enter_context(CuttingProxy(ledger.postgres.port))
    ledger.databases["default"] |= {"PORT": proxy.port, "ATOMIC_REQUESTS": atomic}
    server = ledger.serve()
    for request, when, statement, *expected in CASES:
        if atomic and (request, statement) == (payout, "COMMIT"):
            expected = [UNAVAILABLE, "201", 1]  # The first COMMIT ends DRF's own checks.
        key = str(uuid4())
        proxy.cut(when, statement)
        first = request(server, key)
        assert proxy.trigger is None
        retry = settled(partial(request, server, key))
        found = [str(first), str(retry), ledger.effects(key)]
        assert found == expected, (request.__name__, when, statement)
