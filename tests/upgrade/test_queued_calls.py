"""Today's worker runs the calls that each release left in the queue."""

from dataclasses import replace
from datetime import timedelta
from io import StringIO

from django.core.management import call_command

from django_idempotency import maintenance, queues, reconciliation, testing
from django_idempotency.models import QueuedCall, Reconciliation

from . import tables
from .process import SETTINGS
from .project import ARGUMENTS, ENCRYPTION_KEY, FUNCTIONS, STEPS, result_of, run_due, send
from .releases import SINCE_2_0, only
from .retries import assert_replays, assert_replays_with
from .test_stored_rows import NEW_KEY, NOTE

pytestmark = only(SINCE_2_0)

DUE = {"waiting", "from_view", "retried", "charge_killed"}
PAUSED = {"failing", "charge_failed"}
BLOCKED = {"indeterminate", "mail_failed"}
# A resumable call in any other state has yet to run all of its steps.
STEPS_LEFT = {
    "failing": [],
    "given_up": [],
    "retried": [],
    "charge_failed": ["charge", "mail"],
    "charge_killed": ["charge", "mail"],
    "mail_failed": ["mail"],
}


def having(cases, *states):
    chosen = [case for case in cases if case.state in states]
    assert {case.state for case in chosen} == set(states)
    return chosen


def keys(cases):
    return {case.key for case in cases}


def record_of(case):
    return FUNCTIONS[case.target].record(case.key)


def blocker_of(case):
    record = record_of(case)
    if case.state == "mail_failed":
        return record.steps.last()
    return record


def assert_ran(case, attempts):
    attempt = attempts[case.key]
    # The repr shows a Decimal's places and a datetime's offset, which equality ignores.
    expected = ARGUMENTS | {"instalments": list(ARGUMENTS["instalments"])}
    assert repr(attempt.arguments) == repr(expected), case
    assert attempt.downstream_key == case.downstream_key, case
    if "resumable" in case.target:
        steps_left = STEPS_LEFT.get(case.state, list(STEPS))
        assert attempt.steps_run == steps_left, case
        assert attempt.step_results == {name: result_of(name) for name in STEPS}, case
        assert attempt.step_keys == {name: case.step_keys[name] for name in steps_left}, case
    assert not QueuedCall.objects.filter(key=case.key).exists(), case
    assert send(case).outcome == "replayed", case


def assert_runs_only(cases):
    attempts = run_due()
    # A blocked operation enters its function again, but gets no further than its steps.
    finished = {key for key in attempts if not QueuedCall.objects.filter(key=key).exists()}
    assert finished == keys(cases)
    for key in attempts.keys() - finished:
        assert attempts[key].steps_run == []
    for case in cases:
        assert_ran(case, attempts)


def test_each_call_runs_when_it_is_due(queued):
    assert_runs_only(having(queued, *DUE))
    testing.advance(timedelta(hours=1))
    assert_runs_only(having(queued, *PAUSED))
    testing.advance(timedelta(days=1))
    assert_runs_only(having(queued, "delayed"))
    left = {call.key for call in QueuedCall.objects.all()}
    assert left == keys(having(queued, "given_up", *BLOCKED))


def test_calls_run_under_the_secret_key_of_their_release_too(queued, settings):
    settings.SECRET_KEY = SETTINGS["SECRET_KEY"]
    testing.advance(timedelta(hours=1))
    assert_runs_only(having(queued, *DUE, *PAUSED))


def test_a_call_leaves_the_fingerprint_that_it_was_queued_with(queued):
    run_due()
    for case in having(queued, "waiting"):
        assert send(case).outcome == "replayed", case
        assert send(case, altered=True).outcome == "conflict", case
        if "own-fingerprint" not in case.target:
            assert send(replace(case, request="other_secret")).outcome == "conflict", case
            assert send(replace(case, request="respelt")).outcome == "replayed", case


def test_a_duplicate_of_a_completed_call_is_dropped(queued):
    attempts = run_due()
    for case in having(queued, "duplicate"):
        assert case.key not in attempts, case
        assert not QueuedCall.objects.filter(key=case.key).exists(), case
        assert_replays(case, case.answer)


def test_a_call_keeps_the_request_that_queued_it(queued):
    run_due()
    for case in having(queued, "from_view"):
        record = record_of(case)
        assert str(record.parent.command_id) == case.answer["Command-Id"], case
        assert list(record.parent.children) == [record], case
        assert_replays(replace(case, target=f"queue-{case.target}"), case.answer)
        assert not QueuedCall.objects.filter(key=case.key).exists(), case


def test_a_message_that_a_broker_still_holds_finds_its_call(queued):
    for case in having(queued, "waiting"):
        [row] = case.rows["queuedcall"]
        queues.run(row["id"])
        assert send(case).outcome == "replayed", case


def test_a_blocked_call_runs_as_soon_as_it_is_released(queued):
    run_due()
    blocked = having(queued, *BLOCKED)
    for case in blocked:
        reconciliation.release(blocker_of(case), **NOTE)
    assert_runs_only(blocked)


def test_a_blocked_call_is_dropped_once_its_record_is_completed(queued):
    blocked = having(queued, "indeterminate")
    for case in blocked:
        reconciliation.complete(record_of(case), result={"by": "hand"}, **NOTE)
    attempts = run_due()
    for case in blocked:
        assert case.key not in attempts, case
        assert not QueuedCall.objects.filter(key=case.key).exists(), case
        assert_replays_with(case, {"result": "[('by', 'hand')]"})


def test_a_given_up_or_failing_call_can_be_retried(queued):
    run_due()
    assert {call.key for call in QueuedCall.objects.given_up()} == keys(having(queued, "given_up"))
    stuck = having(queued, "given_up", *PAUSED)
    for case in stuck:
        reconciliation.retry(QueuedCall.objects.get(key=case.key), **NOTE)
    assert_runs_only(stuck)


def test_a_given_up_call_that_left_no_record_can_be_discarded(queued):
    for case in having(queued, "given_up"):
        if not case.rows["record"]:
            reconciliation.discard(QueuedCall.objects.get(key=case.key), **NOTE)
            assert not QueuedCall.objects.filter(key=case.key).exists(), case
            assert Reconciliation.objects.get(key=case.key).action == "discarded", case


def test_the_models_show_the_calls_and_what_an_operator_did(queued):
    for case in queued:
        for row in case.rows["queuedcall"]:
            call = QueuedCall.objects.get(key=case.key)
            assert call.name == row["name"], case
            assert call.attempts == row.get("attempts", 0), case
            assert call.failure == row.get("failure", ""), case
    for case in having(queued, "retried", "discarded"):
        [row] = case.rows["reconciliation"]
        entry = Reconciliation.objects.get(key=case.key)
        assert entry.action == case.state, case
        for name in ("view_name", "failure", "operator", "note"):
            assert getattr(entry, name) == row[name], case


def test_a_purge_and_an_erasure_drop_no_call(queued, alice):
    maintenance.purge_expired()
    result = reconciliation.erase_user(alice, **NOTE)
    assert result.erased == len(having(queued, "from_view"))
    assert_runs_only(having(queued, *DUE))


def test_the_arguments_can_be_encrypted_under_a_new_key(queued, settings):
    assert "payee" in str(tables.contents()["queuedcall"])
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY, ENCRYPTION_KEY]
    call_command("idempotency_reencrypt", stdout=StringIO())
    assert "payee" not in str(tables.contents())

    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY]
    testing.advance(timedelta(hours=1))
    assert_runs_only(having(queued, *DUE, *PAUSED))
