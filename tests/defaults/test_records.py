"""Records last long enough, come in any number, and are ordinary rows."""

import logging
import tracemalloc
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from itertools import count

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from django.core.management import call_command
from django.db import connection, connections, transaction
from model_bakery import baker

from django_idempotency import current, exceptions, once, presets, reconciliation, signals
from django_idempotency.models import CommandReceipt, Reconciliation, Record, Reservation
from tests.app.models import Entry
from tests.support.api import create, let_time_pass, replayed
from tests.support.checkout import fail, resumable, write
from tests.support.concurrency import PATIENCE, in_thread


def charge(request):
    request.idempotency.downstream_key("charge")
    return create(request)


def charge_after_the_commit(request):
    transaction.on_commit(lambda: request.idempotency.downstream_key("charge"))
    return create(request)


@pytest.mark.parametrize(
    ("act", "fields", "days"),
    [
        (charge, {}, 45),
        (charge_after_the_commit, {}, 45),
        (create, {}, 1),
        (charge, {"retention": timedelta(hours=24)}, 1),
    ],
    ids=["downstream_key", "in_a_hook", "none", "chosen"],
)
def test_a_record_outlasts_its_downstream_key(mode, serve, alice, act, fields, days):
    serve(act, **fields)
    alice.post()
    let_time_pass(days=days, minutes=-1)
    assert replayed(alice.post())
    let_time_pass(minutes=2)
    assert not replayed(alice.post())


def test_also_if_it_was_completed_by_hand(serve, alice):
    serve(lambda request: [charge(request), fail()])
    alice.post()
    reconciliation.complete(Reservation.objects.get(), status=201, note="Paid.")
    let_time_pass(days=44)
    assert replayed(alice.post())


def test_equal_arguments_are_one_call(mode):
    @once("pay", key=lambda amount, due: "k", mode=mode)
    def pay(amount, due):
        return write(), current().downstream_key("bank")

    due = datetime(2030, 1, 2, 12, tzinfo=UTC)
    elsewhere = due.astimezone(timezone(timedelta(hours=-3)))
    assert pay(Decimal("10.00"), {"at": elsewhere}) == pay(Decimal("10"), {"at": due})
    with pytest.raises(exceptions.Conflict):
        pay(Decimal("10.01"), {"at": due})


# A task's time limit


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
def test_a_time_limit_at_any_statement_propagates_and_blocks_no_key(mode, after):
    def strike(execute, sql, *args):
        is_due = "idempotency_record" in sql and next(statements) == number
        result = execute(sql, *args) if after or not is_due else None
        if is_due:
            struck.append(sql)
            raise SoftTimeLimitExceeded
        return result

    job = once("job", key=str, mode=mode)(lambda number: write(str(number)))
    for number in count():
        statements, struck = count(), []
        try:
            with connection.execute_wrapper(strike):
                job(number)
        except SoftTimeLimitExceeded:
            assert job(number) == Entry.objects.get(owner=str(number)).pk
        else:
            assert number >= 2 and not struck
            break


@pytest.mark.parametrize("where", ["receiver", "log"])
def test_a_time_limit_in_a_signal_propagates(mode, caplog, where):
    def strike(*args, **kwargs):
        raise SoftTimeLimitExceeded

    job, logger = (
        once("job", key=lambda: 1, mode=mode)(write),
        logging.getLogger("django_idempotency"),
    )
    caplog.set_level(logging.DEBUG, logger.name)
    signals.completed.connect(strike) if where == "receiver" else logger.addFilter(strike)
    try:
        with pytest.raises(SoftTimeLimitExceeded):
            job()
    finally:
        signals.completed.disconnect(strike)
        logger.removeFilter(strike)
    assert job() == Entry.objects.get().pk


# Batches


@once("credit", key=lambda number: number, mode="receipt")
def credit(number):
    return "x" * 1000


def test_a_duplicate_does_not_wait_for_a_batch(row_locks):
    with transaction.atomic():
        credit(1)
        with pytest.raises(exceptions.InProgress):
            in_thread(credit, 1).result(PATIENCE)
        assert in_thread(credit, 2).result(PATIENCE) == credit(1)


def test_a_batch_keeps_no_results_and_no_locks(postgresql, events):
    def locks():
        with connection.cursor() as cursor:
            cursor.execute("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()")
            return cursor.fetchone()[0]

    large = once("large", key=str, mode="receipt")(lambda number: "x" * 100_000)
    with transaction.atomic():
        transaction.on_commit(list)
        large(0), large(0)
        held = locks()
        tracemalloc.start()
        try:
            for number in [*range(1, 21)] * 2:
                large(number)
            kept, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert (locks(), kept < 500_000) == (held, True)


@pytest.mark.slow
def test_more_receipts_in_one_transaction_than_the_server_has_locks(postgresql):
    def cost(numbers):
        """Statements, and the locks that are then held."""
        statements = count()
        with connection.execute_wrapper(lambda run, *args: (next(statements), run(*args))[1]):
            for number in numbers:
                credit(number)
        with connection.cursor() as cursor:
            cursor.execute("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()")
            return next(statements), cursor.fetchone()[0]

    with transaction.atomic():
        credit(0), credit(0)  # From here on it holds its locks on the table and its indexes.
        first, replays = cost(range(1, 1001)), cost(range(1000))
        cost(range(1001, 15_000))
        assert (cost(range(15_000, 16_000)), cost(range(1000))) == (first, replays)
        assert connection.run_on_commit == []
        with pytest.raises(exceptions.InProgress):
            in_thread(credit, 15_999).result(PATIENCE)
        transaction.set_rollback(True)


# Django's own tools


def test_dumpdata_loaddata_and_save(serve, alice, tmp_path):
    serve(policy=presets.RECEIPT)
    first = alice.post()
    attempt = resumable(lambda op: [op.step("a", write, mode="receipt"), fail()])
    with pytest.raises(TimeoutError):
        attempt()
    reconciliation.erase_user(0, note="Nobody.")
    fixture = str(tmp_path / "dump.json")
    call_command("dumpdata", "django_idempotency", output=fixture, verbosity=0)
    for model in (Record, Reconciliation):
        model.objects.all().delete()
    call_command("loaddata", fixture, verbosity=0)
    for row in (
        *CommandReceipt.objects.all(),
        *Reservation.objects.all(),
        *Reconciliation.objects.all(),
    ):
        row.save()
    assert (alice.post().content, Reconciliation.objects.count()) == (first.content, 1)
    let_time_pass(seconds=1)
    attempt(lambda op: op.step("a", write, mode="receipt"))
    assert Entry.objects.count() == 2


@pytest.mark.parametrize("model", [Record, Reservation, CommandReceipt, Reconciliation])
def test_a_factory_makes_one(model):
    row = baker.make(model)
    assert model._base_manager.get(pk=row.pk).created_at


@pytest.mark.parametrize("schema_of_other", [None, "public"])
def test_tenants_that_share_a_second_database(mode, settings, monkeypatch, schema_of_other):
    def as_tenant(name):
        monkeypatch.setattr(connections["default"], "schema_name", name, raising=False)
        return pay

    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    if schema_of_other:
        monkeypatch.setattr(connections["other"], "schema_name", schema_of_other, raising=False)
    pay = once("pay", key=str, mode=mode, using="other")(lambda invoice: connection.schema_name)
    assert as_tenant("a")(1) == "a"
    with pytest.raises(exceptions.Conflict, match="tenant"):
        as_tenant("b")(1)
    assert (as_tenant("b").record(1), as_tenant("a").record(1).key) == (None, "1")
