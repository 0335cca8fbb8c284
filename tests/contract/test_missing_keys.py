import pytest

from tests.rollout.conftest import missing  # noqa: F401
from tests.support.api import refusal

# A resumable policy always requires its key.
pytestmark = pytest.mark.parametrize("mode", ["receipt", "reservation"])


def test_a_write_without_a_key_is_announced(serve, alice, missing):  # noqa: F811
    serve()
    assert [alice.post(key=None).status_code, alice.post().status_code] == [201, 201]
    assert [event.actor for event in missing] == ["alice"]


@pytest.mark.seam(mode="receipt")
def test_a_key_is_required_by_a_function_that_may_query(serve, alice, missing):  # noqa: F811
    handler = serve(required=lambda request: alice.user.groups.exists())
    assert alice.post(key=None).status_code == 201
    alice.user.groups.create(name="ready")
    assert refusal(alice.post(key=None)) == (400, "key_required")
    assert [event.reason for event in missing] == ["", "idempotency_key_required"]
    assert handler.runs == 1
