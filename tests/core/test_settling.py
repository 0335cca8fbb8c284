"""The write that records how a handler ended outlives a transient error."""

from contextlib import contextmanager

import pytest
from django.db import OperationalError, ProgrammingError, connection, transaction
from rest_framework.response import Response

from django_idempotency import reconciliation
from django_idempotency.models import Reconciliation, Record, Reservation
from tests.support.api import create, let_time_pass, refusal, replayed, write_then
from tests.support.concurrency import in_thread


def no_effect(request):
    request.idempotency.mark_no_effect()
    return Response(status=400)


each_ending = pytest.mark.parametrize(
    ("ending", "states", "signals"),
    [
        (create, ["completed"], ["completed"]),
        (write_then(KeyError()), ["indeterminate"], ["became_indeterminate"]),
        (no_effect, [], []),
    ],
    ids=["success", "failure", "no_effect"],
)


def stored_states():
    return list(Record.objects.values_list("state", flat=True))


@contextmanager
def failing_writes(times=1, *, committed=False, error=OperationalError, meanwhile=lambda: None):
    """Fail the first changes to a record. Gives the list of those that were tried."""
    tried = []

    def fail(execute, sql, *args):
        if not (sql.lstrip().startswith(("UPDATE", "DELETE")) and "idempotency_record" in sql):
            return execute(sql, *args)
        tried.append(sql)
        if len(tried) > times:
            return execute(sql, *args)
        if committed:
            execute(sql, *args)
        in_thread(meanwhile).result()
        raise error

    with connection.execute_wrapper(fail):
        yield tried


def drop_connection():
    """From the server's side, as its idle time-out does."""

    def run(sql):
        with connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchone()

    if connection.vendor == "sqlite":
        pytest.skip("needs a server")
    elif connection.vendor == "postgresql":
        (session,) = run("SELECT pg_backend_pid()")
        in_thread(run, f"SELECT pg_terminate_backend({session}, 10000)").result()
    else:
        (session,) = run("SELECT CONNECTION_ID()")
        in_thread(run, f"KILL {session}").result()


@each_ending
@pytest.mark.parametrize("committed", [False, True], ids=["lost", "committed_unheard"])
def test_one_transient_error_changes_no_outcome(
    atomic_requests, serve, alice, events, ending, states, signals, committed
):
    serve(ending)
    with failing_writes(committed=committed):
        alice.post()
    assert (stored_states(), [name for name, _ in events]) == (states, signals)
    assert not Reconciliation.objects.exists()


@each_ending
def test_a_connection_closed_while_idle_changes_no_outcome(serve, alice, ending, states, signals):
    def act(request):
        try:
            return ending(request)
        finally:
            drop_connection()

    drop_connection()  # Skips on SQLite, which a handler cannot do.
    connection.close()
    serve(act)
    alice.post()
    assert stored_states() == states


def test_a_real_lock_time_out_is_outlived(postgresql, serve, alice):
    def unlock_after_an_error(execute, *args):
        try:
            return execute(*args)
        except OperationalError:
            timed_out.append(True)
            rival.rollback()
            raise

    def act(request):
        rival.set_autocommit(False)
        rival.cursor().execute("SELECT 1 FROM django_idempotency_record FOR UPDATE")
        connection.cursor().execute("SET lock_timeout = '10ms'")
        return create(request)

    rival, timed_out = connection.copy(), []
    serve(act)
    try:
        with connection.execute_wrapper(unlock_after_an_error):
            alice.post()
    finally:
        rival.close()
        connection.close()
    assert timed_out == [True]
    assert replayed(alice.post())


@pytest.mark.parametrize(("error", "tries"), [(OperationalError, 6), (ProgrammingError, 2)])
def test_the_tries_are_bounded(serve, alice, error, tries):
    serve()
    with failing_writes(100, error=error) as tried:
        assert alice.post().status_code == 201
    assert len(tried) == tries  # Half to complete it, and half to mark it indeterminate.
    assert refusal(alice.post()) == (503, "in_progress")


def test_an_operator_who_settles_it_between_tries_is_not_taken_for_the_first(serve, alice, events):
    def settle():
        let_time_pass(minutes=6)
        reconciliation.complete(Reservation.objects.get(), status=202, note="paid")

    serve()
    with failing_writes(meanwhile=settle):
        alice.post()
    assert [name for name, _ in events] == ["reconciled"]
    assert Reconciliation.objects.get(action="late_result").response_status == 201
    assert alice.post().status_code == 202


def test_a_note_outlives_a_transient_error(serve, alice):
    def act(request):
        request.idempotency.note(reference="pay_77")
        return Response(Record.objects.get().notes)

    serve(act)
    with failing_writes():
        assert alice.post().json() == {"reference": "pay_77"}


def test_a_failed_hook_is_recorded_despite_a_transient_error(serve, alice):
    def hook():
        failing.__enter__()
        raise KeyError

    failing = failing_writes()
    serve(lambda request: Response(transaction.on_commit(hook)), mode="receipt")
    alice.post()
    failing.__exit__(None, None, None)
    assert stored_states() == ["hook_failed"]


def test_a_claim_that_committed_unheard_is_taken_back_despite_another_error(
    postgresql, serve, alice
):
    def unheard(execute, sql, *args):
        result = execute(sql, *args)
        if "INSERT" in sql:
            raise OperationalError
        return result

    serve()
    with connection.execute_wrapper(unheard), failing_writes():
        assert refusal(alice.post()) == (503, "unavailable")
    assert alice.post().status_code == 201
