from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import connection
from django.db.models.signals import pre_delete
from django.test.utils import CaptureQueriesContext

from django_idempotency import idempotent, reconciliation
from django_idempotency.models import Reconciliation, Record, Reservation
from django_idempotency.reconciliation import StateChanged, WorkerMayBeRunning
from tests.app.models import Entry
from tests.support.api import KEY, Entries, let_time_pass, refusal, replayed
from tests.support.concurrency import killed_in_handler


def test_a_released_key_runs_again(make_stuck, alice):
    stuck = make_stuck()
    reconciliation.release(stuck, note="provider has no such payout", by=alice.user)
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    alice.user.delete()
    entry = Reconciliation.objects.get()
    assert (entry.action, entry.operator, entry.key) == ("released", "alice", KEY)
    assert (entry.note, entry.failure) == ("provider has no such payout", "TimeoutError")
    assert entry.command_id == stuck.command_id


def test_a_completed_key_replays_for_its_retention_from_now(make_stuck, alice):
    stuck = make_stuck()
    let_time_pass(days=3)
    body = {"id": 7, "amount": Decimal("1.10")}
    reconciliation.complete(stuck, status=201, body=body, headers={"Location": "/7/"}, note="paid")
    retry = alice.post()
    assert (retry.status_code, retry["Location"], replayed(retry)) == (201, "/7/", True)
    assert retry.content == b'{"id":7,"amount":"1.10"}'
    stuck.refresh_from_db()
    assert stuck.expires_at - stuck.completed_at == timedelta(hours=24)
    assert not Entry.objects.exists()


@pytest.mark.parametrize(
    ("given", "content", "content_type"),
    [
        ({"status": 204}, b"", None),
        ({"status": 200, "body": '{"n": 1.10}'}, b'{"n": 1.10}', "application/json"),
        ({"status": 200, "body": b"\xff", "content_type": "image/png"}, b"\xff", "image/png"),
        ({"status": 402, "body": "não", "headers": {"content-type": "a/b"}}, "não".encode(), "a/b"),
    ],
)
def test_a_given_body_is_final(make_stuck, alice, given, content, content_type):
    reconciliation.complete(make_stuck(), note="paid", **given)
    retry = alice.post()
    assert (retry.content, retry.get("Content-Type")) == (content, content_type)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"status": 500}, "from 200 to 499"),
        ({"status": 100}, "from 200 to 499"),
        ({"status": 204, "body": {}}, "cannot have a body"),
        ({"body": "{broken"}, "not valid JSON"),
        ({"body": "NaN"}, "not valid JSON"),
        ({"body": ["x" * 200]}, "larger than"),
        ({"headers": {"X-A": "1\r\nX-B: 2"}}, "without a line break"),
        ({"headers": {"Bad Name": "1"}}, "not a header"),
        ({"headers": {"Set-Cookie": "a=b"}}, "not a header"),
        ({"content_type": "a/b\n"}, "without a line break"),
        ({"note": " "}, "needs a note"),
    ],
)
def test_a_bad_completion_changes_nothing(make_stuck, settings, given, cause):
    settings.IDEMPOTENCY_MAX_RESPONSE_BYTES = 100
    with pytest.raises(ValueError, match=cause):
        reconciliation.complete(make_stuck(), **{"status": 200, "note": "paid", **given})
    assert (Reservation.objects.indeterminate().count(), Reconciliation.objects.count()) == (1, 0)


@pytest.mark.parametrize(("given", "status"), [({}, 204), ({"object_hidden": False}, 404)])
def test_a_completed_delete_is_taken_to_have_hidden_its_object(mount, alice, given, status):
    @mount
    @idempotent
    class View(Entries):
        def perform_destroy(self, entry):
            entry.delete()
            raise TimeoutError

    path = f"/x/{Entry.objects.create().pk}/"
    alice.send("DELETE", path)
    reconciliation.complete(Reservation.objects.get(), status=204, note="it is gone", **given)
    assert alice.send("DELETE", path).status_code == status


def test_a_running_or_abandoned_reservation(serve, alice):
    killed_in_handler(serve(), alice.post)
    reservation = Reservation.objects.get()
    with pytest.raises(StateChanged):
        reconciliation.release(reservation, note="too soon", worker_stopped=True)
    with pytest.raises(StateChanged):
        reconciliation.complete(reservation, status=200, note="too soon")
    let_time_pass(minutes=6)
    with pytest.raises(WorkerMayBeRunning):
        reconciliation.release(reservation, note="not sure")
    assert not Reconciliation.objects.exists()
    reconciliation.release(reservation, note="the pod is gone", worker_stopped=True)
    assert not Reservation.objects.exists()


def test_a_stale_object_cannot_settle_the_next_attempt(make_stuck):
    first = make_stuck()
    reconciliation.release(first, note="not paid")
    second = make_stuck()
    with pytest.raises(StateChanged):
        reconciliation.release(first, note="again")
    with pytest.raises(StateChanged):
        reconciliation.complete(first, status=200, note="again")
    assert Reservation.objects.indeterminate().get().command_id == second.command_id


def test_a_release_is_one_conditional_delete_whoever_listens(make_stuck):
    def listener(**kwargs):
        pass

    stuck = make_stuck()
    pre_delete.connect(listener)
    with CaptureQueriesContext(connection) as queries:
        reconciliation.release(stuck, note="not paid")
    pre_delete.disconnect(listener)
    (statement,) = [query["sql"] for query in queries if "idempotency_record" in query["sql"]]
    assert statement.startswith("DELETE")
    assert "indeterminate" in statement


def test_erasing_keeps_the_key_used(make_stuck, alice):
    stuck = make_stuck()
    with pytest.raises(StateChanged):
        reconciliation.erase_response(stuck, note="too soon")
    headers = {"Location": "/maria/"}
    reconciliation.complete(stuck, status=201, body={"name": "maria"}, headers=headers, note="paid")
    reconciliation.erase_response(stuck, note="privacy request", by="a script")
    assert refusal(alice.post()) == (410, "response_gone")
    everything = str([*Record.objects.values(), *Reconciliation.objects.values()])
    assert "maria" not in everything
    assert "pay_77" not in everything
    assert Record.objects.get().response_body is None
    assert Reconciliation.objects.get(action="erased").operator == "a script"
