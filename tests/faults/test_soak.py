import pytest

from tests.soak.run import soak

from .load import ALL_ROUTES

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def postgresql(program):
    program("initdb")


def test_a_short_soak_leaves_the_ledger_sound():
    happened, broken = soak(2000, seconds=600)
    assert not any(broken.values()), broken
    for event in (
        *(f"operations on /{route}/" for route in ALL_ROUTES),
        *(f"requests served by {code}" for code in ("plain", "encrypting")),
        "late retries, plain then encrypting",
        "answered 201 replayed",
        "workers killed",
        "records purged",
    ):
        assert happened[event], happened


@pytest.mark.parametrize(
    ("planted", "finding"),
    [
        ("unprotected", "operations with more than one effect"),
        ("shared-scope", "results shown to the wrong caller"),
        ("lost-commits", "acknowledged successes that do not exist"),
    ],
)
def test_the_audit_finds_a_planted_fault(planted, finding):
    _, broken = soak(200, seconds=600, planted=planted)
    assert broken[finding] >= 5, broken
