"""What a request is told when its key is already taken, or cannot be."""

from datetime import timedelta

import pytest
from django.db import OperationalError, connection, connections
from django.test.utils import CaptureQueriesContext
from rest_framework.response import Response

from django_idempotency import maintenance, reconciliation
from django_idempotency.models import Reconciliation, Record, Reservation
from tests.app.models import Entry
from tests.db.test_databases import FrozenReplica
from tests.support.api import (
    OTHER_KEY,
    create,
    failing_claims,
    let_time_pass,
    refusal,
    replayed,
    write_then,
)
from tests.support.concurrency import (
    at_once,
    held_in_handler,
    in_thread,
    killed_in_handler,
)


@pytest.mark.seam(mode="reservation")
def test_another_request_is_a_conflict(mode, serve, alice):
    handler = serve()
    alice.post(path="/x/1")
    for method, path, amount, difference in [
        ("PUT", "/x/1", 10, "another method"),
        ("POST", "/x/2", 10, "another path"),
        ("POST", "/x/1?dry=1", 10, "another body, query"),
        ("POST", "/x/1", 99, "another body, query"),
    ]:
        response = alice.send(method, path, {"amount": amount})
        assert refusal(response) == (409, "conflict")
        assert difference in response.json()["detail"]
        assert "Retry-After" not in response
    assert replayed(alice.post(path="/x/1"))
    assert handler.runs == 1


@pytest.mark.seam
def test_a_running_request_keeps_duplicates_out(mode, side_by_side, serve, alice):
    handler = serve()
    with held_in_handler(handler, alice.post):
        duplicate, mismatch = alice.post(), alice.post({"amount": 99})
    assert refusal(duplicate) == (503, "in_progress")
    assert duplicate["Retry-After"] == "2"
    assert refusal(mismatch) == ((503, "in_progress") if mode == "receipt" else (409, "conflict"))
    assert replayed(alice.post())
    assert handler.runs == 1


@pytest.mark.seam(mode="receipt")
def test_a_claim_that_fails_never_lets_the_handler_run(mode, serve, alice):
    handler = serve()
    with failing_claims(OperationalError("the server closed the connection")):
        response = alice.post()
    assert refusal(response) == (503, "unavailable")
    assert (response["Retry-After"], handler.runs) == ("2", 0)
    assert alice.post().status_code == 201


def test_a_key_freed_between_claim_and_read_is_claimed_again(mode, serve, alice):
    seen = []
    handler = serve()
    alice.post()
    handler.act = lambda request: Response(seen.append(request.idempotency.command_id))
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


def test_one_key_does_not_delay_another(side_by_side, serve, alice):
    with held_in_handler(serve(), alice.post) as held:
        assert alice.post(key=OTHER_KEY).status_code == 201
        assert not held.done()


def test_an_expired_key_runs_once_beside_a_purge(mode, atomic_requests, serve, alice):
    handler = serve()
    for runs in range(1, 4):
        *responses, _ = at_once(alice.post, alice.post, maintenance.purge_expired)
        if all(response.status_code == 503 for response in responses):
            responses.append(alice.post())  # Both met the purge's lock, and were told to retry.
        assert handler.runs == runs
        assert {201} <= {response.status_code for response in responses} <= {201, 503}
        let_time_pass(days=2)


@pytest.mark.seam(mode="receipt")
def test_a_required_key_is_asked_for_by_its_header(mode, serve, alice):
    handler = serve(required=True)
    response = alice.post(key=None)
    assert (refusal(response), handler.runs) == ((400, "key_required"), 0)
    assert "Idempotency-Key" in response.json()["detail"]


def test_keys_compare_exactly_on_every_database(mode, atomic_requests, serve, alice):
    handler = serve()
    assert [replayed(alice.post(key=key)) for key in ("Abc", "abc", "Abc")] == [False, False, True]
    assert handler.runs == 2


def test_a_failed_request_still_conflicts_with_another(mode, serve, alice):
    handler = serve(write_then(KeyError()))
    alice.post()
    handler.act = create
    if mode == "receipt":
        assert alice.post({"amount": 99}).status_code == 201
    else:
        assert refusal(alice.post({"amount": 99})) == (409, "conflict")


def test_a_killed_worker(mode, atomic_requests, serve, alice):
    # A receipt waits, since the server may not have noticed the death yet.
    handler = serve(wait=timedelta(seconds=30 if mode == "receipt" else 0))
    killed_in_handler(handler, alice.post)
    if mode == "receipt":
        retry = alice.post()
        assert (retry.status_code, replayed(retry), Entry.objects.count()) == (201, False, 1)
        return
    assert refusal(alice.post()) == (503, "in_progress")
    assert not Reservation.objects.indeterminate().exists()
    if mode == "resumable":
        let_time_pass(minutes=5)
        assert (alice.post().status_code, replayed(alice.post()), handler.runs) == (201, True, 1)
        return
    for duration in ({"minutes": 5}, {"days": 400}):
        let_time_pass(**duration)
        assert maintenance.purge_expired() == maintenance.PurgeResult(deleted=0, indeterminate=1)
        assert refusal(alice.post()) == (503, "indeterminate")
    assert (handler.runs, Entry.objects.count()) == (0, 0 if atomic_requests else 1)


@pytest.mark.parametrize("mode", ["reservation"])
def test_a_stale_owner_is_audited_and_overwrites_nothing(side_by_side, serve, alice):
    with held_in_handler(serve(), alice.post):
        let_time_pass(minutes=6)
        reconciliation.release(Reservation.objects.get(), note="gone", worker_stopped=True)
        second = alice.post()
        record = Record.objects.values().get()
    assert Record.objects.values().get() == record
    assert alice.post().content == second.content
    assert Reconciliation.objects.get(action="late_result").response_status == 201


@pytest.mark.parametrize("mode", ["resumable"])
def test_an_attempt_that_was_taken_over_is_audited_and_overwrites_nothing(serve, alice):
    with held_in_handler(serve(), alice.post) as stale:
        let_time_pass(minutes=6)
        second = alice.post()
        record = Record.objects.values().get()
    assert refusal(stale.result()) == (503, "in_progress")
    assert Record.objects.values().get() == record
    assert alice.post().content == second.content
    assert Reconciliation.objects.get(action="late_result").response_status == 201


def test_a_lagging_replica_is_never_asked(serve, alice, settings):
    settings.DATABASE_ROUTERS = [FrozenReplica()]
    serve()
    with CaptureQueriesContext(connections["replica"]) as queries:
        assert [replayed(alice.post()) for _ in range(2)] == [False, True]
        Record.objects.get().refresh_from_db()
    assert len(queries) == 0
