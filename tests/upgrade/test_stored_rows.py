"""What each release stored, once it is migrated."""

from io import StringIO

import pytest
from django.core.management import call_command

from django_idempotency import maintenance, reconciliation
from django_idempotency.models import CommandReceipt, Reconciliation, Reservation

from . import tables
from .project import ENCRYPTION_KEY, STEPS, keys_for, record_of, result_of, send, take_step
from .releases import V1_0, V1_1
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
since_1_1 = pytest.mark.parametrize("release", [V1_1], ids=["1.1"], indirect=True)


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


def test_another_request_under_a_stored_key_is_a_conflict(stored):
    for case in each(stored, "completed", "indeterminate", *INTERRUPTED):
        if case.target != "webhook":  # Its event id alone decides.
            assert send(case, altered=True).outcome == "conflict", case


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


def test_a_record_and_its_steps_give_the_downstream_key_that_the_handler_got(stored):
    for case in each(stored):
        if case.state not in ("released", "user_erased"):
            record = record_of(case.command_id)
            steps = list(record.steps) if "resumable" in case.target else []
            assert len(steps) == len(case.rows["record"]) - 1, case
            assert [step.step_name for step in steps] == list(STEPS)[: len(steps)], case
            keys = {each.downstream_key("provider") for each in (record, *steps)}
            assert keys == {case.downstream_key}, case


def release_all_but_operations(record):
    if record.step_name or "resumable" not in record.view_name:
        reconciliation.release(record, worker_stopped=True, **NOTE)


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


@since_1_1
def test_an_overdue_operation_resumes_once_it_is_released(stored):
    for case in each(stored, "overdue"):
        operation = record_of(case.command_id)
        assert case.command_id in ids(Reservation.objects.indeterminate())
        reconciliation.release(operation.steps.last(), worker_stopped=True, **NOTE)
        reconciliation.release(operation, **NOTE)
        assert_resumes(case, ["charge", "mail"])


@since_1_1
def test_an_interrupted_operation_can_be_finished_without_its_client(stored):
    interrupted = {case.command_id for case in stored if case.state in INTERRUPTED}
    assert ids(Reservation.objects.interrupted()) == interrupted

    def finish(results):
        assert results["order"] == result_of("order")
        assert [take_step(name) for name in STEPS] == [result_of(name) for name in STEPS]
        return {"by": "hand"}

    for case in each(stored, *INTERRUPTED.keys() - {"order_failed"}):
        operation = record_of(case.command_id)
        options, answer = settlement(operation)
        reconciliation.resume(operation, finish, **options, **NOTE)
        assert_replays_with(case, answer)


def test_an_erased_response_is_gone_and_its_key_stays_used(stored):
    for case in each(stored, *REPLAYED):
        reconciliation.erase_response(record_of(case.command_id), **NOTE)
        assert_gets_its_due(case, "erased")
    with_steps = {row["command_id"] for row in rows_of(each(stored, *REPLAYED))}
    for model in tables.raw_models().values():
        bodies = model.objects.filter(command_id__in=with_steps).values_list("response_body")
        assert set(bodies) == {(None,)}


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


def test_the_purge_takes_what_has_expired_with_its_steps(stored):
    kept = [case for case in stored if case.state != "expired"]
    assert maintenance.purge_expired().deleted == len(stored) - len(kept) > 0
    left = ids(Reservation.objects.all(), CommandReceipt.objects.all())
    assert left == {row["command_id"] for row in rows_of(kept)}
    assert Reconciliation.objects.count() == len(rows_of(stored, "reconciliation"))


def test_everything_can_be_encrypted_under_a_new_key(stored, settings):
    assert "payee" in str(tables.contents())
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY, ENCRYPTION_KEY]
    call_command("idempotency_reencrypt", stdout=StringIO())
    assert "payee" not in str(tables.contents())

    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY]
    for case in stored:
        assert_gets_its_due(case)
