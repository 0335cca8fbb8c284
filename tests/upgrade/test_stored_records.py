"""What the release stored before the migration, and what either side stores after it."""

import pytest
from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart

from tests.app.models import Entry
from tests.support.api import KEY

from .project import Project
from .release import RaisedByRelease
from .states import keys_in, write, write_every_state

UPLOAD = encode_multipart(BOUNDARY, {"amount": 10, "proof": SimpleUploadedFile("a.pdf", b"%PDF")})
REQUESTS = {
    "json": ("/receipt/", '{"b": [1.50, 1e3, null], "a": "João"}'.encode(), "application/json"),
    "query": ("/receipt/?b=2&a=%C3%A3&b=1", b"{}", "application/json; charset=utf-8"),
    "form": ("/receipt/", b"b=2&a=Jo%C3%A3o&b=1", "application/x-www-form-urlencoded"),
    "upload": ("/receipt/", UPLOAD, MULTIPART_CONTENT),
    "bytes": ("/receipt/", b"\x00\xff", "application/octet-stream"),
    "no_body": ("/receipt/", b"", "application/json"),
    "per_user": ("/per-user/", b"{}", "application/json"),
    "combined_scope": ("/combined/", b"{}", "application/json"),
    "own_fingerprint": ("/own-fingerprint/", b'{"amount": 10}', "application/json"),
}


def assert_retries_get_their_due(project, records):
    for record in records:
        answer = project.send(record.path, record.key)
        if (record.preset, record.state) == ("webhook", "erased") and isinstance(project, Project):
            # Unlike the release, today's code spares the sender a 410.
            assert (answer.outcome, answer.status, answer.body) == ("replayed", 201, b"")
            continue
        assert answer.outcome == record.due_to_a_retry, record
        assert Entry.objects.filter(owner=record.key).count() == 1 + (answer.outcome == "ran")
        if record.state == "reconciled":
            assert (answer.status, answer.body) == (201, b'{"reconciled":true}')
        elif record.state == "hook_failed":
            assert answer.status == 201  # The first answer was the hook's 500.
        elif answer.outcome == "replayed":
            first = record.first_answer
            assert (answer.status, answer.body) == (first.status, first.body), record
            for name in ("Content-Type", "Location", "Command-Id"):
                assert answer.headers.get(name) == first.headers.get(name), record


def test_the_releases_records_open_whole_and_replay_after_the_migration(old, new, migrate, client):
    records = write_every_state(old)
    stored = old.rows()
    assert {row.get("state") for row in stored.values()} == {
        *("running", "indeterminate", "completed", "hook_failed"),
        None,  # Audit entries.
    }

    migrate()

    assert old.rows() == stored
    opened = new.rows()
    assert {pk: {name: opened[pk][name] for name in row} for pk, row in stored.items()} == stored
    client.force_login(User.objects.create_superuser("olga"))
    for (model, pk), row in stored.items():
        address = pk if model == "Reconciliation" else row["command_id"]
        page = client.get(f"/admin/django_idempotency/{model.lower()}/{address}/change/")
        assert row["key"] in page.text
    for record in records:
        if record.due_to_a_retry == "replayed" and record.preset != "webhook":
            assert new.send(record.path, record.key, {"amount": 11}).outcome == "conflict"
    assert_retries_get_their_due(new, records)


def test_todays_code_reconciles_and_purges_the_releases_records(old, new, migrate):
    records = write_every_state(old)
    migrate()

    assert new.purge() == len(keys_in(records, "expired"))
    for record in records:
        if record.state == "abandoned":
            stored = new.evaluate("Reservation.objects.get(key=key)", key=record.key)
            assert stored.downstream_key("provider") == stored.notes["provider_key"]
            new.complete(record.key)
    assert new.reconcile() == keys_in(records, "indeterminate")

    settled = {"abandoned": "reconciled", "indeterminate": "released"}
    assert_retries_get_their_due(
        new, [record._replace(state=settled.get(record.state, record.state)) for record in records]
    )


def test_each_side_answers_the_others_records_on_the_migrated_table(both):
    writer, reader = both
    assert_retries_get_their_due(reader, write_every_state(writer))


def test_the_release_reconciles_and_purges_todays_records(old, new):
    states = ("running", "abandoned", "indeterminate", "completed", "expired")
    keys = {state: write(new, "reservation", state).key for state in states}

    with pytest.raises(RaisedByRelease, match="StateChanged"):
        old.release(keys["running"], worker_stopped=True)
    old.complete(keys["abandoned"])
    assert old.reconcile() == {keys["indeterminate"]}
    assert old.purge() == 1

    assert {state: new.send("/reservation/", key).outcome for state, key in keys.items()} == {
        "running": "in_progress",
        "abandoned": "replayed",
        "indeterminate": "ran",
        "completed": "replayed",
        "expired": "ran",
    }


@pytest.mark.any_database
@pytest.mark.parametrize(("path", "body", "content_type"), REQUESTS.values(), ids=REQUESTS)
def test_both_sides_take_a_request_for_the_same_one(both, path, body, content_type):
    answers = [side.send(path, KEY.upper(), body, content_type=content_type) for side in both]
    assert [answer.outcome for answer in answers] == ["ran", "replayed"]
