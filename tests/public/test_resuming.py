"""Reconciling functions and resumable operations."""

import json
from io import StringIO

import pytest
from django.core.management import call_command
from django.db.models import F

from django_idempotency import current, exceptions, once, presets, reconciliation
from django_idempotency.maintenance import PurgeResult, purge_expired
from django_idempotency.models import Reconciliation, Record, Reservation
from django_idempotency.reconciliation import StateChanged
from tests.app.models import Entry
from tests.support.api import let_time_pass, refusal, replayed
from tests.support.checkout import A_WHILE, fail, operation, resumable, stalled, step, write


@pytest.fixture
def forsaken(serve, alice):
    """A checkout that failed after its first step."""
    serve(
        lambda request: [current().step("order", write, mode="receipt"), fail()], presets.RESUMABLE
    )
    assert alice.post().status_code == 500
    return operation()


def fulfil(results):
    return {"order": results["order"], "paid": current().step("paid", write, mode="receipt")}


def resume(record, fn=fulfil, **options):
    options = {"reached": ["order"], "status": 201, "note": "By cron.", **options}
    reconciliation.resume(record, fn, **options)


def test_a_late_retry_replays_what_resume_stored(forsaken, alice):
    def finish(results):
        assert current().command_id == forsaken.command_id
        assert current().downstream_key("pay") == forsaken.downstream_key("pay")
        return fulfil(results)

    resume(forsaken, finish, headers={"Location": "/1/"}, by="cron")
    retry, (order, paid) = alice.post(), Entry.objects.order_by("pk")
    assert (retry.status_code, replayed(retry), retry["Location"]) == (201, True, "/1/")
    assert retry.json() == {"order": order.pk, "paid": paid.pk}
    entry = Reconciliation.objects.get()
    assert (entry.action, entry.operator, entry.note) == ("completed", "cron", "By cron.")


def test_resuming_a_function():
    attempt = resumable(lambda op: [op.step("order", write, mode="receipt"), fail()])
    with pytest.raises(TimeoutError):
        attempt()
    resume(operation(), status=None)
    assert set(attempt()) == {"order", "paid"}


@pytest.mark.parametrize(
    ("fn", "error"), [(lambda _: fail(), TimeoutError), (lambda _: "{", ValueError)]
)
def test_if_it_raises_the_operation_is_interrupted_again(forsaken, fn, error):
    with pytest.raises(error):
        resume(forsaken, fn)
    assert not Reconciliation.objects.exists()
    resume(Reservation.objects.interrupted().get())


def test_it_too_must_retrace(forsaken, alice):
    with pytest.raises(exceptions.Indeterminate):
        resume(forsaken, reached=[])
    assert (refusal(alice.post()), Entry.objects.count()) == ((503, "indeterminate"), 1)


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ({"status": 500}, ValueError),
        ({"note": " "}, ValueError),
        ({"reached": ["ordre"]}, ValueError),
        ({"reached": "order"}, ValueError),
    ],
)
def test_a_bad_argument_runs_nothing(forsaken, bad, error):
    with pytest.raises(error):
        resume(forsaken, **bad)
    assert (operation().lease, Entry.objects.count()) == (forsaken.lease, 1)


def test_it_needs_a_finished_step():
    with pytest.raises(TimeoutError):
        resumable(lambda op: op.step("charge", fail, mode="resumable"))()
    with pytest.raises(StateChanged, match="no finished step"):
        resume(operation(), status=None, reached=[])


def test_it_does_not_pass_resume_within(forsaken):
    Record.objects.filter(pk=forsaken.pk).update(resume_until=F("created_at"))
    let_time_pass(hours=13)
    with pytest.raises(StateChanged):
        resume(forsaken)


SETTLE = [
    resume,
    lambda record: reconciliation.release(record, note="Go on."),
    lambda record: reconciliation.complete(record, status=402, note="Cancelled."),
]


@pytest.mark.parametrize("settle", SETTLE)
def test_an_attempt_since_the_record_was_read(forsaken, alice, settle):
    alice.post()
    with pytest.raises(StateChanged):
        settle(forsaken)
    settle(operation())
    with pytest.raises(StateChanged):
        settle(forsaken)
    assert Reconciliation.objects.count() == 1


def test_an_operation_is_not_closed_in_ignorance_of_a_later_step():
    def slow(stall):
        resumable(lambda op: [stall(), op.step("pay", write, mode="reservation"), fail()])()

    with stalled(slow):
        let_time_pass(minutes=6)
        unpaid = operation()
    with pytest.raises(StateChanged, match="another step"):
        reconciliation.complete(unpaid, result=None, note="Nothing was paid.")
    assert (Reservation.objects.interrupted().count(), Reconciliation.objects.count()) == (1, 0)


def test_a_step_that_outlives_its_operation_is_purged_once_it_is_settled():
    attempt = resumable(lambda op: op.step("mail", fail, mode="reservation"), retention=A_WHILE)
    with pytest.raises(TimeoutError):
        attempt()
    reconciliation.complete(operation(), result=None, note="Cancelled.")
    let_time_pass(days=1)
    assert purge_expired() == PurgeResult(deleted=1, indeterminate=1)
    reconciliation.complete(step("mail"), result=None, note="It was sent.")
    let_time_pass(seconds=1)
    assert (purge_expired().deleted, Reservation.objects.count()) == (1, 0)


def test_a_retry_that_takes_over_from_resume(forsaken, alice):
    with stalled(lambda stall: resume(forsaken, lambda results: stall())) as stale:
        let_time_pass(minutes=2)
        alice.post()
    assert isinstance(stale.exception(), exceptions.InProgress)
    assert Reconciliation.objects.get().action == "late_result"


@pytest.mark.parametrize("completed", [False, True])
def test_settling_fences_a_worker_that_was_only_slow(completed):
    attempt = resumable(None)

    def slow(stall):
        return attempt(lambda op: [stall(), op.step("a", write, mode="reservation")])

    with stalled(slow) as stale:
        let_time_pass(minutes=6)
        if completed:
            reconciliation.complete(operation(), result=None, note="Cancelled.")
        else:
            reconciliation.release(operation(), note="Go on.")
    assert isinstance(stale.exception(), exceptions.InProgress)
    assert not Entry.objects.exists()


def test_a_result_and_a_response_are_not_mixed_up(forsaken):
    with pytest.raises(TimeoutError):
        (task := once("task", key=lambda: 1, mode="reservation")(fail))()
    with pytest.raises(TypeError, match="result="):
        reconciliation.complete(task.record(), status=200, body={}, note="Sent.")
    with pytest.raises(TypeError, match="status="):
        reconciliation.complete(forsaken, result=1, note="Sent.")
    with pytest.raises(StateChanged):
        reconciliation.release(step("order"), note="It is finished.")


def test_the_reconciler_gets_it_once_the_client_has_had_its_chance(forsaken, settings):
    def run(command, *arguments):
        call_command(command, *arguments, stdout=(output := StringIO()))
        return output.getvalue()

    settings.IDEMPOTENCY_RECONCILER = resume
    assert "0 completed" in run("reconcile_reservations")
    let_time_pass(minutes=2)
    assert json.loads(run("idempotency_status", "--json"))["interrupted"] == 1
    listed = run("reconcile_reservations", "--dry-run").splitlines()
    assert listed[1:] == ["0 indeterminate reservation(s).", "1 interrupted operation(s)."]
    assert "1 completed" in run("reconcile_reservations")


def test_a_dry_run_does_not_call_it_interrupted_once_it_may_not_resume():
    with stalled(lambda stall: resumable(lambda op: stall())()):
        let_time_pass(hours=13)
        call_command("reconcile_reservations", "--dry-run", stdout=(output := StringIO()))
    assert output.getvalue().endswith("abandoned\n1 indeterminate reservation(s).\n")
