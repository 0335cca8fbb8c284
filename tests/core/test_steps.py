"""Resumable operations, rule by rule."""

from contextlib import ExitStack, suppress
from datetime import timedelta
from unittest import mock

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connection, transaction
from django.db.transaction import TransactionManagementError
from django.test.utils import CaptureQueriesContext

from django_idempotency import current, exceptions, maintenance, once, reconciliation
from django_idempotency.models import Reconciliation, Record, Reservation
from tests.app.models import Entry
from tests.support.api import let_time_pass
from tests.support.checkout import fail, operation, resumable, stalled, step, write
from tests.support.concurrency import PATIENCE, at_once, die, start_process


@pytest.fixture(params=["receipt", "reservation", "resumable"])
def mode(request):
    return request.param


def steps(*names, mode="receipt", then=lambda: None):
    """A body that takes these steps, each writing a row, and gives their results."""

    def body(op):
        results = [op.step(name, lambda name=name: write(name), mode=mode) for name in names]
        then()
        return results

    return body


def interrupted(body, **options):
    attempt = resumable(body, **options)
    with pytest.raises(TimeoutError):
        attempt()
    return attempt


def owners():
    return list(Entry.objects.order_by("pk").values_list("owner", flat=True))


def test_a_retry_skips_the_finished_steps(mode):
    attempt = interrupted(steps("a", "b", mode=mode, then=fail))
    first = Reservation.objects.interrupted().get()
    assert (first.failure, Reservation.objects.indeterminate().count()) == ("TimeoutError", 0)
    assert attempt(steps("a", "b", "c", mode=mode)) == attempt()
    assert (owners(), operation().command_id) == (["a", "b", "c"], first.command_id)
    assert [(each.view_name, each.mode, each.operation) for each in first.steps] == [
        (f"checkout/{name}", mode, first) for name in "abc"
    ]


def test_a_kill_interrupts_it_after_abandon_after():
    attempt = resumable(steps("a", "b"))
    start_process(lambda: attempt(steps("a", then=die))).join(PATIENCE)
    with pytest.raises(exceptions.InProgress):
        attempt()
    let_time_pass(minutes=6)
    assert (len(attempt()), owners()) == (2, ["a", "b"])


def test_of_several_retries_one_takes_it_over():
    def body(op):
        write("top")
        return steps("a", "b")(op)

    def retry():
        with suppress(exceptions.Retryable):
            return attempt(body)

    attempt = interrupted(steps("a", then=fail))
    assert {str(each) for each in at_once(*[retry] * 6)} - {"None"} == {str(attempt())}
    assert owners() == ["a", "top", "b"]


def test_only_a_record_claimed_as_resumable_is_taken_over():
    with pytest.raises(TimeoutError):
        once("checkout", key=lambda: "k", fingerprint=lambda: None, mode="reservation")(fail)()
    let_time_pass(minutes=6)
    with pytest.raises(exceptions.Indeterminate):
        resumable(steps("a"))()


def test_inside_a_step_notes_are_its_own_and_ids_the_operations(mode):
    def ids():
        return [current().key, current().command_id, current().downstream_key("pay")]

    def body(op):
        op.note(outer=1)
        assert op.step("a", lambda: op.note(inner=1) or ids(), mode=mode) == ids()
        return ids()[2]

    assert resumable(body)() == step("a").downstream_key("pay")
    assert (operation().notes, step("a").notes) == ({"outer": 1}, {"inner": 1})


def test_the_notes_of_earlier_attempts_are_kept():
    attempt = interrupted(lambda op: [op.note(first=1), fail()])
    attempt(lambda op: op.note(second=2))
    assert operation().notes == {"first": 1, "second": 2}


def test_the_notes_of_a_steps_earlier_attempts_are_kept():
    def noting(**facts):
        return lambda op: op.step("a", lambda: [op.note(**facts), fail()], mode="resumable")

    interrupted(noting(first=1))
    interrupted(noting(second=2))
    assert step("a").notes == {"first": 1, "second": 2}


def test_a_result_that_could_not_be_stored_is_not_given():
    attempt = resumable(steps("a"))
    with losing_the_result(), pytest.raises(exceptions.Unavailable):
        attempt(lambda op: steps("a")(op) and "lost")
    assert (attempt(), owners()) == ([Entry.objects.get().pk], ["a"])


def test_a_database_outage_as_a_step_begins_invites_a_retry(mode):
    def body(op):
        with connection.execute_wrapper(mock.Mock(side_effect=OperationalError)):
            steps("a", mode=mode)(op)

    with pytest.raises(exceptions.Unavailable):
        resumable(body)()


def test_a_step_is_tried_again_on_a_new_connection(mode, postgresql):
    def body(op):
        connection.connection.close()
        with pytest.raises(exceptions.Unavailable):
            steps("a", mode=mode)(op)
        return steps("a", mode=mode)(op)

    assert resumable(body)() == [Entry.objects.get().pk]


def test_a_database_outage_in_resume_is_not_taken_for_another_attempt():
    def fail_updates(execute, sql, *args):
        if sql.startswith("UPDATE"):
            raise OperationalError
        return execute(sql, *args)

    interrupted(steps("a", then=fail))
    with connection.execute_wrapper(fail_updates), pytest.raises(exceptions.Unavailable):
        reconciliation.resume(operation(), len, reached=["a"], note="By cron.")


# Rule 1: steps go by name, one at a time.


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (steps("a", "a"), "already run"),
        (lambda op: op.step("a", lambda: steps("b")(op), mode="resumable"), "inside or beside"),
        (transaction.atomic(steps("a")), "transaction is open"),
        (transaction.atomic("other")(steps("a")), "transaction is open"),
    ],
)
def test_a_misplaced_step(body, why):
    with pytest.raises(ImproperlyConfigured, match=why):
        resumable(body)()
    assert "b" not in owners()


@pytest.mark.parametrize("outer", ["receipt", "reservation"])
def test_a_step_outside_a_resumable_operation(outer):
    with pytest.raises(ImproperlyConfigured, match="outside a resumable"):
        once("f", key=lambda: 1, mode=outer)(lambda: steps("a")(current()))()


def test_a_step_after_its_attempt_has_ended():
    kept = []
    interrupted(lambda op: [kept.append(op), fail()])
    with pytest.raises(ImproperlyConfigured, match="outside a resumable"):
        steps("a")(kept[0])


def test_an_operation_cannot_end_beside_its_running_step(mode, row_locks):
    def body(op):
        threads.enter_context(stalled(lambda stall: op.step("a", stall, mode=mode)))

    with ExitStack() as threads, pytest.raises(ImproperlyConfigured, match="still running"):
        resumable(body)()
    assert operation().completed_at is None


def test_past_the_limit_on_steps():
    with mock.patch("django_idempotency._engine.steps.MAX_STEPS", 2):
        with pytest.raises(ValueError, match="may have 2 steps, and 'c'"):
            resumable(steps("a", "b", "c"))()
        assert len(resumable(steps("a", "b"))()) == 2


# Rule 2: an attempt must retrace the earlier ones.


def swallowing(body):
    def swallow(op):
        with suppress(Exception):
            body(op)

    return swallow


@pytest.mark.parametrize("body", [steps("renamed"), steps(), swallowing(steps("renamed"))])
def test_an_attempt_that_leaves_the_path_stops(mode, body, events):
    attempt = interrupted(steps("a", mode=mode, then=fail))
    for each in (body, steps("a", mode=mode)):
        with pytest.raises(exceptions.Indeterminate):
            attempt(each)
    stuck = Reservation.objects.indeterminate().get()
    assert ("'a'" in stuck.failure, owners()) == (True, ["a"])
    assert [event.mode for name, event in events if name == "became_indeterminate"] == ["resumable"]
    reconciliation.release(stuck, reached=["a"], note="The deploy removed it.")
    assert len(attempt(steps("b"))) == 1


@pytest.mark.parametrize("changed", ["receipt", "reservation"])
def test_an_unfinished_step_that_changes_its_mode_is_shown_to_a_person(changed):
    attempt = interrupted(lambda op: op.step("a", fail, mode="resumable"))
    with pytest.raises(exceptions.Indeterminate):
        attempt(steps("a", mode=changed))
    assert "'a'" in Reservation.objects.indeterminate().get().failure
    reconciliation.release(step("a"), note="It did not happen.")
    reconciliation.release(operation(), note="Go on.")
    assert attempt(steps("a", mode=changed)) == [Entry.objects.get().pk]


def test_a_receipt_step_that_rolled_back_need_not_be_retraced():
    attempt = interrupted(lambda op: op.step("a", lambda: [write(), fail()], mode="receipt"))
    attempt(steps("b"))
    assert owners() == ["b"]


# Rule 3: an exception is not a result.


def catching(mode, then):
    def body(op):
        with suppress(TimeoutError):
            op.step("a", fail, mode=mode)
        return then(op)

    return body


def test_after_a_step_raised_nothing_else_may_follow(mode):
    with pytest.raises(ImproperlyConfigured, match="since 'a' raised"):
        resumable(catching(mode, steps("b")))()
    assert owners() == []


def test_after_a_step_raised_a_return_is_a_failure(mode):
    with pytest.raises(RuntimeError, match="not a result"):
        resumable(catching(mode, steps()))()
    assert operation().completed_at is None


def test_a_step_that_raised_may_be_tried_again(mode):
    attempt = resumable(catching(mode, steps("a", "b", mode=mode)))
    if mode == "reservation":
        with pytest.raises(exceptions.Indeterminate):
            attempt()
    else:
        attempt()
    assert owners() == ([] if mode == "reservation" else ["a", "b"])


def test_a_receipt_step_whose_hook_raised_is_not_run_again():
    def body(op):
        with suppress(TimeoutError):
            op.step("a", lambda: [write("a"), transaction.on_commit(fail)], mode="receipt")
        return steps("a")(op)

    resumable(body)()
    assert (owners(), step("a").state) == (["a"], "hook_failed")


def as_bytes(param):
    if isinstance(param, str) and param.startswith("\\x"):
        return bytes.fromhex(param[2:])
    param = getattr(param, "obj", getattr(param, "adapted", param))  # The drivers wrap them.
    return bytes(param) if isinstance(param, bytes | memoryview) else None


def losing_the_result():
    def lose_result(execute, sql, params, *args):
        values = params.values() if isinstance(params, dict) else params
        if "response_body" in sql and b'"lost"' in map(as_bytes, values):
            raise OperationalError
        return execute(sql, params, *args)

    return connection.execute_wrapper(lose_result)


def test_nothing_follows_a_step_whose_result_was_not_stored(mode):
    def body(op):
        op.step("a", lambda: "lost", mode=mode)
        return steps("b")(op)

    with losing_the_result(), pytest.raises(exceptions.Unavailable):
        resumable(body)()
    assert owners() == []


# Rule 4: an attempt that was taken over changes nothing.


def assert_late(stale, result):
    assert isinstance(stale.exception(), exceptions.InProgress)
    assert resumable(None)() == result
    assert Reconciliation.objects.get().action == "late_result"


@pytest.mark.parametrize("ending", [steps(), steps("b"), lambda op: fail(), steps("c")])
def test_a_stale_attempt_neither_starts_a_step_nor_ends_the_operation(mode, ending):
    def stale(stall):
        return attempt(lambda op: [steps("a", mode=mode, then=stall)(op), ending(op)])

    attempt = resumable(steps("a", "b", mode=mode))
    with stalled(stale) as first:
        let_time_pass(minutes=6)
        result = attempt()
    assert_late(first, result)
    assert owners() == ["a", "b"]


def test_a_stale_attempt_leaves_a_running_successor_alone(mode):
    def stale(stall):
        return attempt(lambda op: [stall(), op.note(stale=1), steps("a", mode=mode)(op)])

    attempt = resumable(None)
    first = stalled(stale)
    future = first.__enter__()
    let_time_pass(minutes=6)
    with stalled(lambda stall: attempt(lambda op: stall())) as second:
        first.__exit__(None, None, None)
        assert (Reservation.objects.running().get().notes, owners()) == ({}, [])
    assert_late(future, second.result())


def stalling_in(mode, **options):
    return lambda stall: resumable(
        lambda op: op.step("a", lambda: [write("stale"), stall()], mode=mode, **options)
    )()


def test_a_stale_receipt_step_rolls_back(row_locks):
    with stalled(stalling_in("receipt")) as first:
        let_time_pass(minutes=6)
        result = resumable(steps("a"))()
    assert_late(first, result)
    assert owners() == ["a"]


def test_of_a_resumable_step_that_runs_twice_the_holders_result_counts():
    with stalled(stalling_in("resumable")) as first:
        let_time_pass(minutes=6)
        attempt = interrupted(steps("a", mode="resumable", then=fail))
    assert_late(first, attempt(steps("a")))
    assert attempt() == [Entry.objects.get(owner="a").pk]


@pytest.mark.parametrize(
    ("limit", "refusal"),
    [(None, exceptions.Indeterminate), (timedelta(hours=1), exceptions.InProgress)],
)
def test_nobody_passes_a_stale_reservation_step_but_it_may_complete(limit, refusal):
    attempt = resumable(steps("a", "b", mode="reservation"))
    with stalled(stalling_in("reservation", abandon_after=limit)) as first:
        let_time_pass(minutes=6)
        with pytest.raises(refusal):
            attempt()
    assert_late(first, attempt())
    assert owners() == ["stale", "b"]


def test_starting_a_step_renews_the_lease(mode, row_locks):
    def slow(stall):
        return attempt(lambda op: [let_time_pass(minutes=4), op.step("a", stall, mode=mode)])

    attempt = resumable(None)
    with stalled(slow) as first:
        let_time_pass(minutes=4)
        with pytest.raises(exceptions.InProgress):
            attempt()
    assert first.result() == attempt()


# Rule 5: an indeterminate reservation step blocks its operation.


@pytest.mark.parametrize("happened", [False, True])
@pytest.mark.parametrize("ending", [fail, die])
def test_an_indeterminate_step_blocks_until_it_is_settled(happened, ending):
    def first():
        with suppress(TimeoutError):
            attempt(lambda op: [steps("a")(op), op.step("mail", ending, mode="reservation")])

    attempt = resumable(steps("a", "mail", "z", mode="reservation"))
    start_process(first).join(PATIENCE)
    let_time_pass(minutes=6)
    stuck = Reservation.objects.indeterminate().get()
    with pytest.raises(exceptions.Indeterminate):
        attempt()
    assert (stuck.step_name, Reservation.objects.interrupted().count()) == ("mail", 0)
    if happened:
        reconciliation.complete(stuck, result="sent", note="It is in the log.")
    else:
        reconciliation.release(stuck, worker_stopped=True, note="It is not in the log.")
    assert Reservation.objects.interrupted().get() == operation()
    assert (attempt()[1] == "sent") == happened
    assert owners() == (["a", "z"] if happened else ["a", "mail", "z"])


@pytest.mark.parametrize("is_step", [False, True])
def test_a_worker_that_wakes_and_fails_after_its_record_was_read_is_not_released(is_step):
    def pay(stall):
        def late():
            return [stall(), write("paid"), fail()]

        if is_step:
            return resumable(lambda op: op.step("a", late, mode="reservation"))()
        return once("pay", key=lambda: 1, mode="reservation")(late)()

    with stalled(pay):
        let_time_pass(minutes=6)
        unpaid = Reservation.objects.indeterminate().get()
    with pytest.raises(reconciliation.StateChanged):
        reconciliation.release(unpaid, note="The provider had nothing when I looked.")
    assert Reservation.objects.indeterminate().get() == unpaid


# Rule 6: providers forget keys.


@pytest.mark.parametrize("charged", [False, True])
def test_past_resume_within_the_step_has_to_be_settled(charged):
    attempt = interrupted(lambda op: op.step("charge", fail, mode="resumable"))
    let_time_pass(minutes=40)
    with pytest.raises(TimeoutError):
        attempt()
    let_time_pass(minutes=20)
    with pytest.raises(exceptions.Indeterminate):
        attempt()
    assert Reservation.objects.indeterminate().get() == step("charge")
    with pytest.raises(reconciliation.StateChanged, match="Settle the step 'charge'"):
        reconciliation.release(operation(), note="Too soon.")
    if charged:
        reconciliation.complete(step("charge"), result="ch_1", note="The provider has it.")
    else:
        reconciliation.release(step("charge"), note="The provider does not have it.")
    let_time_pass(hours=4)
    assert (attempt(steps("charge", mode="resumable")) == ["ch_1"]) == charged


def test_resume_within_runs_out_between_the_read_and_the_takeover():
    def delay(execute, sql, *args):
        if sql.startswith("UPDATE") and not delayed:
            delayed.append(sql)
            let_time_pass(hours=13)
        return execute(sql, *args)

    attempt, delayed = interrupted(lambda op: fail()), []
    with connection.execute_wrapper(delay), pytest.raises(exceptions.Indeterminate):
        attempt()


# Rule 7: undone work is not success.


def test_a_step_that_returns_after_mark_no_effect(mode):
    attempt = resumable(lambda op: op.step("a", op.mark_no_effect, mode=mode))
    with pytest.raises(TransactionManagementError):
        attempt()
    attempt(steps("a", mode=mode))
    assert owners() == ["a"]


def test_a_step_that_returns_after_set_rollback():
    def dry_run():
        write()
        transaction.set_rollback(True)

    with pytest.raises(TransactionManagementError):
        resumable(lambda op: op.step("a", dry_run, mode="receipt"))()
    assert owners() == []


def test_mark_no_effect_frees_the_key_only_before_any_step():
    resumable(lambda op: op.mark_no_effect())()
    assert not Record.objects.exists()
    attempt = interrupted(lambda op: [steps("a")(op), op.mark_no_effect(), fail()])
    with pytest.raises(TimeoutError):
        attempt(lambda op: [op.mark_no_effect(), fail()])
    attempt(steps("a"))
    assert owners() == ["a"]


@pytest.mark.parametrize("in_step", [False, True])
def test_mark_no_effect_does_not_vouch_for_an_earlier_attempt(in_step):
    def charging(charge):
        return lambda op: op.step("charge", charge, mode="resumable") if in_step else charge()

    attempt = interrupted(charging(fail))
    interrupted(charging(lambda: [current().mark_no_effect(), fail()]))
    assert Reservation.objects.interrupted().count() == 1
    let_time_pass(hours=13)  # The provider forgets the key of a charge that it may have made.
    with pytest.raises(exceptions.Indeterminate):
        attempt()
    assert Reservation.objects.indeterminate().count() == 1


# Rule 8: steps belong to one command id.


def test_steps_expire_only_with_their_completed_operation(mode):
    attempt = interrupted(steps("a", mode=mode, then=fail), retention=timedelta(hours=1))
    let_time_pass(hours=2)
    assert maintenance.purge_expired().deleted == 0
    first = attempt(steps("a"))
    let_time_pass(hours=2)
    assert attempt(steps("a")) != first
    assert Record.objects.count() == 2
    let_time_pass(hours=2)
    assert (maintenance.purge_expired().deleted, Record.objects.count()) == (1, 0)


def test_steps_are_erased_only_with_their_completed_operation():
    attempt = interrupted(lambda op: op.step("a", fail, mode="reservation"))
    reconciliation.complete(step("a"), result="secret", note="Sent.")
    reconciliation.erase_response(Reconciliation.objects.get(), note="From its entry.")
    for record in (step("a"), operation()):
        with pytest.raises(reconciliation.StateChanged):
            reconciliation.erase_response(record, note="Asked.")
    assert attempt(steps("a")) == ["secret"]
    reconciliation.erase_response(operation(), note="Asked.")
    assert not Record.objects.exclude(response_body=None).exists()
    with pytest.raises(exceptions.ResultGone):
        attempt()


# What they cost.


def statements(attempt):
    with CaptureQueriesContext(connection) as queries:
        attempt()
    Record.objects.all().delete()
    return [query["sql"].split()[0] for query in queries]


def test_a_receipt_step_adds_two_statements_and_a_savepoint_to_its_own_transaction(postgresql):
    one, two = (statements(resumable(steps(*names))) for names in ("a", "ab"))
    added = ["SELECT", "BEGIN", "SAVEPOINT", "INSERT", "RELEASE", "WITH", "COMMIT"]
    assert two == [*one[:-1], *added, one[-1]]


def test_a_finished_step_costs_a_resume_one_query():
    def resuming(names):
        attempt = interrupted(steps(*names, then=fail))
        return statements(lambda: attempt(steps(*names)))

    assert len(resuming("abcdefghij")) - len(resuming("a")) == 9
