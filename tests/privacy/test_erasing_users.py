"""`erase_user`, late results after an erasure, and the audit trail's retention."""

from contextlib import closing
from datetime import timedelta
from io import StringIO
from threading import Barrier

import pytest
from django.contrib.auth.models import AnonymousUser, User
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.db.models import F

from django_idempotency import current, reconciliation
from django_idempotency._engine import erasing
from django_idempotency.maintenance import purge_expired
from django_idempotency.models import Reconciliation, Record, Reservation
from django_idempotency.reconciliation import ErasureResult, erase_user
from tests.support.api import KEY, Caller, let_time_pass, refusal, replayed
from tests.support.checkout import fail, stalled
from tests.support.concurrency import PATIENCE, at_once, held_in_handler, in_thread
from tests.support.encryption import SECRET, stored, tell_secret

PERSONAL = ("alice", SECRET, "pay_77", KEY, "/x/", "v1:", "TimeoutError", "Phoned", "user:")


def what_remains(using="default"):
    text = stored(using)
    return [each for each in PERSONAL if each in text]


def erase(caller, **options):
    return erase_user(caller.user, note="Ticket 12.", **options)


def test_a_retry_is_gone_whatever_it_sends(serve, alice, mode):
    handler = serve(tell_secret)
    alice.post()
    assert erase(alice) == ErasureResult(erased=1, unresolved=0)
    assert what_remains() == []
    retries = [alice.post(), alice.post({"amount": 11}), alice.send("PUT", "/x/1")]
    assert ({refusal(each) for each in retries}, handler.runs) == ({(410, "response_gone")}, 1)
    assert erase(alice) == ErasureResult(erased=0, unresolved=0)
    with pytest.raises(LookupError, match="erased"):
        Record.objects.get().downstream_key("provider")


def test_it_follows_the_user_and_not_the_name(serve, alice, new_caller, settings, monkeypatch):
    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    monkeypatch.setattr(erasing, "_BATCH_SIZE", 2)
    for alias in ("default", "other"):
        serve(tell_secret, using=alias)
        for number in range(5):
            alice.post(key=f"{alias}-{number}")
    User.objects.update(username="renamed")
    namesake = new_caller("alice")
    namesake.post()
    assert erase(alice, names=["alice"]).erased == 10
    assert what_remains() == []
    assert Record.objects.using("other").exclude(key="").get().key == KEY
    assert replayed(namesake.post())


def test_unresolved_records_wait_until_they_are_reconciled(make_stuck, alice):
    stuck, released = make_stuck(), make_stuck("released")
    reconciliation.release(released, note="Phoned alice.")
    before = Record.objects.values().get()
    assert erase(alice) == ErasureResult(erased=0, unresolved=1)
    assert Record.objects.values().get() == before
    reconciliation.complete(stuck, status=201, body=[SECRET], note="Phoned alice.", by="olga")
    assert what_remains() == list(PERSONAL)
    assert erase(alice) == ErasureResult(erased=1, unresolved=0)
    reconciliation.erase_response(stuck, note="From a page that was still open.")
    assert what_remains() == []
    assert Reconciliation.objects.get(action="completed").operator == "olga"


def test_an_entry_that_was_read_earlier_brings_nothing_back(make_stuck, alice, settings):
    reconciliation.release(make_stuck(), note="Phoned alice.")
    entry = Reconciliation.objects.get()
    erase(alice)
    reconciliation.erase_response(entry, note="From a page that was still open.")
    assert what_remains() == []
    purge_the_trail(settings)
    reconciliation.erase_response(entry, note="From a page that was still open.")
    assert what_remains() == []


def test_a_hook_that_fails_afterwards_leaves_no_failure(serve, alice):
    def erase_then_fail():
        erase(alice)
        raise TimeoutError

    def act(request):
        transaction.on_commit(erase_then_fail)
        return tell_secret(request)

    serve(act, mode="receipt")
    alice.post()
    assert (Record.objects.get().state, what_remains()) == ("hook_failed", [])


def test_steps_go_only_with_their_completed_operation(serve, alice):
    def checkout(request, ending):
        for mode in ("receipt", "reservation", "resumable"):
            assert current().step(mode, lambda: SECRET, mode=mode) == SECRET
        return ending(request)

    handler = serve(
        lambda request: checkout(request, lambda _: fail()), mode="resumable", required=True
    )
    alice.post()
    assert erase(alice) == ErasureResult(erased=0, unresolved=1)
    handler.act = lambda request: checkout(request, tell_secret)
    assert alice.post().status_code == 201
    assert erase(alice) == ErasureResult(erased=4, unresolved=0)
    assert what_remains() == []


def test_format_1_rows_match_whole_names_only(serve, alice):
    erased = ["alice", "alice, Token 7", "alice, application 3", "a, b", "a, b, ApiKey 1"]
    kept = [
        "Alice",
        "alice ",
        "alice2",
        "malice",
        "alice, smith",
        "alice, smith, Token 7",
        "anonymous",
        "",
    ]
    serve()
    for number, name in enumerate(erased + kept):
        alice.post(key=f"key-{number}")
        Record.objects.filter(key=f"key-{number}").update(actor=name, caller_id=None)
    assert erase(alice).erased == 0
    assert erase(alice, names=["alice", "a, b", "anonymous", ""]).erased == len(erased)
    assert sorted(record.actor for record in Record.objects.exclude(key="")) == sorted(kept)


def test_anonymous_callers_are_nobodys(serve, new_caller):
    serve(view={"permission_classes": []})
    assert Caller().post().status_code == 201
    assert erase(new_caller("anonymous"), names=["anonymous"]).erased == 0


def test_it_leaves_one_entry_that_does_not_name_the_person(alice, settings):
    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    for by in ("olga", alice.user, "alice"):
        erase(alice, by=by)
    entries = Reconciliation.objects.order_by("-operator").values_list("action", "operator", "note")
    assert list(entries) == [("user_erased", by, "Ticket 12.") for by in ("olga", "", "")]
    assert (what_remains(), stored("other")) == ([], "")


@pytest.mark.any_database
def test_bad_input(alice):
    for user in (User(username="unsaved"), AnonymousUser(), "alice", None):
        with pytest.raises(ValueError, match="saved user"):
            erase_user(user, note="Asked.")
    with pytest.raises(ValueError, match="list of usernames"):
        erase(alice, names="alice")
    with pytest.raises(ValueError, match="note"):
        erase_user(alice.user, note=" ")
    assert stored() == ""


def settle(how):
    let_time_pass(hours=1)
    record = Reservation.objects.get()
    if how == "released":
        reconciliation.release(record, note="Phoned alice.", worker_stopped=True)
    else:
        reconciliation.complete(record, status=201, body=[SECRET], note="Phoned alice.")


def purge_the_trail(settings):
    settings.IDEMPOTENCY_AUDIT_RETENTION = timedelta(days=1)
    Reconciliation.objects.update(created_at=F("created_at") - timedelta(days=2))
    assert purge_expired().audit_entries


@pytest.mark.parametrize("purged", ["nothing", "trail", "everything"])
@pytest.mark.parametrize("how", ["released", "completed"])
@pytest.mark.parametrize("whole_user", [True, False])
def test_a_late_result_stays_erased(serve, alice, settings, whole_user, how, purged):
    with held_in_handler(serve(), alice.post, then=tell_secret):
        settle(how)
        if whole_user:
            erase(alice)
        else:
            reconciliation.erase_response(Reconciliation.objects.get(), note="Asked.")
        if purged == "everything":
            let_time_pass(days=2)
        if purged != "nothing":
            purge_the_trail(settings)
    assert Reconciliation.objects.get(action="late_result").response_status == 201
    assert set(what_remains()) & set(PERSONAL if whole_user else (SECRET, "pay_77")) == set()


def test_a_late_result_is_kept_if_only_the_trail_was_purged(serve, alice, settings):
    with held_in_handler(serve(), alice.post, then=tell_secret):
        settle("completed")
        purge_the_trail(settings)
    late = Reconciliation.objects.get()
    assert (late.action, late.actor, late.notes) == (
        "late_result",
        "alice",
        {"reference": "pay_77"},
    )


@pytest.mark.parametrize("whole_user", [True, False])
def test_a_steps_late_result_stays_erased(serve, alice, whole_user):
    def send(charge):
        def checkout(request):
            current().step("charge", charge, mode="reservation")
            return tell_secret(request)

        serve(checkout, mode="resumable", required=True)
        return alice.post()

    with stalled(lambda stall: send(lambda: stall() or SECRET)):
        let_time_pass(hours=1)
        step = Reservation.objects.get(step_name="charge")
        reconciliation.complete(step, result=SECRET, note="Paid.")
        assert send(fail).status_code == 201
        if whole_user:
            erase(alice)
        else:
            reconciliation.erase_response(step.operation, note="Asked.")
    assert Reconciliation.objects.filter(action="late_result", command_id=step.command_id).exists()
    assert set(what_remains()) & set(PERSONAL if whole_user else [SECRET]) == set()


@pytest.mark.parametrize("how", ["released", "completed"])
@pytest.mark.parametrize("turn", range(3))
def test_an_erasure_races_a_late_result(serve, alice, how, turn):
    barrier = Barrier(2, timeout=PATIENCE)

    def end(request):
        settle(how)
        barrier.wait()
        return tell_secret(request)

    serve(end)
    erasures = []
    at_once(alice.post, lambda: (barrier.wait(), erasures.append(erase(alice))))
    assert Reconciliation.objects.filter(action="late_result").exists()
    if erasures[0].unresolved:  # The late success came first, and has blocked its key again.
        reconciliation.complete(Reservation.objects.get(), status=201, note="Paid.")
        erase(alice)
    assert what_remains() == []


@pytest.mark.parametrize("writer", ["worker", "operator"])
def test_an_old_snapshot_does_not_hide_an_erasure(serve, alice, writer):
    def erasing_first(execute, sql, *args):
        if not erasures and sql.startswith("UPDATE") and Reconciliation._meta.db_table in sql:
            erasures.append(in_thread(erase, alice).result(PATIENCE))
        return execute(sql, *args)

    def release_meanwhile(request):
        settle("released")
        with connection.cursor() as cursor:
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        if writer == "operator":
            reconciliation.erase_response(Reconciliation.objects.get(), note="Asked.")
        return tell_secret(request)

    if connection.vendor != "mysql":
        pytest.skip("only InnoDB lets a transaction lock a row that is newer than its snapshot")
    erasures = []
    serve(release_meanwhile)
    with closing(connection), connection.execute_wrapper(erasing_first):
        assert alice.post().status_code == 201
    assert (len(erasures), what_remains()) == (1, [])


def test_the_purge_deletes_entries_past_their_retention(make_stuck, settings):
    for key in ("old-1", "old-2", "old-3", "recent"):
        reconciliation.release(make_stuck(key), note="Not paid.")
    old = Reconciliation.objects.exclude(key="recent")
    old.update(created_at=F("created_at") - timedelta(days=31))
    assert purge_expired().audit_entries == 0
    settings.IDEMPOTENCY_AUDIT_RETENTION = timedelta(days=30)
    call_command("purge_expired", "--dry-run", stdout=(output := StringIO()))
    assert "Would delete 3 old audit" in output.getvalue()
    assert purge_expired(batch_size=2).audit_entries == 3
    assert Reconciliation.objects.get().key == "recent"


@pytest.mark.any_database
@pytest.mark.parametrize("retention", [30, "30 days", timedelta(days=-1), timedelta.max])
def test_an_unusable_retention_purges_nothing(settings, retention):
    settings.IDEMPOTENCY_AUDIT_RETENTION = retention
    with pytest.raises(CommandError, match="IDEMPOTENCY_AUDIT_RETENTION"):
        call_command("purge_expired")
    with pytest.raises(CommandError, match="E024"):
        call_command("check")
