"""What is sealed, and what a request gets when it cannot be opened."""

import os
import subprocess
import sys
from datetime import timedelta
from uuid import UUID

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import connection
from django.http import HttpResponse

from django_idempotency import current, exceptions, once, reconciliation
from django_idempotency._encryption import CannotDecrypt, Seal
from django_idempotency.models import Reconciliation, Record, Reservation
from tests.support.api import KEY, OTHER_KEY, let_time_pass, refusal, replayed
from tests.support.checkout import fail, operation, resumable
from tests.support.concurrency import held_in_handler
from tests.support.encryption import NEW_KEY, OLD_KEY, SECRET, reencrypt, stored, tell_secret

MALFORMED = [
    [OLD_KEY[:-5]],
    [OLD_KEY, "not a key"],
    [NEW_KEY + "AAAA"],
    [None],
    [""],
    OLD_KEY,
    None,
]


def test_a_sealed_response_replays_whole(encrypted, serve, alice, mode):
    handler = serve(tell_secret)
    first, retry = alice.post(), alice.post()
    assert (replayed(retry), retry.content, retry["X-Token"]) == (True, first.content, SECRET)
    assert refusal(alice.post({"amount": 11})) == (409, "conflict")
    assert handler.runs == 1
    assert SECRET not in stored()
    assert "v1:" not in stored()


@pytest.mark.parametrize("body", [b"", b"sealed:00000000:AAAA", bytes(range(256))])
def test_any_body_replays_from_before_and_after_the_first_key(serve, alice, use_keys, body):
    serve(lambda request: HttpResponse(body))
    alice.post()
    use_keys(OLD_KEY)
    alice.post(key=OTHER_KEY)
    retries = [alice.post(key=key) for key in (KEY, OTHER_KEY)]
    assert [(replayed(each), each.content) for each in retries] == [(True, body)] * 2


def store_the_secret_in_every_way(serve, alice, make_stuck):
    reconciliation.complete(make_stuck("by-hand"), status=201, body={"by": SECRET}, note="Paid.")
    for mode in ("receipt", "reservation", "resumable"):
        serve(tell_secret, mode=mode, required=True)
        assert alice.post(key=mode).status_code == 201
        once(mode, key=lambda: 1, mode=mode)(lambda: SECRET)()

    def steps(op):
        for mode in ("receipt", "reservation", "resumable"):
            op.step(mode, lambda: SECRET, mode=mode)
        fail()

    with pytest.raises(TimeoutError):
        resumable(steps)()
    interrupted = Reservation.objects.interrupted().get()
    reconciliation.resume(
        interrupted, lambda results: results, reached=interrupted.step_names, note="By cron."
    )
    with held_in_handler(serve(), lambda: alice.post(key="late"), then=tell_secret):
        let_time_pass(hours=1)
        reconciliation.release(Reservation.objects.get(key="late"), note="No.", worker_stopped=True)
    assert Record.objects.exclude(response_body=None).count() == 11
    assert Reconciliation.objects.exclude(response_body=None).count() == 3


@pytest.mark.parametrize("keys_are_set", ["never", "before", "afterwards"])
def test_a_dump_holds_no_secret(
    postgresql, program, serve, alice, make_stuck, use_keys, keys_are_set
):
    if keys_are_set == "before":
        use_keys(OLD_KEY)
    store_the_secret_in_every_way(serve, alice, make_stuck)
    if keys_are_set == "afterwards":
        use_keys(OLD_KEY)
        reencrypt()
    database = connection.settings_dict
    options = {"host": "HOST", "port": "PORT", "username": "USER", "dbname": "NAME"}
    dump = subprocess.run(
        [program("pg_dump"), *(f"--{o}={database[k]}" for o, k in options.items() if database[k])],
        env={**os.environ, "PGPASSWORD": database["PASSWORD"] or ""},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    # A header is text, a body is dumped in hex, and a request's fingerprint begins with "v1:".
    markers = (SECRET, SECRET.encode().hex(), "\tv1:")
    rows = [sum(marker in line for line in dump.splitlines()) for marker in markers]
    assert "pay_77" in dump
    if keys_are_set == "never":
        assert rows[:2] == [4, 14]
        assert rows[2] >= 4
    else:
        assert rows == [0, 0, 0]


@pytest.mark.parametrize("keys", [[], [NEW_KEY]], ids=["missing", "wrong"])
def test_without_its_key_a_record_is_unavailable(
    encrypted, use_keys, serve, alice, mode, keys, caplog
):
    handler = serve(tell_secret, wait=timedelta(hours=1))
    alice.post()
    use_keys(*keys)
    assert refusal(alice.post()) == (503, "unavailable")
    [error] = [
        r for r in caplog.records if (r.name, r.levelname) == ("django_idempotency", "ERROR")
    ]
    assert "which is not in IDEMPOTENCY_ENCRYPTION_KEYS" in error.getMessage()
    use_keys(*keys, OLD_KEY)
    assert replayed(alice.post())
    assert handler.runs == 1


def test_without_its_key_a_function_is_unavailable(encrypted, use_keys, mode):
    runs = []
    function = once("f", key=lambda: 1, mode=mode)(lambda: runs.append(1) or SECRET)
    function()
    use_keys(NEW_KEY)
    with pytest.raises(exceptions.Unavailable):
        function()
    use_keys(NEW_KEY, OLD_KEY)
    assert (function(), runs) == (SECRET, [1])


def test_a_step_that_cannot_be_opened_does_not_run_again(encrypted, use_keys, mode):
    runs = []

    def charge(op):
        return op.step("charge", lambda: runs.append(1) or SECRET, mode=mode)

    attempt = resumable(charge)
    with pytest.raises(TimeoutError):
        attempt(lambda op: (charge(op), fail()))
    use_keys(NEW_KEY)
    with pytest.raises(exceptions.Unavailable):
        attempt()
    with pytest.raises(exceptions.Unavailable, match="not in IDEMPOTENCY_ENCRYPTION_KEYS"):
        reconciliation.resume(operation(), dict, reached=["charge"], note="By cron.")
    use_keys(NEW_KEY, OLD_KEY)
    assert (attempt(), runs) == (SECRET, [1])


def test_an_expired_key_is_free_even_if_its_record_cannot_be_opened(
    encrypted, use_keys, serve, alice
):
    serve()
    alice.post()
    use_keys(NEW_KEY)
    let_time_pass(days=2)
    assert (alice.post().status_code, replayed(alice.post())) == (201, True)


@pytest.mark.parametrize("column", ["response_body", "response_headers", "fingerprint"])
def test_copied_ciphertext_does_not_open(encrypted, serve, alice, column):
    serve(tell_secret)
    alice.post()
    alice.post(key=OTHER_KEY)
    Record.objects.filter(key=KEY).update(**Record.objects.values(column).get(key=OTHER_KEY))
    assert refusal(alice.post()) == (503, "unavailable")


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: {"command_id": UUID(KEY)},
        lambda record: {"fingerprint": record.response_headers},
        lambda record: {"response_body": b""},
        lambda record: {"response_headers": record.response_headers[:-3]},
    ],
)
def test_a_damaged_row_does_not_open(encrypted, serve, alice, damage):
    handler = serve(tell_secret)
    alice.post()
    Record.objects.update(**damage(Record.objects.get()))
    assert (refusal(alice.post()), handler.runs) == ((503, "unavailable"), 1)


@pytest.mark.parametrize("keys", MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_key_stops_all_before_it_runs(settings, serve, new_caller, keys):
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = keys
    caller = new_caller("alice", raise_request_exception=True)
    for mode in ("receipt", "reservation", "resumable"):
        handler = serve(mode=mode, required=True)
        for call in (caller.post, once("f", key=lambda: 1, mode=mode)(fail)):
            with pytest.raises(ImproperlyConfigured, match="IDEMPOTENCY_ENCRYPTION_KEYS"):
                call()
        assert (handler.runs, Record.objects.count()) == (0, 0)


def reported():
    errors = checks.run_checks(tags=["django_idempotency"])
    return [str(each) for each in errors if each.id == "django_idempotency.E023"]


@pytest.mark.any_database
@pytest.mark.parametrize("keys", MALFORMED, ids=range(len(MALFORMED)))
def test_the_check_reports_a_malformed_key_without_quoting_it(settings, keys):
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = keys
    [message] = reported()
    assert [key for key in (OLD_KEY[:8], NEW_KEY[:8], "not a key") if key in message] == []


@pytest.mark.any_database
def test_the_check_reports_a_missing_extra_only_if_it_is_needed(use_keys, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.ciphers.aead", None)
    use_keys()
    assert reported() == []
    use_keys(OLD_KEY)
    assert "django-idempotency[encryption]" in reported()[0]


@pytest.mark.parametrize("spelling", [OLD_KEY.rstrip("="), f"{OLD_KEY}\n", OLD_KEY.encode()])
def test_a_key_as_a_file_or_a_vault_gives_it(encrypted, use_keys, serve, alice, spelling):
    serve()
    alice.post()
    use_keys(spelling)
    assert replayed(alice.post())


def test_downstream_keys_do_not_depend_on_encryption(encrypted, use_keys, make_stuck):
    use_keys()
    plain = make_stuck()
    expected = plain.downstream_key("provider")
    reconciliation.release(plain, note="Not paid.")
    use_keys(OLD_KEY)
    stuck = make_stuck()
    assert (stuck.fingerprint[:7], stuck.downstream_key("provider")) == ("sealed:", expected)
    reconciliation.complete(stuck, status=201, note="Paid.")
    assert Record.objects.get().downstream_key("provider") == expected
    use_keys(NEW_KEY)
    with pytest.raises(CannotDecrypt):
        Record.objects.get().downstream_key("provider")


def test_a_reconciler_without_the_key_leaves_the_record_for_its_next_run(
    encrypted, use_keys, make_stuck, settings, capsys
):
    asked = []

    def ask_the_provider(reservation):
        asked.append(reservation.downstream_key("provider"))
        reconciliation.release(reservation, note="Not paid.")

    settings.IDEMPOTENCY_RECONCILER = ask_the_provider
    downstream_key = make_stuck().downstream_key("provider")
    use_keys()
    with pytest.raises(CommandError, match="raised for 1 reservation"):
        call_command("reconcile_reservations")
    assert "CannotDecrypt" in capsys.readouterr().err
    assert (asked, Reservation.objects.indeterminate().count()) == ([], 1)
    use_keys(OLD_KEY)
    call_command("reconcile_reservations")
    assert (asked, Record.objects.count()) == ([downstream_key], 0)


@pytest.mark.any_database
def test_golden_vectors(encrypted, monkeypatch):
    """Users have such rows, so these values may never change."""
    fingerprint = "sealed:78150e2b:AAAAAAAAAAAAAAAAeI2P7oWtWC/2dZEpiFaoINSpwLdM"
    headers = "sealed:78150e2b:AAAAAAAAAAAAAAAAdcGDkq8tu8FPCAJQ1AadWeqv"
    body = bytes.fromhex("0000000000000000000000007edddcbab9bd0396c9690fa8a5079f926700c8d7")
    seal = Seal(UUID(KEY), UUID(OTHER_KEY))
    assert seal.open_fingerprint(fingerprint) == "v1:00"
    assert seal.open_response(headers, body) == ("{}", b"paid")
    assert seal.fingerprint("v1:00") != seal.fingerprint("v1:00")
    monkeypatch.setattr(os, "urandom", bytes)
    assert (seal.fingerprint("v1:00"), *seal.response("{}", b"paid")) == (
        fingerprint,
        headers,
        body,
    )


def test_a_policy_can_keep_only_the_status(serve, alice, mode):
    handler = serve(tell_secret, store_response=False)
    assert alice.post().json()["token"] == SECRET
    retry = alice.post()
    assert (refusal(retry), handler.runs) == ((410, "response_gone"), 1)
    assert "201" in retry.json()["detail"]
    assert SECRET not in stored()


def test_steps_keep_their_results_only_until_an_unstored_response(serve, alice):
    def issue(request, ending):
        for mode in ("receipt", "reservation", "resumable"):
            assert current().step(mode, lambda: issued.append(1) or SECRET, mode=mode) == SECRET
        return ending(request)

    issued = []
    options = {"mode": "resumable", "required": True, "store_response": False}
    handler = serve(lambda request: issue(request, lambda _: 1 / 0), **options)
    assert alice.post().status_code == 500
    handler.act = lambda request: issue(request, tell_secret)
    assert (alice.post().json()["token"], len(issued)) == (SECRET, 3)
    assert SECRET not in stored()
    assert refusal(alice.post()) == (410, "response_gone")
