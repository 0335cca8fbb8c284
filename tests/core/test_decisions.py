"""What a request is told when its key is already taken."""

from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.http import StreamingHttpResponse
from rest_framework.response import Response
from rest_framework.throttling import BaseThrottle

from django_idempotency import maintenance, reconciliation
from django_idempotency.models import Record, Reservation
from tests.app.models import Entry
from tests.support.api import KEY, OTHER_KEY, Caller, let_time_pass, refusal, replayed
from tests.support.concurrency import held_in_handler, in_thread, killed_in_handler

pytestmark = pytest.mark.usefixtures("atomic_requests")


def test_a_completed_request_replays(mode, serve, alice):
    handler = serve()
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.status_code) == (201, 201)
    assert (replayed(first), replayed(second)) == (False, True)
    assert second.content == first.content
    assert (handler.runs, Entry.objects.count()) == (1, 1)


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


@pytest.mark.parametrize(
    ("method", "path", "amount", "difference"),
    [
        ("PUT", "/x/1", 10, "another method"),
        ("POST", "/x/2", 10, "another path"),
        ("POST", "/x/1?dry=1", 10, "another body, query"),
        ("POST", "/x/1", 99, "another body, query"),
    ],
)
def test_another_request_is_a_conflict(mode, serve, alice, method, path, amount, difference):
    handler = serve()
    alice.post(path="/x/1")
    response = alice.send(method, path, {"amount": amount})
    assert refusal(response) == (409, "conflict")
    assert difference in response.json()["detail"]
    assert "Retry-After" not in response
    assert replayed(alice.post(path="/x/1"))
    assert handler.runs == 1


def test_the_two_modes_share_one_key_space(mode, serve, alice, policy):
    serve()
    first = alice.post()
    handler = serve(policy=policy, mode="receipt" if mode == "reservation" else "reservation")
    assert alice.post().content == first.content
    assert handler.runs == 0


def test_a_running_request_keeps_duplicates_out(mode, side_by_side, serve, alice):
    handler = serve()
    with held_in_handler(handler, alice.post):
        duplicate, mismatch = alice.post(), alice.post({"amount": 99})
    assert refusal(duplicate) == (503, "in_progress")
    assert duplicate["Retry-After"] == "2"
    assert refusal(mismatch) == ((503, "in_progress") if mode == "receipt" else (409, "conflict"))
    assert replayed(alice.post())
    assert handler.runs == 1


def test_an_indeterminate_request_never_runs_again(make_stuck, alice):
    make_stuck(headers={"X-Request-Id": "first-try"})
    response = alice.post(headers={"X-Request-Id": "second-try"})
    assert refusal(response) == (503, "indeterminate")
    assert response.json()["original_request_id"] == "first-try"
    assert response.json()["request_id"] == "second-try"
    assert "Retry-After" not in response
    assert refusal(alice.post({"amount": 99})) == (409, "conflict")
    assert not Entry.objects.exists()


def test_a_killed_receipt_leaves_nothing(serve, alice):
    handler = serve(mode="receipt", wait=timedelta(seconds=30))
    killed_in_handler(handler, alice.post)
    retry = alice.post()  # It waits, since the server may not have noticed the death yet.
    assert (retry.status_code, replayed(retry), Entry.objects.count()) == (201, False, 1)


def test_no_passing_of_time_frees_a_killed_reservation(serve, alice, atomic_requests):
    handler = serve()
    killed_in_handler(handler, alice.post)
    assert refusal(alice.post()) == (503, "in_progress")
    assert not Reservation.objects.indeterminate().exists()
    for duration in ({"minutes": 5}, {"days": 400}):
        let_time_pass(**duration)
        assert maintenance.purge_expired() == maintenance.PurgeResult(deleted=0, indeterminate=1)
        assert refusal(alice.post()) == (503, "indeterminate")
    assert (handler.runs, Entry.objects.count()) == (0, 0 if atomic_requests else 1)


@pytest.mark.parametrize("why", ["streamed", "too large", "erased"])
def test_a_response_that_is_gone_is_said_to_have_completed(mode, serve, alice, settings, why):
    settings.IDEMPOTENCY_MAX_RESPONSE_BYTES = 100
    handler = serve(
        lambda request: {
            "streamed": StreamingHttpResponse([b"a", b"b"], status=202),
            "too large": Response(["a" * 100], status=202),
            "erased": Response(["a"], status=202),
        }[why]
    )
    first = alice.post()
    assert first.status_code == 202
    assert b"a" in first.getvalue()
    if why == "erased":
        reconciliation.erase_response(Record.objects.get(), note="asked")
    retry = alice.post()
    assert refusal(retry) == (410, "response_gone")
    assert "202" in retry.json()["detail"]
    assert handler.runs == 1


def test_a_refusal_by_drf_does_not_use_up_the_key(mode, serve, alice):
    class Gate(BaseThrottle):
        is_open = False

        def allow_request(self, request, view):
            return self.is_open

    handler = serve(view={"throttle_classes": [Gate]})
    assert Caller("Token wrong").post().status_code == 401
    assert alice.post().status_code == 429
    assert not Record.objects.exists()
    Gate.is_open = True
    assert alice.post().status_code == 201
    Gate.is_open = False
    assert alice.post().status_code == 429
    assert handler.runs == 1


def failing_claims(error):
    def wrapper(execute, sql, *args):
        if "INSERT" in sql and "idempotency_record" in sql:
            raise error
        return execute(sql, *args)

    return connection.execute_wrapper(wrapper)


def test_a_claim_that_fails_never_lets_the_handler_run(mode, serve, alice):
    handler = serve()
    with failing_claims(OperationalError("the server closed the connection")):
        response = alice.post()
    assert refusal(response) == (503, "unavailable")
    assert (response["Retry-After"], handler.runs) == ("2", 0)
    assert alice.post().status_code == 201


def test_a_missing_table_is_an_error_and_invites_no_retry(mode, serve, alice):
    handler = serve()

    def misname(execute, sql, *args):
        return execute(sql.replace("idempotency_record", "idempotency_missing"), *args)

    with connection.execute_wrapper(misname):
        assert alice.post().status_code == 500
    assert handler.runs == 0


def test_a_key_freed_between_claim_and_read_is_claimed_again(mode, serve, alice):
    seen = []
    handler = serve()
    alice.post()
    handler.act = lambda request: Response(seen.append(Record.objects.get().command_id))
    first = Record.objects.get().command_id

    def purge_before_the_read(execute, sql, *args):
        if "response_headers" in sql and "INSERT" not in sql and not purged:
            purged.append(True)
            if connection.vendor == "postgresql":
                in_thread(Record.objects.all().delete).result()
            else:  # The failed claim holds a lock that a real purge would wait for.
                execute("DELETE FROM django_idempotency_record", None, *args[1:])
        return execute(sql, *args)

    purged = []
    with connection.execute_wrapper(purge_before_the_read):
        assert alice.post().status_code == 200
    assert purged
    assert seen == [Record.objects.get().command_id] != [first]


def test_the_projects_exception_handler_shapes_refusals(mode, serve, alice):
    def envelope(error, context):
        return Response({"errors": error.get_codes()}, status=418, headers={"Retry-After": "99"})

    serve(view={"get_exception_handler": lambda self: envelope})
    with failing_claims(OperationalError()):
        response = alice.post()
    assert response.json()["errors"]["detail"] == "idempotency_unavailable"
    assert (response.status_code, response["Retry-After"]) == (418, "2")
