import pytest

from benchmarks.soak import soak

pytestmark = pytest.mark.slow


def test_a_short_soak_leaves_the_ledger_sound(program):
    program("initdb")
    happened, broken = soak(1000, seconds=240)
    assert not any(broken.values()), broken
    for fault in ("workers killed", "database restarts", "records purged", "answered 201 replayed"):
        assert happened[fault], happened


def test_without_protection_the_soak_reports_duplicates(program):
    program("initdb")
    _, broken = soak(100, protected=False, seconds=120)
    assert broken["keys with more than one effect"] > 10
