"""A process that nobody stopped for the upgrade repeats no effect, and gives no wrong answer."""

from contextlib import ExitStack
from dataclasses import replace
from uuid import uuid4

import pytest
from django.db import connection

from tests.support.servers import IN_CI

from . import cases, tables
from .releases import FORMAT_1, NoHistory, only, process_of

pytestmark = pytest.mark.slow


@pytest.fixture
def call(release):
    with ExitStack() as stack:
        try:
            in_release = stack.enter_context(process_of(release, connection.settings_dict))
        except NoHistory as missing:
            (pytest.fail if IN_CI else pytest.skip)(str(missing))
        yield lambda name, *arguments: in_release(f"tests.upgrade.forgotten:{name}", *arguments)


def test_it_fails_runs_no_handler_and_changes_no_row(release, alice, call):
    stored = cases.read(release)
    with tables.left_by(release, stored):
        assert call("send_all", stored[:1])  # Until the migration, it works.
    migrated = tables.contents()

    assert call("send_all", stored) == []
    assert call("send_all", [replace(case, key=str(uuid4())) for case in stored]) == []
    assert not call("has_a_working_worker")
    assert tables.contents() == migrated


# Version 2.0 can still purge, erase, and decide about a row that it read before the migration.
@only(FORMAT_1)
def test_its_operator_changes_no_row(release, alice, call):
    stored = cases.read(release)
    with tables.left_by(release, stored):
        assert call("read_rows") > len(stored)
    migrated = tables.contents()

    assert call("operate") == []
    assert tables.contents() == migrated
