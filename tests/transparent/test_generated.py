import subprocess
import sys
from itertools import count, islice

import pytest

from tests.support.servers import ROOT

from .layers import LAYERS
from .search import assert_laws_hold, stack_from
from .stacks import ENDINGS, MODES, PLACEMENTS

EVERYDAY = [stack_from(seed) for seed in range(600)]


@pytest.mark.any_database
@pytest.mark.parametrize("adapter", PLACEMENTS)
def test_protection_changes_nothing_but_repeats(adapter):
    assert_laws_hold(stack for stack in EVERYDAY if stack.adapter == adapter)


def test_the_same_rows_last_under_atomic_requests():
    """Only transactions differ between databases, so these few run on each."""
    stacks = (stack_from(seed) for seed in count(len(EVERYDAY)))
    writing = (stack for stack in stacks if any("writes" in name for name in stack.layers))
    atomic = (stack for stack in writing if stack.is_atomic)
    assert_laws_hold(islice(atomic, 20))


@pytest.mark.any_database
def test_the_everyday_stacks_have_every_placement():
    met = {(stack.adapter, stack.placement) for stack in EVERYDAY}
    assert met == {(adapter, each) for adapter in PLACEMENTS for each in PLACEMENTS[adapter]}


@pytest.mark.any_database
def test_the_everyday_stacks_have_every_ending_in_every_mode():
    met = {(stack.mode, stack.ending) for stack in EVERYDAY}
    assert met == {(mode, ending) for mode in MODES for ending in ENDINGS}


@pytest.mark.any_database
def test_a_long_run_has_every_layer():
    met = {name for seed in range(2000) for name in stack_from(seed).layers}
    assert met == {layer.name for layer in LAYERS.values() if layer.subject != "packages"}


@pytest.fixture
def run_long_form(monkeypatch):
    # Otherwise it would replace this process's test database.
    monkeypatch.delenv("EXAMPLE_DATA_DIR")

    def run(options):
        command = [sys.executable, "-m", "tests.transparent", *options.split()]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    return run


@pytest.mark.slow
@pytest.mark.any_database
def test_the_long_form_serves_as_many_stacks_as_asked(run_long_form):
    result = run_long_form("--stacks 5 --seed 3")
    assert "of 5 stacks" in result.stdout, result.stderr


@pytest.mark.slow
@pytest.mark.any_database
def test_the_long_form_takes_the_options_that_a_failure_prints(run_long_form):
    result = run_long_form(str(EVERYDAY[0]))
    assert "of 1 stacks" in result.stdout, result.stderr
