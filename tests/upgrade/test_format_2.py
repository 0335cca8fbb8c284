"""What the migrations do to the stored rows, and what they leave alone."""

from dataclasses import replace
from uuid import uuid4

import pytest
from django.db import connection
from django.db.migrations.exceptions import IrreversibleError

from django_idempotency import reconciliation
from django_idempotency.models import CommandReceipt, Reservation

from . import cases, tables
from .project import record_of
from .releases import FORMAT_1, V1_0, V1_1, V2_0, only
from .retries import assert_gets_its_due, assert_runs_anew
from .tables import APP, sql

pytestmark = pytest.mark.slow

PLAIN = {
    "fn_receipt": "receipt",
    "fn_reserved": "reservation",
    "fn_resuming": "resumable",
    "done": "completed",
}
SPELLINGS = {
    "mode": ("receipt", "reservation", "resumable"),
    "state": ("running", "indeterminate", "completed", "hook_failed"),
}


def matching(**conditions):
    found = (model.objects.filter(**conditions) for model in (Reservation, CommandReceipt))
    return {str(record.command_id) for records in found for record in records}


@only(FORMAT_1)
def test_each_mode_and_state_has_one_spelling(stored):
    rows = [row for case in stored for row in case.rows["record"]]
    for column, values in SPELLINGS.items():
        for value in values:
            spelt_so = [row for row in rows if PLAIN.get(row[column], row[column]) == value]
            assert matching(**{column: value}) == {row["command_id"] for row in spelt_so}, value
        assert {value for (value,) in sql(f"SELECT {column} FROM {APP}_record")} <= set(values)


def test_a_stranded_receipt_waits_to_be_reconciled(all_stored):
    stranded = [case for case in all_stored if case.state == "stranded"]
    listed = {str(record.command_id) for record in Reservation.objects.indeterminate()}
    assert stranded
    for case in stranded:
        assert case.command_id in listed, case
        assert_gets_its_due(case)
        reconciliation.release(record_of(case.command_id), worker_stopped=True, note="Undone.")
        assert_runs_anew(case)


@only(FORMAT_1)
def test_postgresql_rewrites_only_the_respelled_and_the_stranded(postgresql, release):
    def places():
        select = "SELECT command_id::text, pg_relation_filenode(tableoid), ctid::text, xmin::text"
        names = tables.raw_models(release.migration)
        return {(table, *row) for table in names for row in sql(f"{select} FROM {APP}_{table}")}

    stored = cases.read(release)
    with tables.left_by(release, stored):
        before = places()
    assert {(table, command_id) for table, command_id, *_ in before - places()} == {
        ("record", row["command_id"])
        for case in stored
        for row in case.rows["record"]
        if case.state == "stranded" or row["mode"] in PLAIN or row["state"] in PLAIN
    }


def copies(case, count):
    [row] = case.rows["record"]
    rows = [row | {"digest": uuid4(), "command_id": uuid4()} for _ in range(count)]
    return replace(case, rows={"record": rows, "reconciliation": []})


# Migration 0002 does copy a table of up to 10,000 rows, which takes a moment.
@pytest.mark.parametrize(
    ("old", "count"),
    [(V1_0, 10_001), (V1_1, 0)],
    ids=["1.0", "1.1"],
)
def test_mysql_and_mariadb_copy_no_table(old, count):
    if connection.vendor != "mysql":
        pytest.skip("needs MySQL or MariaDB")
    catalogue = "innodb_sys_tables" if connection.mysql_is_mariadb else "innodb_tables"
    tablespaces = (
        f"SELECT name, space FROM information_schema.{catalogue} "
        f"WHERE name LIKE '{connection.settings_dict['NAME']}/{APP}_rec%' ORDER BY name"
    )
    stored = cases.read(old)
    with tables.left_by(old, [*stored, copies(stored[0], count)]):
        before = sql(tablespaces)
    assert len(before) == 2
    assert sql(tablespaces) == before


def test_more_rows_than_a_batch_are_respelled():
    function = next(case for case in cases.read(V1_1) if case.target == "once-receipt")
    with tables.left_by(V1_1, [copies(function, 10_001)]):
        tables.migrate()
    assert CommandReceipt.objects.filter(mode="receipt", state="completed").count() == 10_001


def test_there_is_no_way_back():
    applied = "SELECT name FROM django_migrations ORDER BY id"
    # It starts from 2.0, because a later migration may well be reversible.
    with tables.left_by(V2_0, []):
        before = sql(applied)
        with pytest.raises(IrreversibleError):
            tables.migrate(V1_1.migration)
        assert sql(applied) == before
