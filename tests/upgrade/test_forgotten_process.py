"""A process that nobody stopped for the upgrade repeats no effect, and gives no wrong answer."""

from contextlib import ExitStack
from dataclasses import replace
from uuid import uuid4

import pytest
from django.db import connection

from tests.support.servers import IN_CI

from . import cases, project, tables
from .releases import FORMAT_1, V2_0, NoHistory, only, process_of

pytestmark = pytest.mark.slow


@pytest.fixture
def call(release):
    with ExitStack() as stack:
        try:
            in_release = stack.enter_context(process_of(release, connection.settings_dict))
        except NoHistory as missing:
            (pytest.fail if IN_CI else pytest.skip)(str(missing))
        yield lambda name, *arguments: in_release(f"tests.upgrade.forgotten:{name}", *arguments)


# No migration has yet shut out a process of 2.0.
@only(FORMAT_1)
def test_it_fails_runs_no_handler_and_changes_no_row(release, alice, call):
    stored = cases.read(release)
    with tables.left_by(release, stored):
        assert call("read_rows") > len(stored)
        assert call("send_all", stored[:1])  # Until the migration, it works.
    migrated = tables.contents()

    assert call("send_all", stored) == []
    assert call("send_all", [replace(case, key=str(uuid4())) for case in stored]) == []
    assert call("operate") == []
    assert tables.contents() == migrated


@only([V2_0])
def test_it_cannot_replay_a_response_past_the_middleware_that_masks_it(release, alice, call):
    case = cases.Case("receipt", key=str(uuid4()))
    assert project.send(case).outcome == "ran"
    before = tables.contents()
    assert call("answers_to", [case]) == [None]
    assert tables.contents() == before
