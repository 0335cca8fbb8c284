import json
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import connection

from django_idempotency import maintenance, reconciliation
from django_idempotency.models import Record, Reservation
from tests.support.api import let_time_pass
from tests.support.concurrency import at_once, killed_in_handler


def run(*arguments, output=None):
    output = output or StringIO()
    call_command(*arguments, stdout=output, stderr=output)
    return output.getvalue()


@pytest.fixture
def seven_expired(serve, alice, make_stuck):
    make_stuck("stuck")
    for number in range(7):
        serve(mode=("receipt", "reservation")[number % 2])
        alice.post(key=f"old-{number}")
    Record.objects.filter(key="old-0").update(state="hook_failed")
    serve(retention=None)
    alice.post(key="for-ever")
    let_time_pass(days=2)
    serve()
    alice.post(key="fresh")


def keys():
    return set(Record.objects.values_list("key", flat=True))


def test_the_purge_deletes_expired_records_and_nothing_else(seven_expired):
    assert "Would delete 7 expired" in run("purge_expired", "--dry-run")
    assert len(keys()) == 10
    assert run("purge_expired", "--batch-size=2").splitlines() == [
        "Deleted 7 expired record(s).",
        "1 indeterminate reservation(s) wait to be reconciled.",
    ]
    assert keys() == {"stuck", "for-ever", "fresh"}


def test_the_purge_shows_progress_on_a_terminal(seven_expired):
    terminal = type("Terminal", (StringIO,), {"isatty": lambda self: True})()
    output = run("purge_expired", "--batch-size=3", output=terminal)
    assert output.startswith("Deleted 3...\rDeleted 6...\rDeleted 7...\r")


def test_the_purge_tests_expiry_again_as_it_deletes(seven_expired):
    def renew_first(execute, sql, params, *args):
        if sql.startswith("DELETE"):
            execute("UPDATE django_idempotency_record SET expiry = NULL", None, *args)
        return execute(sql, params, *args)

    with connection.execute_wrapper(renew_first):
        assert maintenance.purge_expired().deleted == 0
    assert len(keys()) == 10


def test_two_purges_share_the_work(seven_expired):
    results = at_once(*[lambda: maintenance.purge_expired(batch_size=1)] * 2)
    assert sum(result.deleted for result in results) == 7


def test_the_commands_cover_every_database(make_stuck, serve, alice, settings):
    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    for alias in settings.IDEMPOTENCY_DATABASES:
        make_stuck(using=alias)
        alice.post(key="old")
        let_time_pass(alias, days=2)
    assert json.loads(run("idempotency_status", "--json"))["indeterminate"] == 2
    assert "2 indeterminate" in run("reconcile_reservations", "--dry-run")
    assert "1 indeterminate" in run("reconcile_reservations", "--dry-run", "--database=other")
    assert "Would delete 2" in run("purge_expired", "--dry-run")
    assert "Deleted 1" in run("purge_expired", "--database=other")
    assert "old" in keys()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["purge_expired", "--batch-size=0"], "from 1 to 10000"),
        (["purge_expired", "--database=replica"], "not in IDEMPOTENCY_DATABASES"),
        (["reconcile_reservations", "--database=nowhere"], "not in IDEMPOTENCY_DATABASES"),
        (["reconcile_reservations"], "Set IDEMPOTENCY_RECONCILER"),
        (["idempotency_status", "--fail-if-older-than=nan"], "zero or more minutes"),
    ],
)
def test_bad_arguments_are_explained(settings, arguments, cause):
    settings.IDEMPOTENCY_RECONCILER = None
    with pytest.raises(CommandError, match=cause):
        run(*arguments)


def reconcile_by_key(reservation):
    if reservation.key == "raises":
        raise ConnectionError("https://provider.example/?api_key=" + reservation.actor)
    if reservation.key == "paid":
        reconciliation.complete(reservation, status=201, note="paid")
    elif reservation.key != "unknown":
        reconciliation.release(reservation, note="not paid")


def test_one_reconciler_error_stops_nothing_else(make_stuck, serve, alice, settings):
    settings.IDEMPOTENCY_RECONCILER = f"{__name__}.reconcile_by_key"
    for key in ("raises", "paid", "unpaid", "unknown"):
        make_stuck(key)
    killed_in_handler(serve(), lambda: alice.post(key="abandoned"))
    let_time_pass(minutes=6)
    assert "5 indeterminate" in run("reconcile_reservations", "--dry-run")
    assert Reservation.objects.indeterminate().count() == 5
    output = StringIO()
    with pytest.raises(CommandError, match="raised for 1"):
        run("reconcile_reservations", output=output)
    assert output.getvalue().endswith("1 released, 1 completed, 1 left, 1 skipped, 1 failed.\n")
    assert "ConnectionError for" in output.getvalue()
    assert "api_key=alice" not in output.getvalue()
    waiting = set(Reservation.objects.indeterminate().values_list("key", flat=True))
    assert waiting == {"raises", "unknown", "abandoned"}


def test_status_counts_what_no_signal_tells(make_stuck, serve, alice):
    quiet = {
        "running": 0,
        "indeterminate": 0,
        "abandoned": 0,
        "interrupted": 0,
        "late_results": 0,
        "overdue_calls": 0,
        "slow_calls": 0,
        "held_calls": 0,
        "failing_calls": 0,
        "given_up_calls": 0,
        "oldest_age_seconds": None,
    }
    assert json.loads(run("idempotency_status", "--json", "--fail-if-older-than=0")) == quiet
    killed_in_handler(serve(), lambda: alice.post(key="abandoned"))
    let_time_pass(hours=2)
    killed_in_handler(serve(), lambda: alice.post(key="running"))
    make_stuck()
    status = json.loads(run("idempotency_status", "--json", "--fail-if-older-than=180"))
    status["oldest_age_seconds"] //= 3600
    counts = {"running": 1, "indeterminate": 1, "abandoned": 1, "oldest_age_seconds": 2}
    assert status == quiet | counts
    assert "abandoned: 1\n" in run("idempotency_status")
    with pytest.raises(CommandError, match="has waited 12"):
        run("idempotency_status", "--fail-if-older-than=60")
