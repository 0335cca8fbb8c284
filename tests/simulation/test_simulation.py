import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.simulation.bugs import BUGS
from tests.support.servers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def simulate(program):
    program("initdb")

    def run(arguments, *, fails=False):
        command = [sys.executable, "-m", "tests.simulation", *arguments.split()]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (fails, ""), result.stdout
        return result.stdout

    return run


def without_timings(output):
    return re.sub(r".* operations in .*\n", "", output)


def test_a_short_simulation_meets_every_fault_and_the_model_holds(simulate):
    output = simulate("--operations 4000 --checkouts 30 --processes 2")
    moments = ["before a statement", "before a commit", "after a commit"]
    for event in [
        *(f"{fault} {when}" for fault in ("crash", "connection lost", "stall") for when in moments),
        *(f"reconciler: {outcome}" for outcome in ("completed", "released", "resumed")),
        "takeovers from a worker that then woke",
        "records purged",
        "queued calls done",
        "queued calls kept",
        *(f"supervisor: {event}" for event in ("holds renewed", "a death", "a time limit")),
        *(f"lookups: {answer}" for answer in ("happened", "did not happen")),
        *(f"events {event}" for event in ("run", "cancelled", "not cancelled")),
        "the provider says not now",
        "the provider commits after our time-out",
    ]:
        assert re.search(rf"[1-9][\d,]*  (fault: )?{event}\n", output), event


def test_a_seed_fixes_the_history_however_many_processes_play_it(simulate):
    one, two = (simulate(f"--seed 100 --operations 1000 --trace --processes {n}") for n in (1, 2))
    assert without_timings(one) == without_timings(two)


def verdict_on(simulate, bug, seed=0):
    options = f"--plant {bug} --seed {seed} --checkouts 30 --operations 50000 --processes 1"
    output = simulate(options, fails=True)
    return output[output.index("FAILED") :]


def is_caught(simulate, bug):
    # The model must object. In some rounds the planted code runs into a primary key before that.
    return any("Error" not in verdict_on(simulate, bug, seed) for seed in range(0, 500, 100))


def test_each_planted_bug_is_caught(simulate):
    with ThreadPoolExecutor(2) as pool:
        caught = dict(zip(BUGS, pool.map(partial(is_caught, simulate), BUGS), strict=True))
    assert caught == dict.fromkeys(BUGS, True)


def test_a_failure_says_how_to_replay_it(simulate):
    bug = "resuming-too-late"
    verdict = verdict_on(simulate, bug)
    replay = verdict.partition("Replay it with ")[2]
    assert simulate(f"--plant {bug} {replay}", fails=True).endswith(verdict)
