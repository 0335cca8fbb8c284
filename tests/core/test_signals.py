import dataclasses
import logging

import pytest
from django.db import transaction
from rest_framework.response import Response

from django_idempotency import reconciliation, signals
from django_idempotency.models import Record
from tests.support.api import KEY, fail_next_commit, write_then
from tests.support.concurrency import in_thread


def test_each_event_names_its_request(mode, atomic_requests, serve, alice, events):
    serve()
    responses = [alice.post(), alice.post(), alice.post({"amount": 99})]
    command_id = Record.objects.get().command_id
    assert [(name, event.status, event.reason, event.command_id) for name, event in events] == [
        ("completed", 201, "", command_id),
        ("replayed", 201, "", command_id),
        ("refused", 409, "idempotency_conflict", None),
    ]
    for (_, event), response in zip(events, responses, strict=True):
        assert (event.mode, event.key, event.database) == (mode, KEY, "default")
        assert event.request_id == response["X-Request-Id"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.status = 200


def test_a_signal_is_sent_once_others_can_see_its_fact(mode, atomic_requests, serve, alice):
    def look(**kwargs):
        seen.append(in_thread(lambda: Record.objects.get().state).result())

    seen = []
    serve()
    signals.completed.connect(look)
    alice.post()
    signals.completed.disconnect(look)
    assert seen == ["completed"]


def test_a_receipt_that_fails_to_commit_is_not_announced(serve, alice, events):
    serve(mode="receipt")
    fail_next_commit()
    alice.post()
    assert [(name, event.reason) for name, event in events] == [
        ("refused", "idempotency_unavailable")
    ]


def test_reconciling_is_announced_only_if_it_commits(make_stuck, events):
    stuck = make_stuck()
    with transaction.atomic():
        reconciliation.complete(stuck, status=201, note="taken back")
        transaction.set_rollback(True)
    reconciliation.release(stuck, note="not paid")
    assert [(name, event.reason) for name, event in events] == [
        ("became_indeterminate", "TimeoutError"),
        ("reconciled", "released"),
    ]


def test_a_broken_receiver_fails_no_request(mode, serve, alice):
    def broken(**kwargs):
        raise KeyError

    serve()
    signals.completed.connect(broken)
    response = alice.post()
    signals.completed.disconnect(broken)
    assert (response.status_code, Record.objects.get().state) == (201, "completed")


def test_a_broken_log_filter_fails_no_request(mode, serve, alice, caplog, events, monkeypatch):
    def broken(record):
        raise KeyError

    caplog.set_level(logging.DEBUG, "django_idempotency")
    monkeypatch.setattr(logging.getLogger("django_idempotency"), "filters", [broken])
    serve()
    assert [alice.post().status_code, alice.post().status_code] == [201, 201]
    assert [name for name, _ in events] == ["completed", "replayed"]


def test_the_log_holds_no_body_key_or_credential(serve, alice, caplog):
    caplog.set_level(logging.DEBUG, "django_idempotency")
    handler = serve(lambda request: Response({"card": "secret"}))
    for body in ({"card": "secret"}, {"card": "secret"}, {"card": "secret 2"}):
        alice.post(body, key="secret-key")
    handler.act = write_then(KeyError("secret"))
    alice.post()
    ours = [record for record in caplog.records if record.name == "django_idempotency"]
    assert [(record.levelname, record.getMessage().split(":")[0]) for record in ours] == [
        ("DEBUG", "completed"),
        ("INFO", "replayed"),
        ("INFO", "refused"),
        ("ERROR", "became_indeterminate"),
    ]
    text = str([vars(record) for record in ours])
    assert "secret" not in text
    assert alice.token.key not in text
