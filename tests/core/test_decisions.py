"""What a request is told when its key is already taken."""

import pytest
from django.db import OperationalError, connection
from rest_framework.response import Response

from django_idempotency import maintenance
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import KEY, OTHER_KEY, failing_claims, let_time_pass, refusal, replayed

pytestmark = pytest.mark.usefixtures("atomic_requests")


def test_another_key_or_none_is_another_operation(mode, serve, alice):
    handler = serve()
    for key in (KEY, OTHER_KEY, None, None):
        assert alice.post(key=key).status_code == 201
    assert (handler.runs, Record.objects.count()) == (4, 2)


@pytest.mark.parametrize("purged", [False, True])
@pytest.mark.parametrize("amount", [10, 99])
def test_past_retention_a_key_starts_a_new_operation(mode, serve, alice, purged, amount):
    handler = serve()
    alice.post()
    old = Record.objects.get()
    let_time_pass(hours=23, minutes=59)
    assert replayed(alice.post())
    let_time_pass(minutes=2)
    if purged:
        assert maintenance.purge_expired().deleted == 1
    assert not replayed(alice.post({"amount": amount}))
    assert replayed(alice.post({"amount": amount}))
    assert handler.runs == 2
    assert Record.objects.get().command_id != old.command_id


def test_without_retention_a_response_replays_for_ever(mode, serve, alice):
    serve(retention=None)
    alice.post()
    let_time_pass(days=3650)
    assert maintenance.purge_expired().deleted == 0
    assert replayed(alice.post())


def test_the_two_modes_share_one_key_space(mode, serve, alice, policy):
    serve()
    first = alice.post()
    handler = serve(policy=policy, mode="receipt" if mode == "reservation" else "reservation")
    assert alice.post().content == first.content
    assert handler.runs == 0


def test_an_indeterminate_request_never_runs_again(make_stuck, alice):
    make_stuck(headers={"X-Request-Id": "first-try"})
    response = alice.post(headers={"X-Request-Id": "second-try"})
    assert refusal(response) == (503, "indeterminate")
    assert response.json()["original_request_id"] == "first-try"
    assert response.json()["request_id"] == "second-try"
    assert "Retry-After" not in response
    assert refusal(alice.post({"amount": 99})) == (409, "conflict")
    assert not Entry.objects.exists()


def test_a_missing_table_is_an_error_and_invites_no_retry(mode, serve, alice):
    handler = serve()

    def misname(execute, sql, *args):
        return execute(sql.replace("idempotency_record", "idempotency_missing"), *args)

    with connection.execute_wrapper(misname):
        assert alice.post().status_code == 500
    assert handler.runs == 0


def test_the_projects_exception_handler_shapes_refusals(mode, serve, alice):
    def envelope(error, context):
        return Response({"errors": error.get_codes()}, status=418, headers={"Retry-After": "99"})

    serve(view={"get_exception_handler": lambda self: envelope})
    with failing_claims(OperationalError()):
        response = alice.post()
    assert response.json()["errors"]["detail"] == "idempotency_unavailable"
    assert (response.status_code, response["Retry-After"]) == (418, "2")
