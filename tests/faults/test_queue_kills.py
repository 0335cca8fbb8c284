"""SIGKILL of a request that queues a call, and of the worker. No client ever comes back."""

from functools import partial
from uuid import uuid4

import pytest

from .audit import assert_sound
from .client import CLOSED_SELLER, Operation, call_a_person, send
from .test_kills import kill_at_every_moment, kills_after_the_commit

pytestmark = pytest.mark.slow

QUEUED = "SELECT name FROM django_idempotency_queuedcall"
# The operation, and how its rows must end.
BRANCHES = {
    "paid": (partial(Operation, "orders"), {"paid"}),
    "refunded": (partial(Operation, "orders", target=CLOSED_SELLER), {"refunded"}),
    "cancelled": (partial(Operation, "orders", card="3ds"), {"cancelled"}),
    "batch": (partial(Operation, "payout-batches"), {"paid", "refused"}),
}


def work(server, **headers):
    """The worker runs, an hour passes, and it runs again. Gives whether it lived."""
    status = send(server, Operation("work", ""), **headers).status
    assert status in (0, 200)
    return bool(status)


def statuses(ledger):
    sql = "SELECT status FROM ledger_order UNION SELECT status FROM ledger_batchpayout"
    return {status for (status,) in ledger.postgres.query(sql)}


@pytest.mark.parametrize("atomic", [False, True])
def test_a_killed_requests_calls_run_if_and_only_if_it_committed(ledger, atomic):
    ledger.databases["default"]["ATOMIC_REQUESTS"] = atomic
    server, answers = ledger.serve(), {}

    def request(route, key, **headers):
        if (answer := send(server, operation := Operation(route, key), **headers)).status:
            answers[operation] = [answer]
        return answer

    orders = list(kill_at_every_moment(partial(request, "orders")))
    batches = list(kill_at_every_moment(partial(request, "payout-batches")))
    assert work(server)
    assert_sound(ledger, answers)
    committed = kills_after_the_commit(atomic)
    charged = {card for (card,) in ledger.provider("SELECT card FROM charge")}
    paid = {to for (to,) in ledger.provider("SELECT destination FROM transfer")}
    assert [key for key in orders if f"visa-{key}" in charged] == orders[-committed:]
    assert [key for key in batches if f"1:{key}" in paid] == batches[-committed:]
    print(f"{len(orders + batches)} kills")


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_killed_workers_calls_are_finished_by_the_next(ledger, branch):
    (new_operation, endings), server, answers = BRANCHES[branch], ledger.serve(), {}
    needed_a_person = []
    for moment in range(200):
        operation = new_operation(str(uuid4()))
        answers[operation] = [send(server, operation)]
        if work(server, die_at=moment):
            break
        for _ in range(3):  # A dead worker's lease, a time limit, and a person.
            assert work(server)
            if not ledger.postgres.query(QUEUED):
                break
            needed_a_person += call_a_person(server)
        assert not ledger.postgres.query(QUEUED), moment
    assert 30 < moment < 199
    assert statuses(ledger) == endings
    assert_sound(ledger, answers)
    # Only the kills inside the mail's reservation.
    assert needed_a_person == ["order.notify"] * (0 if branch == "batch" else 4)
    print(f"{moment} kills")
