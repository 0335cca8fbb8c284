"""Requiring keys of some callers, and hearing of those who send none."""

import gc
from unittest.mock import Mock

import pytest
from rest_framework.views import APIView

from django_idempotency import Policy, idempotent, signals
from tests.support.api import create, refusal, replayed

pytestmark = pytest.mark.any_database

SOURCES = {
    "header": None,
    "absent": lambda request: request.data["id"],
    "none": lambda request: request.data.get("id"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_key_is_required_of_one_caller(mode, source, serve, alice, new_caller, missing):
    required = Mock(side_effect=lambda request: request.user.username == "alice")
    handler = serve(required=required, key_from=SOURCES[source])
    assert refusal(alice.post(key=None)) == (400, "key_required")
    assert new_caller("bob").post(key=None).status_code == 201
    assert [replayed(alice.post({"id": 1})) for _ in range(2)] == [False, True]
    assert (handler.runs, required.call_count) == (2, 2)
    assert [(event.actor, event.reason) for event in missing] == [
        ("alice", "idempotency_key_required"),
        ("bob", ""),
    ]


def test_nothing_runs_if_required_raises(mode, serve, alice):
    handler = serve(required=lambda request: request.data["absent"])
    assert (alice.post(key=None).status_code, handler.runs) == (500, 0)


def test_required_cannot_be_async():
    async def required(request):
        return False

    with pytest.raises(ValueError, match="not async"):
        Policy(required=required)


def test_the_event(mode, atomic_requests, serve, alice, missing):
    serve()
    response = alice.post(key=None)
    (event,) = missing
    assert (event.mode, event.key, event.request_id) == (mode, None, response["X-Request-Id"])
    assert event.view_name.endswith(".X")


def test_only_a_protected_write_without_a_key_is_announced(mode, serve, alice, missing):
    serve(methods=["POST"])
    alice.post()
    alice.post(key="")
    alice.send("GET", "/x/", key=None)
    alice.send("PUT", "/x/", key=None)
    alice.post(key=None, headers={"Authorization": "Token wrong"})
    assert missing == []


def test_a_request_is_announced_once(mode, mount, alice, missing):
    @mount
    @idempotent(mode=mode)
    class Outer(APIView):
        def post(self, request):
            return self.inner(request)

        @idempotent
        def inner(self, request):
            return create(request)

    assert (alice.post(key=None).status_code, len(missing)) == (201, 1)


def test_a_broken_receiver_fails_no_request(mode, serve, alice):
    def receive(**kwargs):
        raise ConnectionError

    serve()
    signals.key_missing.connect(receive)
    try:
        assert alice.post(key=None).status_code == 201
    finally:
        signals.key_missing.disconnect(receive)


def test_the_caller_is_not_looked_up_if_nobody_listens(serve, alice, django_assert_num_queries):
    serve(view={"perform_authentication": lambda *args: None, "permission_classes": []})
    gc.collect()  # Receivers from the manual's examples.
    with django_assert_num_queries(1):
        assert alice.post(key=None).status_code == 201
