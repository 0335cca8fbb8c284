"""SIGKILL of a gunicorn worker before every statement, and on both sides of every commit."""

from collections import Counter
from functools import partial
from itertools import count
from uuid import uuid4

import pytest

from .audit import assert_sound
from .client import Operation, payout, settled, transfer

pytestmark = pytest.mark.slow


def kill_at_every_moment(request):
    """Gives the key of each request that was killed."""
    for moment in count():
        key = str(uuid4())
        if request(key, die_at=moment).status:
            assert moment >= 5
            return
        yield key


def kills_after_the_commit(atomic):
    """Under ATOMIC_REQUESTS, Django goes on to commit an empty transaction, which has two sides."""
    return 3 if atomic else 1


@pytest.mark.parametrize("atomic", [False, True])
def test_a_killed_transfer_happens_exactly_once(ledger, atomic):
    ledger.databases["default"]["ATOMIC_REQUESTS"] = atomic
    send = partial(transfer, ledger.serve())
    answers = {key: settled(partial(send, key)) for key in kill_at_every_moment(send)}
    assert_sound(ledger, {Operation("transfers", key): [answers[key]] for key in answers})
    outcomes = [str(answer) for answer in answers.values()]
    replays = kills_after_the_commit(atomic)
    assert outcomes == ["201"] * (len(answers) - replays) + ["201 replayed"] * replays
    print(f"{len(answers)} kills")


@pytest.mark.parametrize("atomic", [False, True])
def test_a_killed_payout_happens_at_most_once(ledger, atomic):
    ledger.databases["default"]["ATOMIC_REQUESTS"] = atomic
    send = partial(payout, ledger.serve())
    keys = list(kill_at_every_moment(send))
    outcomes = Counter((str(settled(partial(send, key))), ledger.effects(key)) for key in keys)
    blocked = "503 idempotency_indeterminate"
    assert set(outcomes) == {("201", 1), (blocked, 0), (blocked, 1), ("201 replayed", 1)}
    print(f"{len(keys)} kills")
    if not atomic:  # The example's reconciler counts on the hold that commits before it pays.
        ledger.manage("reconcile_reservations")
        assert_sound(ledger, {Operation("payouts", key): [send(key)] for key in keys})
