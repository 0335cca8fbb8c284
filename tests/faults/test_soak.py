import re
import subprocess
import sys

import pytest

from tests.soak.run import soak
from tests.support.servers import ROOT

from .audit import violations
from .load import ALL_ROUTES, Load

pytestmark = pytest.mark.slow


def test_a_short_soak_leaves_the_ledger_sound(program):
    program("initdb")
    happened, broken = soak(1500, seconds=300)
    assert not any(broken.values()), broken
    for event in (
        *(f"operations on /{route}/" for route in ALL_ROUTES),
        *(f"requests served by {code}" for code in ("plain", "encrypting")),
        "late retries, plain then encrypting",
        "answered 201 replayed",
        "workers killed",
        "records purged",
        "queued calls completed",
        "webhooks delivered",
        *(f"orders {status}" for status in ("paid", "declined", "cancelled")),
    ):
        assert happened.get(event), (event, happened)


@pytest.mark.parametrize(
    ("bug", "finding"),
    [
        ("dropped-calls", "orders and payouts left pending"),
        ("no-holds", "slow calls not held, beyond half"),
        ("no-time-limit", "calls that outlived their time limit"),
        ("unreported-deaths", "deaths not reported, beyond half"),
    ],
)
def test_a_bug_in_the_worker_fails_the_soak(program, bug, finding):
    program("initdb")
    command = [sys.executable, "-m", "tests.soak", "--operations=600", f"--{bug}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "")
    assert int(re.findall(rf"(\d+)  {finding}", result.stdout)[-1]) >= 1


@pytest.mark.parametrize(
    ("planted", "routes", "finding"),
    [
        ("unprotected", ALL_ROUTES, "operations with more than one effect"),
        ("shared-scope", ALL_ROUTES, "results shown to the wrong caller"),
        ("lost-commits", {"transfers": 1}, "acknowledged successes that do not exist"),
    ],
)
def test_the_audit_finds_a_planted_fault(ledger, planted, routes, finding):
    ledger.planted = planted
    with Load([ledger.serve("--workers=2")], 60, routes) as load:
        pass
    broken = violations(ledger, load.answers)
    assert broken[finding] >= 5, broken
