"""Which calls a supervisor takes and starts, without any process."""

from types import SimpleNamespace

import pytest

from django_idempotency._calls.lanes import Lane
from django_idempotency._worker.sharing import Shares

pytestmark = pytest.mark.any_database

URGENT = Lane("default", "", "charge", "")


def start_all(shares, lanes, *, is_jammed=False):
    """One round: every lane has calls due. Gives the lanes of the calls that start."""
    shares.set_due("default", lanes)
    asked = shares.to_take("default")
    shares.taken(asked, [SimpleNamespace(lane=lane) for lane, n in asked.items() for _ in range(n)])
    started = []
    while call := shares.next_call(is_jammed=is_jammed, may_start=bool):
        shares.started(call.lane)
        started.append(call.lane)
    return started


@pytest.mark.parametrize("processes", [1, 8])
@pytest.mark.parametrize("backlogs", [1, 8, 200])
def test_backlogs_of_quick_calls_starve_no_other_function(processes, backlogs):
    shares = Shares(processes)
    lanes = [Lane("default", f"tenant {number}", "mail", "") for number in range(backlogs)]
    started = []
    for round_number in range(110):
        running = start_all(shares, lanes if round_number < 100 else [*lanes, URGENT])
        for lane in running:
            shares.ended(lane, seconds=0.001)
        started += running
    assert URGENT in started


@pytest.mark.parametrize("processes", [1, 8])
def test_a_function_that_hangs_for_every_tenant_leaves_room_for_another(processes):
    shares = Shares(processes)
    lanes = [Lane("default", f"tenant {number}", "webhook", "") for number in range(50)]
    hanging = [lane for _ in range(10) for lane in start_all(shares, lanes, is_jammed=True)]
    assert len(hanging) == 2 * processes
    assert start_all(shares, [*lanes, URGENT], is_jammed=True) == [URGENT]
