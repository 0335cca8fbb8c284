"""What each release stored, once it is migrated."""

from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from functools import partial
from io import StringIO

import pytest
from django.core.management import call_command

from django_idempotency import maintenance, reconciliation, testing
from django_idempotency.models import CommandReceipt, Reconciliation, Reservation

from . import tables
from .process import SETTINGS
from .project import ENCRYPTION_KEY, STEPS, Attempt, keys_for, record_of, result_of, send, take_step
from .releases import SINCE_1_1, SINCE_2_0, V1_0, only
from .retries import (
    BLOCKED,
    GONE,
    INTERRUPTED,
    REPLAYED,
    assert_gets_its_due,
    assert_replays_with,
    assert_resumes,
    assert_runs_anew,
)

NEW_KEY = "4OHi4-Tl5ufo6err7O3u7_Dx8vP09fb3-Pn6-_z9_v8="
NOTE = {"note": "Ticket 13"}


def each(cases, *states):
    """Those in these states, each with the encryption keys that it was stored under."""
    chosen = [case for case in cases if not states or case.state in states]
    assert chosen
    for case in chosen:
        with keys_for(case):
            yield case


def ids(*querysets):
    return {str(record.command_id) for records in querysets for record in records}


def rows_of(cases, table="record"):
    return [row for case in cases for row in case.rows[table]]


def settlement(record):
    """What an operator gives as the outcome, and what a retry's answer then holds."""
    if record.method:
        return {"status": 202}, {"status": 202, "body": '{"by":"hand"}'}
    return {}, {"result": "[('by', 'hand')]"}


def test_a_retry_replays_resumes_or_is_refused(stored):
    for case in each(stored):
        assert_gets_its_due(case)


@pytest.mark.slow
def test_another_request_under_a_stored_key_is_a_conflict(stored):
    for case in each(stored, "completed", "indeterminate", *INTERRUPTED):
        if not case.target.startswith("webhook"):  # Its key alone decides.
            assert send(case, altered=True).outcome == "conflict", case


@pytest.mark.slow
def test_the_models_show_what_was_stored(stored):
    shared = ("command_id", "key", "request_id", "actor", "view_name", "method", "path", "failure")
    records = {*Reservation.objects.all(), *CommandReceipt.objects.all()}
    for table, found, names in (
        ("record", {record.command_id: record for record in records}.values(), shared),
        ("reconciliation", Reconciliation.objects.all(), (*shared, "action", "operator", "note")),
    ):
        shown = [[str(getattr(row, name)) for name in names] + [str(row.notes)] for row in found]
        assert sorted(shown) == sorted(
            [row.get(name, "") for name in names] + [str(row.get("notes", {}))]
            for row in rows_of(stored, table)
        )


@pytest.mark.slow
def test_a_record_and_its_steps_give_the_downstream_key_that_the_handler_got(stored):
    for case in each(stored):
        if case.state not in ("released", "late_success", "user_erased"):
            record = record_of(case.command_id)
            steps = list(record.steps) if "resumable" in case.target else []
            assert len(steps) == len(case.rows["record"]) - 1, case
            assert [step.step_name for step in steps] == list(STEPS)[: len(steps)], case
            keys = {each.downstream_key("provider") for each in (record, *steps)}
            assert keys == {case.downstream_key}, case


def release_all_but_operations(record):
    if record.step_name or "resumable" not in record.view_name:
        reconciliation.release(record, worker_stopped=True, **NOTE)


@pytest.mark.slow
def test_the_reconciler_gets_what_is_blocked_and_a_release_lets_it_run(stored, settings):
    settings.IDEMPOTENCY_RECONCILER = f"{__name__}.release_all_but_operations"
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [ENCRYPTION_KEY]
    call_command("reconcile_reservations", stdout=StringIO())

    for case in each(stored, "abandoned", "indeterminate", "mail_failed", "running"):
        if case.state == "mail_failed":
            assert_resumes(case, ["mail"])
        elif case.state == "running":
            assert_gets_its_due(case)
        else:
            assert_runs_anew(case)


@pytest.mark.slow
def test_what_is_blocked_can_be_completed(stored):
    for case in each(stored, *BLOCKED):
        record = record_of(case.command_id)
        if case.state == "mail_failed":
            reconciliation.complete(record.steps.last(), result=result_of("mail"), **NOTE)
            assert_resumes(case, [])
        else:
            options, answer = settlement(record)
            options["body" if record.method else "result"] = {"by": "hand"}
            reconciliation.complete(record, **options, **NOTE)
            assert_replays_with(case, answer)


@only(SINCE_1_1)
@pytest.mark.slow
def test_an_overdue_operation_resumes_once_it_is_released(stored):
    for case in each(stored, "overdue"):
        operation = record_of(case.command_id)
        assert case.command_id in ids(Reservation.objects.indeterminate())
        reconciliation.release(operation.steps.last(), worker_stopped=True, **NOTE)
        reconciliation.release(operation, **NOTE)
        assert_resumes(case, ["charge", "mail"])


def finish(typed, results):
    assert results["order"] == result_of("order")
    for name in STEPS:
        assert take_step(name, typed=typed) == result_of(name)
    return {"by": "hand"}


def assert_can_be_finished(case):
    operation = record_of(case.command_id)
    options, answer = settlement(operation)
    typed = "typed" in case.target
    reconciliation.resume(operation, partial(finish, typed), **options, **NOTE)
    assert_replays_with(case, answer)


@only(SINCE_1_1)
@pytest.mark.slow
def test_an_interrupted_operation_can_be_finished_without_its_client(stored, settings):
    settings.SECRET_KEY_FALLBACKS = [SETTINGS["SECRET_KEY"]]
    interrupted = {case.command_id for case in stored if case.state in INTERRUPTED}
    assert ids(Reservation.objects.interrupted()) == interrupted

    for case in each(stored, *INTERRUPTED.keys() - {"order_failed"}):
        assert_can_be_finished(case)


@only(SINCE_2_0)
def test_an_operation_with_a_secret_can_be_finished_under_a_new_secret_key(stored):
    for case in each(stored, "charge_failed"):
        if case.target == "once-typed-resumable":
            assert_can_be_finished(case)


@pytest.mark.slow
def test_an_erased_response_is_gone_and_its_key_stays_used(stored):
    for case in each(stored, *REPLAYED):
        reconciliation.erase_response(record_of(case.command_id), **NOTE)
        assert_gets_its_due(case, "erased")
    with_steps = {row["command_id"] for row in rows_of(each(stored, *REPLAYED))}
    for table in ("record", "reconciliation"):
        model = tables.raw_models()[table]
        bodies = model.objects.filter(command_id__in=with_steps).values_list("response_body")
        assert set(bodies) == {(None,)}


@pytest.mark.slow
def test_erasing_a_user_leaves_only_what_is_unresolved(release, stored, alice, settings):
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [ENCRYPTION_KEY]
    hers = [case for case in stored if any("alice" in r.get("actor", "") for r in rows_of([case]))]
    finished = [case for case in hers if case.state in {*REPLAYED, *GONE, "expired"}]
    unresolved = [case for case in hers if case not in finished]

    result = reconciliation.erase_user(alice, **NOTE)
    if release == V1_0:  # Its rows have only her name.
        assert (result.erased, result.unresolved) == (0, 0)
        result = reconciliation.erase_user(alice, names=["alice"], **NOTE)

    assert result.erased == len(rows_of(finished))
    assert result.unresolved == sum(
        row["state"] in ("running", "indeterminate") for row in rows_of(unresolved)
    )
    models = (Reservation, CommandReceipt, Reconciliation)
    named = ids(*(model.objects.filter(actor__contains="alice") for model in models))
    assert named <= {row["command_id"] for row in rows_of(unresolved)}
    for case in stored:
        is_erased = case in finished and case.state != "expired"
        assert_gets_its_due(case, "user_erased" if is_erased else None)


@pytest.mark.slow
def test_the_purge_takes_what_has_expired_with_its_steps(stored):
    kept = [case for case in stored if case.state != "expired"]
    assert maintenance.purge_expired().deleted == len(stored) - len(kept) > 0
    left = ids(Reservation.objects.all(), CommandReceipt.objects.all())
    assert left == {row["command_id"] for row in rows_of(kept)}
    assert Reconciliation.objects.count() == len(rows_of(stored, "reconciliation"))


@pytest.mark.slow
def test_everything_can_be_encrypted_under_a_new_key(stored, settings):
    assert "payee" in str(tables.contents())
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY, ENCRYPTION_KEY]
    call_command("idempotency_reencrypt", stdout=StringIO())
    assert "payee" not in str(tables.contents())

    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY]
    for case in stored:
        assert_gets_its_due(case)


def with_secrets(stored):
    """Each case that has a secret, and the same with another value of it."""
    for case in each(stored, "completed", "indeterminate", *INTERRUPTED):
        if case.request == "secret" or case.target.startswith("once-typed"):
            yield case, replace(case, request="other_secret")


@only(SINCE_2_0)
def test_the_secret_key_of_the_release_tells_another_secret_from_a_retry(stored, settings):
    settings.SECRET_KEY = SETTINGS["SECRET_KEY"]
    for case, other in with_secrets(stored):
        assert send(other).outcome == "conflict", case
        assert_gets_its_due(case)


@only(SINCE_2_0)
def test_a_fallback_secret_key_does_so_too(stored, settings):
    settings.SECRET_KEY_FALLBACKS = [SETTINGS["SECRET_KEY"]]
    for case, other in with_secrets(stored):
        assert send(other).outcome == "conflict", case
        assert_gets_its_due(case)


@only(SINCE_2_0)
def test_without_that_secret_key_secrets_are_not_compared(stored):
    for _case, other in with_secrets(stored):
        assert_gets_its_due(other)


@only(SINCE_2_0)
def test_equal_arguments_that_are_written_differently_replay(stored, settings):
    settings.SECRET_KEY = SETTINGS["SECRET_KEY"]
    typed = [case for case in stored if case.target.startswith("once-typed")]
    for case in each(typed, "completed"):
        assert_gets_its_due(replace(case, request="respelt"))


@only(SINCE_2_0)
def test_a_step_gives_the_downstream_key_that_it_took_without_a_name(stored):
    for case in each([case for case in stored if case.step_keys]):
        steps = record_of(case.command_id).steps
        assert {step.step_name: step.downstream_key() for step in steps} == case.step_keys, case


@only(SINCE_2_0)
def test_a_step_with_other_arguments_stops_its_operation(stored, settings):
    settings.SECRET_KEY = SETTINGS["SECRET_KEY"]  # Under a secret, steps have only keyed hashes.
    for case in each([case for case in stored if case.step_keys], "charge_failed"):
        attempt = Attempt(step_changes={"amount": Decimal("11.00")})
        send(case, attempt)
        assert attempt.steps_run == [], case
        assert case.command_id in ids(Reservation.objects.indeterminate()), case


@only(SINCE_2_0)
def test_a_freed_key_gives_the_same_downstream_key_again(stored):
    for case in each(stored, "expired", "released"):
        assert send(case).downstream_key == case.downstream_key, case


@only(SINCE_2_0)
def test_each_part_of_a_tuple_belongs_to_the_key(stored):
    [case] = [case for case in stored if case.target == "webhook-tuple"]
    assert send(case, altered=True).outcome == "ran"
    assert send(replace(case, key="another-event")).outcome == "ran"
    assert_gets_its_due(case)


@only(SINCE_2_0)
def test_a_key_belongs_to_its_stripe_account(stored):
    for case in each([case for case in stored if case.request == "stripe_account"]):
        assert send(replace(case, request="other_stripe_account")).outcome == "ran", case
        assert send(replace(case, request="plain")).outcome == "ran", case
        assert_gets_its_due(case)


@only(SINCE_2_0)
def test_a_stored_page_gets_the_nonce_of_its_retry(stored):
    [case] = [case for case in stored if case.request == "nonce"]
    assert "first-nonce" in case.answer["body"]
    body = case.answer["body"].replace("first-nonce", "second-nonce")
    assert_replays_with(replace(case, request="other_nonce"), {"body": body})


@only(SINCE_2_0)
def test_a_success_after_a_release_is_kept_until_it_is_acknowledged(stored, settings):
    settings.IDEMPOTENCY_AUDIT_RETENTION = timedelta(days=1)
    testing.advance(timedelta(days=2))
    maintenance.purge_expired()
    entries = list(Reconciliation.objects.all())
    late = [case.key for case in stored if case.state == "late_success"]
    assert sorted(entry.key for entry in entries) == sorted(late)

    for entry in entries:
        reconciliation.acknowledge(entry, **NOTE)
    maintenance.purge_expired()
    assert [entry.action for entry in Reconciliation.objects.all()] == ["noted", "noted"]
