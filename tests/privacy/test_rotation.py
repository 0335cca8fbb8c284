"""`idempotency_reencrypt`, beside traffic, erasures and kills."""

import signal
from itertools import count
from threading import Event

import pytest
from django.core.management import CommandError
from django.db import connection

from django_idempotency import _encryption, once, reconciliation
from django_idempotency.management.commands import idempotency_reencrypt as resealing
from django_idempotency.models import Reconciliation, Record
from tests.support.api import KEY, refusal, replayed
from tests.support.concurrency import PATIENCE, die, fork, in_thread, start_process
from tests.support.encryption import NEW_KEY, OLD_KEY, SECRET, reencrypt, stored, tell_secret

KEYS = [f"key-{number}" for number in range(12)]


def key_ids():
    return [
        _encryption.key_id(each) for each in Record.objects.values_list("fingerprint", flat=True)
    ]


def test_clear_rows_and_old_ones_are_brought_to_the_first_key(use_keys, serve, alice, make_stuck):
    reconciliation.complete(make_stuck("by-hand"), status=201, body=[SECRET], note="Paid.")
    stuck = make_stuck("stuck")
    function = once("f", key=lambda: 1, mode="receipt")(lambda: SECRET)
    function()
    use_keys(OLD_KEY)
    serve(tell_secret, store_response=False)
    alice.post(key="unstored")
    serve(tell_secret)
    alice.post()
    use_keys(NEW_KEY, OLD_KEY)
    output = reencrypt("--batch-size=2")
    assert "so far" in output
    assert "Encrypted 6 of 6" in output
    use_keys(NEW_KEY)
    assert "Encrypted 0 of 6" in reencrypt()
    assert SECRET not in stored()
    assert (alice.post()["X-Token"], alice.post(key="by-hand").json()) == (SECRET, [SECRET])
    assert (function(), refusal(alice.post(key="unstored"))) == (SECRET, (410, "response_gone"))
    assert Record.objects.get(key="stuck").downstream_key("a") == stuck.downstream_key("a")
    assert _encryption.key_id(Reconciliation.objects.get().response_headers) in key_ids()


@pytest.mark.slow
def test_rotating_under_traffic(encrypted, use_keys, serve, alice, mode, row_locks):
    handler = serve()
    answers = {key: alice.post(key=key).content for key in KEYS}

    def traffic(keys, has_begun, stop):
        """Processes are at different stages of a deploy, so this one keeps its own keys."""
        use_keys(*keys)
        for number in count():
            old = KEYS[number % len(KEYS)]
            retry = alice.post(key=old)
            assert (replayed(retry), retry.content) == (True, answers[old])
            assert alice.post(key=f"{keys[0]}-{number}").status_code == 201
            has_begun.set()
            if stop.is_set() or number == 500:
                return

    def beside_traffic(keys, act):
        has_begun, stop = fork.Event(), fork.Event()
        process = start_process(lambda: traffic(keys, has_begun, stop))
        try:
            assert has_begun.wait(PATIENCE)
            act()
        finally:
            stop.set()
            process.join(PATIENCE)
        assert process.exitcode == 0

    use_keys(NEW_KEY, OLD_KEY)
    beside_traffic([OLD_KEY, NEW_KEY], lambda: reencrypt("--batch-size=3"))
    beside_traffic([NEW_KEY, OLD_KEY], lambda: reencrypt("--batch-size=3"))
    use_keys(NEW_KEY)
    assert all(replayed(alice.post(key=record.key)) for record in Record.objects.all())
    assert handler.runs == len(KEYS)


@pytest.mark.parametrize("before_commit", [True, False])
def test_a_run_that_is_killed_halfway(encrypted, use_keys, serve, alice, before_commit):
    handler = serve(tell_secret)
    for key in KEYS:
        alice.post(key=key)
    use_keys(NEW_KEY, OLD_KEY)

    def run():
        commit, commits = connection.commit, count(1)

        def commit_or_die():
            is_fatal = next(commits) == 2
            if not (is_fatal and before_commit):
                commit()
            if is_fatal:
                die()

        connection.commit = commit_or_die
        reencrypt("--batch-size=3")

    process = start_process(run)
    process.join(PATIENCE)
    assert process.exitcode == -signal.SIGKILL
    assert len(set(key_ids())) == 2
    assert all(alice.post(key=key).json() == {"token": SECRET} for key in KEYS)
    first, *_, last = Record.objects.order_by("pk")
    for record in (first, last):
        reconciliation.erase_response(record, note="Asked.")
    assert f"Encrypted {9 if before_commit else 6} of" in reencrypt()
    use_keys(NEW_KEY)
    statuses = {key: alice.post(key=key).status_code for key in KEYS}
    assert statuses == {**dict.fromkeys(KEYS, 201), first.key: 410, last.key: 410}
    assert handler.runs == len(KEYS)


@pytest.mark.parametrize("keys", [[], [OLD_KEY]], ids=["clear", "sealed"])
@pytest.mark.parametrize("whole_user", [False, True])
def test_an_erasure_between_its_read_and_its_write_stands(
    use_keys, alice, make_stuck, monkeypatch, keys, whole_user
):
    use_keys(*keys)
    reconciliation.complete(make_stuck(), status=201, body=[SECRET], note="Paid.")
    function = once("f", key=lambda: 1, mode="receipt")(lambda: SECRET)
    function()
    use_keys(NEW_KEY, OLD_KEY)
    rewrite, erased = resealing._rewrite, Event()

    def erase():
        if whole_user:
            reconciliation.erase_user(alice.user, note="Asked.")
        for record in Record.objects.exclude(response_body=None):
            reconciliation.erase_response(record, note="Asked.")
        erased.set()

    def erase_then_rewrite(*args):
        in_thread(erase).result(PATIENCE)
        return rewrite(*args)

    monkeypatch.setattr(resealing, "_rewrite", erase_then_rewrite)
    reencrypt()
    assert erased.is_set()
    for model in (Record, Reconciliation):
        assert set(model.objects.values_list("response_body", "response_headers")) == {(None, "")}
    assert key_ids().count("") == whole_user
    use_keys(NEW_KEY)
    assert refusal(alice.post()) == (410, "response_gone")


def test_rows_that_no_key_opens_are_skipped_and_counted(encrypted, use_keys, serve, alice):
    serve()
    alice.post()
    use_keys()
    alice.post(key="clear")
    use_keys(NEW_KEY)
    with pytest.raises(CommandError, match=r"Skipped 1 row.*\n1: .*not in IDEMPOTENCY") as raised:
        reencrypt()
    assert raised.value.returncode == 1
    assert "" not in key_ids()
    use_keys(NEW_KEY, OLD_KEY)
    assert replayed(alice.post(key=KEY))


def test_large_bodies_make_small_batches(encrypted, serve, alice, monkeypatch):
    serve(tell_secret)
    for key in KEYS[:3]:
        alice.post(key=key)
    monkeypatch.setattr(resealing, "_MAX_BATCH_BYTES", 10)
    assert [tally.read for tally in resealing.reseal("default", 1000)] == [1, 1, 1]


def test_every_database_is_covered(settings, use_keys, serve, alice):
    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    serve(tell_secret, using="other")
    alice.post()
    use_keys(OLD_KEY)
    reencrypt("--database=default")
    assert SECRET in stored("other")
    reencrypt()
    assert SECRET not in stored("other")


@pytest.mark.any_database
@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ([], [], "no key"),
        (["short"], [], "32 bytes"),
        ([OLD_KEY], ["--batch-size=0"], "batch size"),
        ([OLD_KEY], ["--database=nowhere"], "IDEMPOTENCY_DATABASES"),
    ],
)
def test_bad_input(use_keys, keys, arguments, message):
    use_keys(*keys)
    with pytest.raises(CommandError, match=message):
        reencrypt(*arguments)
