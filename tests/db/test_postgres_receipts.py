"""What is particular to a receipt on PostgreSQL."""

import re
from contextlib import closing, contextmanager
from datetime import timedelta
from unittest.mock import patch

import pytest
from django.db import connection, transaction
from django.db.backends.postgresql.psycopg_any import IsolationLevel, is_psycopg3
from django.db.transaction import TransactionManagementError

from django_idempotency import exceptions, once, reconciliation
from django_idempotency.models import Record, Reservation
from tests.app.models import Entry
from tests.support.api import let_time_pass, refusal, replayed
from tests.support.concurrency import PATIENCE, die, held_in_handler, in_thread, start_process
from tests.support.servers import wait_until

pytestmark = pytest.mark.usefixtures("postgresql")
TABLE = Record._meta.db_table


@pytest.fixture
def policy(policy):
    return policy.replace(mode="receipt")


def sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


def receipt(function, **options):
    return once("job", key=lambda: "k", mode="receipt", **options)(function)


def add_entry():
    return Entry.objects.create().pk


@contextmanager
def connected_with(**options):
    connection.close()
    with patch.dict(connection.settings_dict, OPTIONS=options), closing(connection):
        yield


def rewriting(pattern, replacement):
    return connection.execute_wrapper(
        lambda execute, sql, *args: execute(re.sub(pattern, replacement, sql), *args)
    )


def test_completing_a_permanent_receipt_touches_no_index(atomic_requests, serve, alice):
    def counts():
        return sql(
            "SELECT n_tup_upd, n_tup_hot_upd FROM pg_stat_xact_user_tables "
            f"WHERE relname = '{TABLE}'"
        )[0]

    sql(f"TRUNCATE {TABLE}")
    serve(retention=None)
    with transaction.atomic():
        before = counts()
        assert alice.post().status_code == 201
        assert counts() == (before[0] + 1, before[1] + 1)


def test_its_times_are_those_of_the_start_and_the_end():
    during = []
    receipt(lambda: during.extend(*sql("SELECT clock_timestamp()")), retention=timedelta(1))()
    record = Record.objects.get()
    assert record.created_at < during[0] < record.completed_at
    assert record.expires_at - record.completed_at == timedelta(1)


def test_the_read_sees_a_commit_made_just_before_the_lock_was_won(serve, alice):
    def duplicate():
        # Waiting for the lock holds open the instant between a query's start and its lock.
        with rewriting(
            r"pg_try_(advisory_xact_lock\(.*?::regclass::bigint\))", r"(pg_\1 IS NOT NULL)"
        ):
            return alice.post()

    handler = serve()
    with held_in_handler(handler, alice.post):
        second = in_thread(duplicate)
        wait_until(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"), "the duplicate")
    assert (replayed(second.result(PATIENCE)), handler.runs) == (True, 1)


@pytest.mark.parametrize("modes", [("receipt", "reservation"), ("reservation", "receipt")])
def test_the_modes_keep_each_other_out(modes):
    def first():
        with pytest.raises(exceptions.InProgress):
            in_thread(second).result(PATIENCE)
        return add_entry()

    second = once("job", key=lambda: "k", mode=modes[1])(add_entry)
    assert once("job", key=lambda: "k", mode=modes[0])(first)() == second()


def test_an_expired_key_has_one_successor(atomic_requests, serve, alice):
    handler = serve()
    alice.post()
    let_time_pass(days=2)
    with held_in_handler(handler, alice.post) as successor:
        assert refusal(alice.post())[1] == "in_progress"
    assert (alice.post().content, handler.runs) == (successor.result().content, 2)


@pytest.mark.parametrize("expired", [False, True])
def test_a_function_that_calls_itself_is_refused(expired):
    runs = []

    def recurse():
        runs.append(add_entry())
        with pytest.raises(exceptions.InProgress):
            receipt(recurse)()

    if expired:
        receipt(lambda: None, retention=timedelta(1))()
        let_time_pass(days=2)
    receipt(recurse)()
    assert runs == [Entry.objects.get().pk]


def test_a_commit_hook_that_calls_it_again_gets_the_result():
    def work():
        transaction.on_commit(lambda: results.append(receipt(work)()))
        return add_entry()

    results = []
    assert [receipt(work)()] == results


def test_in_a_callers_transaction_the_key_is_held_until_that_ends():
    job = receipt(add_entry)
    with transaction.atomic():
        with pytest.raises(ZeroDivisionError):
            receipt(lambda: add_entry() / 0)()
        assert job() == job()
        with pytest.raises(exceptions.InProgress):
            in_thread(job).result(PATIENCE)
        transaction.set_rollback(True)
    assert in_thread(job).result(PATIENCE) == job() == Entry.objects.get().pk


@pytest.mark.parametrize("set_by", ["settings", "sql"])
def test_an_old_snapshot_does_not_start_the_work_again(set_by):
    options = {"isolation_level": IsolationLevel.REPEATABLE_READ} if set_by == "settings" else {}
    with connected_with(**options), pytest.raises(exceptions.Unavailable), transaction.atomic():
        if set_by == "sql":
            sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        assert not Entry.objects.exists()
        in_thread(receipt(add_entry)).result(PATIENCE)
        receipt(pytest.fail)()
    assert Entry.objects.count() == 1


@pytest.mark.skipif(not is_psycopg3, reason="psycopg2 binds in the client")
def test_binding_on_the_server_with_prepared_statements():
    with connected_with(server_side_binding=True, prepare_threshold=0):
        assert receipt(add_entry)() == receipt(add_entry)() == Entry.objects.get().pk


def test_a_wrapper_may_put_a_statement_first_and_skip_its_result():
    def with_context(execute, sql, params, many, context):
        result = execute(f"SELECT set_config('app.user', 'x', true); {sql}", params, many, context)
        while is_psycopg3 and context["cursor"].nextset():
            pass
        return result

    with connection.execute_wrapper(with_context):
        assert receipt(add_entry)() == receipt(add_entry)() == Entry.objects.get().pk


def test_writes_lost_to_a_raw_rollback_are_no_success():
    with pytest.raises(TransactionManagementError):
        receipt(lambda: [add_entry(), sql("ROLLBACK")])()
    assert (Record.objects.count(), Entry.objects.count()) == (0, 0)


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (add_entry, TransactionManagementError),
        (lambda: [add_entry(), sql("ROLLBACK")], TransactionManagementError),
        (lambda: 1 / 0, ZeroDivisionError),
    ],
    ids=["success", "lost_write", "failure"],
)
def test_a_raw_commit_blocks_the_key(ending, error):
    with pytest.raises(error):
        receipt(lambda: [add_entry(), sql("COMMIT"), ending()])()
    # psycopg2 begins no second transaction, so there a later write commits too.
    assert (committed := Entry.objects.count()) >= 1
    with pytest.raises(exceptions.Indeterminate):
        receipt(add_entry)()
    assert (Reservation.objects.indeterminate().count(), Entry.objects.count()) == (1, committed)


def test_a_raw_commit_lets_no_duplicate_in():
    def overtaken():
        sql("COMMIT")
        with pytest.raises(exceptions.InProgress):
            in_thread(receipt(add_entry)).result(PATIENCE)

    with pytest.raises(TransactionManagementError):
        receipt(overtaken)()
    assert not Entry.objects.exists()


def test_a_kill_after_a_raw_commit_blocks_the_key_until_it_is_reconciled():
    start_process(receipt(lambda: [add_entry(), sql("COMMIT"), die()])).join(PATIENCE)
    with pytest.raises(exceptions.InProgress):
        receipt(add_entry)()
    let_time_pass(minutes=6)
    with pytest.raises(exceptions.Indeterminate):
        receipt(add_entry)()
    reconciliation.complete(Reservation.objects.indeterminate().get(), result=7, note="Done.")
    assert (receipt(add_entry)(), Entry.objects.count()) == (7, 1)


def test_the_record_is_never_written_to_another_tenants_table():
    def switch_tenant():
        sql(f"CREATE SCHEMA tenant CREATE TABLE {TABLE} (LIKE public.{TABLE} INCLUDING ALL)")
        sql("SET LOCAL search_path = tenant, public")
        return add_entry()

    with pytest.raises(TransactionManagementError):
        receipt(switch_tenant)()
    assert not Entry.objects.exists()
