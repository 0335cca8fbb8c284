"""What a resumable operation means in HTTP's terms."""

from contextlib import suppress

import pytest
from django.core.exceptions import BadRequest, ImproperlyConfigured, PermissionDenied
from django.db import connection
from rest_framework.decorators import api_view
from rest_framework.exceptions import ValidationError
from rest_framework.response import Response

from django_idempotency import Policy, current, idempotent, presets
from django_idempotency.models import Reservation
from tests.app.models import Entry
from tests.support.api import create, let_time_pass, refusal, replayed
from tests.support.checkout import fail, operation, stalled, write

pytestmark = pytest.mark.usefixtures("atomic_requests")


@pytest.fixture
def policy():
    return presets.RESUMABLE


def raising(error):
    def act(request=None):
        raise error

    return act


def after_a_step(ending):
    def act(request):
        current().step("order", write, mode="receipt")
        return ending(request)

    return act


def returning(status):
    return lambda request: Response(status=status)


def test_it_needs_a_key():
    for required in (False, lambda request: True):
        with pytest.raises(ValueError, match="required=True"):
            Policy(mode="resumable", required=required)


def test_the_handler_gets_no_transaction(serve, alice):
    serve(lambda request: Response(connection.in_atomic_block))
    assert alice.post().json() is False


@pytest.mark.parametrize("status", [201, 303, 402])
def test_what_it_returns_is_final(serve, alice, status):
    serve(after_a_step(returning(status)))
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.status_code, replayed(second)) == (status, status, True)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (returning(502), 502),
        (raising(KeyError()), 500),
        (raising(ValidationError("no")), 500),
        (raising(BadRequest()), 500),
    ],
)
def test_after_a_step_anything_else_is_a_failure_that_a_retry_resumes(serve, alice, ending, status):
    as_400 = {"get_exception_handler": lambda self: lambda *args: Response(status=400)}
    handler = serve(after_a_step(ending), view=as_400)
    assert alice.post().status_code == status
    assert Reservation.objects.interrupted().count() == 1
    handler.act = after_a_step(returning(201))
    assert (alice.post().status_code, Entry.objects.count()) == (201, 1)


def in_first_step(request):
    return current().step(
        "order", lambda: [write(), raising(ValidationError("no"))()], mode="receipt"
    )


def caught_from_first_step(status):
    def act(request):
        with suppress(ValidationError):
            in_first_step(request)
        return Response(status=status)

    return act


@pytest.mark.parametrize(
    "act",
    [
        raising(ValidationError("no")),
        raising(BadRequest()),
        in_first_step,
        caught_from_first_step(400),
    ],
)
def test_while_nothing_is_done_a_client_error_is_final(serve, alice, act):
    serve(act)
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.status_code, replayed(second)) == (400, 400, True)
    assert not Entry.objects.exists()


@pytest.mark.parametrize(
    "act",
    [
        caught_from_first_step(201),
        lambda request: current().step("pay", raising(ValidationError("no")), mode="resumable"),
    ],
)
def test_no_other_ending_after_a_raised_step_is_final(serve, alice, act):
    serve(act)
    assert (alice.post().status_code, Reservation.objects.interrupted().count()) == (500, 1)


@pytest.mark.parametrize("check", [raising(ValidationError("sold out")), returning(409)])
def test_a_check_that_the_first_steps_writes_now_fail(serve, alice, check):
    handler = serve(after_a_step(raising(KeyError())))
    alice.post()
    handler.act = check
    response = alice.post()
    assert refusal(response) == refusal(alice.post()) == (503, "indeterminate")
    assert response.json()["original_request_id"] == operation().request_id


def test_a_takeover_needs_the_same_request_and_a_replays_authorisation(serve, alice):
    def authorize_replay(self, request):
        if request.headers.get("X-Locked-Out"):
            raise PermissionDenied

    handler = serve(raising(KeyError()), view={"authorize_replay": authorize_replay})
    alice.post()
    before = operation().lease
    assert refusal(alice.post({"amount": 99})) == (409, "conflict")
    assert alice.post(headers={"X-Locked-Out": "1"}).status_code == 403
    assert (handler.runs, operation().lease) == (1, before)


def test_a_view_that_is_no_longer_resumable_takes_nothing_over(serve, alice):
    serve(raising(KeyError()))
    alice.post()
    serve(policy=presets.RESERVATION)
    assert refusal(alice.post()) == (503, "indeterminate")


def test_a_stale_attempts_caller_is_told_to_retry(serve, alice):
    def stale(stall):
        handler.act = lambda request: Response(stall(), status=202)
        return alice.post()

    handler = serve()
    with stalled(stale) as first:
        let_time_pass(minutes=2)
        handler.act = create
        second = alice.post()
    assert refusal(first.result()) == (503, "in_progress")
    assert alice.post().content == second.content


def test_a_blocked_step_names_the_request_that_ran_it(serve, alice):
    serve(lambda request: current().step("mail", fail, mode="reservation"))
    first, _, third = alice.post(), alice.post(), alice.post()
    assert (first.status_code, refusal(third)) == (500, (503, "indeterminate"))
    stuck = Reservation.objects.indeterminate().get()
    assert third.json()["original_request_id"] == stuck.request_id


@pytest.mark.parametrize("inner_mode", ["receipt", "reservation"])
def test_a_protected_view_may_be_called_only_in_a_step(serve, new_caller, inner_mode):
    def call(request):
        return inner(request._request).status_code

    inner = idempotent(mode=inner_mode)(api_view(["POST"])(create))
    bob, handler = new_caller("bob", raise_request_exception=True), serve(call)
    with pytest.raises(ImproperlyConfigured, match="in a step"):
        bob.post()
    handler.act = lambda request: Response(
        current().step("a", lambda: call(request), mode=inner_mode)
    )
    assert (bob.post().json(), Entry.objects.count()) == (201, 1)


@pytest.mark.django_db
def test_a_users_transactional_test_just_works(serve, alice):
    handler = serve(in_first_step)
    assert alice.post(key="bad").status_code == 400
    handler.act = after_a_step(raising(KeyError()))
    assert alice.post().status_code == 500
    handler.act = after_a_step(returning(201))
    assert refusal(alice.post({"amount": 99})) == (409, "conflict")
    assert (alice.post().status_code, Entry.objects.count()) == (201, 1)
