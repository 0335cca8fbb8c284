import gzip
from datetime import timedelta
from decimal import Decimal
from io import StringIO

import pytest
from django.core.management import call_command
from django.db import connection
from django.db.models.signals import pre_delete
from django.test.utils import CaptureQueriesContext

from django_idempotency import idempotent, reconciliation
from django_idempotency.models import Reconciliation, Record, Reservation
from django_idempotency.reconciliation import StateChanged, WorkerMayBeRunning
from tests.app.models import Entry
from tests.support.api import KEY, Entries, let_time_pass, refusal, replayed
from tests.support.concurrency import at_once, killed_in_handler

LATIN, JSONL = "text/plain; charset=iso-8859-1", "application/jsonl"
ZIPPED = gzip.compress(b"{}", mtime=0)


def test_a_released_key_runs_again(make_stuck, alice):
    stuck = make_stuck()
    reconciliation.release(stuck, note="provider has no such payout", by=alice.user)
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    alice.user.delete()
    entry = Reconciliation.objects.get()
    assert (entry.action, entry.operator, entry.key) == ("released", "alice", KEY)
    assert (entry.note, entry.failure) == ("provider has no such payout", "TimeoutError")
    assert (entry.command_id, entry.notes) == (stuck.command_id, {"provider_reference": "pay_77"})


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
    entry = Reconciliation.objects.get()
    assert (bytes(entry.response_body), entry.notes) == (retry.content, stuck.notes)
    assert "/7/" in entry.response_headers


@pytest.mark.parametrize(
    ("given", "content", "content_type"),
    [
        ({"status": 204}, b"", None),
        ({"status": 200, "body": '{"n": 1.10}'}, b'{"n": 1.10}', "application/json"),
        ({"status": 200, "body": b"\xff", "content_type": "image/png"}, b"\xff", "image/png"),
        ({"status": 402, "body": "não", "headers": {"content-type": "a/b"}}, "não".encode(), "a/b"),
        (
            {"status": 200, "body": ["não", "\ud800"]},
            '["não","\\ud800"]'.encode(),
            "application/json",
        ),
        ({"status": 200, "body": "não", "content_type": LATIN}, b"n\xe3o", LATIN),
        ({"status": 200, "body": "1\n2", "content_type": JSONL}, b"1\n2", JSONL),
        (
            {"status": 200, "body": ZIPPED, "headers": {"Content-Encoding": "gzip"}},
            ZIPPED,
            "application/json",
        ),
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
        *(
            ({"headers": {name: "x"}}, "not a header")
            for name in ("Keep-Alive", "upgrade", "TE", "Trailer", "Proxy-Authenticate", 7)
        ),
        ({"headers": {"A": "1", "a": "2"}}, "given twice"),
        ({"headers": {"A": "x" * 20_000}}, "headers are larger"),
        ({"body": {}, "headers": {"Content-Encoding": "gzip"}}, "not compressed"),
        ({"body": ZIPPED[:-3], "headers": {"content-encoding": "gzip"}}, "not compressed"),
        ({"body": b"{}", "headers": {"Content-Encoding": "br"}}, "not compressed"),
        ({"content_type": "a/b", "headers": {"Content-Type": "a/c"}}, "two content types"),
        *(
            ({"body": "{broken", "content_type": typo}, "Did you mean|not a content type")
            for typo in ("aplication/json", "application/josn", "application/json utf-8", "json")
        ),
        ({"body": "{broken", "headers": {"Content-Type": "application/jsn"}}, "Did you mean"),
        ({"body": "{broken", "content_type": "text/json"}, "not valid JSON"),
        ({"body": "€", "content_type": LATIN}, "cannot be written in"),
        ({"body": "x", "content_type": "text/plain; charset=utf-9"}, "cannot be written in"),
        ({"body": {"at": object()}}, "cannot be written as JSON"),
        ({"body": [float("nan")]}, "cannot be written as JSON"),
        ({"status": 205, "body": {}}, "cannot have a body"),
        ({"note": " "}, "needs a note"),
    ],
)
def test_a_bad_completion_changes_nothing(make_stuck, settings, given, cause):
    settings.IDEMPOTENCY_MAX_RESPONSE_BYTES = 100
    with pytest.raises(ValueError, match=cause):
        reconciliation.complete(make_stuck(), **{"status": 200, "note": "paid", **given})
    assert (Reservation.objects.indeterminate().count(), Reconciliation.objects.count()) == (1, 0)


@pytest.mark.parametrize(("given", "status"), [({}, 204), ({"object_hidden": False}, 410)])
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


def test_erasing_again_writes_an_entry_only_if_there_was_more_to_erase(make_stuck):
    stuck = make_stuck()
    reconciliation.complete(stuck, status=201, body={"name": "maria"}, note="paid")
    erasures = Reconciliation.objects.filter(action="erased")
    at_once(*[lambda: reconciliation.erase_response(stuck, note="asked")] * 2)
    reconciliation.erase_response(erasures.get(), note="asked again")
    assert erasures.count() == 1
    Reconciliation.objects.filter(action="completed").update(notes={"name": "maria"})
    reconciliation.erase_response(stuck, note="there was more")
    assert erasures.count() == 2


def release_as_the_key_says(reservation):
    by = reservation.key if reservation.key == "olga" else None
    reconciliation.release(reservation, note="not paid", by=by)


def test_the_reconcilers_entries_name_an_operator(make_stuck, settings):
    settings.IDEMPOTENCY_RECONCILER = f"{__name__}.release_as_the_key_says"
    make_stuck("olga"), make_stuck("nobody")
    call_command("reconcile_reservations", stdout=StringIO())
    reconciliation.release(make_stuck("later"), note="from a shell")
    operators = dict(Reconciliation.objects.values_list("key", "operator"))
    assert operators == {"olga": "olga", "nobody": "reconcile_reservations", "later": ""}
