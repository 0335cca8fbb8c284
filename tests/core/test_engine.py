"""The core alone, driven by a few lines of work and no request."""

import ast
from datetime import timedelta

import pytest
from django.db import OperationalError, transaction

from django_idempotency._core.work import Ending
from tests.app.models import Entry
from tests.support.api import let_time_pass
from tests.support.concurrency import in_thread
from tests.support.servers import ROOT
from tests.support.work import FakeWork, attempt


def test_work_runs_once_and_its_result_is_stored(mode):
    assert attempt(mode) == "ran"
    assert attempt(mode) == b"%d" % Entry.objects.get().pk
    assert attempt(mode, fingerprint="other") == "conflict"


def test_an_expired_key_is_a_new_operation(mode):
    attempt(mode, retention=timedelta(hours=1))
    let_time_pass(hours=2)
    assert (attempt(mode), Entry.objects.count()) == ("ran", 2)


def test_a_raised_failure(mode):
    with pytest.raises(KeyError):
        attempt(mode, FakeWork(KeyError()))
    assert attempt(mode) == {"receipt": "ran", "reservation": "indeterminate"}[mode]
    assert Entry.objects.count() == 1


def test_a_returned_failure(mode):
    assert attempt(mode, FakeWork(Ending.FAILURE)) == "ran"
    assert attempt(mode) == {"receipt": "ran", "reservation": "indeterminate"}[mode]
    assert Entry.objects.count() == 1


@pytest.mark.parametrize("commit", [False, True])
def test_a_client_error(mode, commit):
    attempt(mode, FakeWork(Ending.CLIENT_ERROR), commit_client_errors=commit)
    assert (attempt(mode) == "ran") == (mode == "receipt" and not commit)
    assert Entry.objects.count() == 1


def test_a_transient_error_in_a_receipt_invites_a_retry():
    assert attempt("receipt", FakeWork(OperationalError())) == "unavailable"
    assert (attempt("receipt"), Entry.objects.count()) == ("ran", 1)


def test_a_duplicate_of_running_work_is_turned_away(mode, row_locks):
    def duplicate():
        answers.append(in_thread(attempt, mode).result())
        return Ending.SUCCESS

    answers = []
    assert (attempt(mode, FakeWork(duplicate)), answers) == ("ran", ["in_progress"])


def test_a_receipt_stands_or_falls_with_its_callers_transaction():
    with transaction.atomic():
        attempt("receipt")
        transaction.set_rollback(True)
    assert (attempt("receipt"), Entry.objects.count()) == ("ran", 1)


def test_a_replay_is_authorised_by_the_work(mode):
    class Forbidden(FakeWork):
        def authorise(self, row):
            raise PermissionError

    attempt(mode)
    with pytest.raises(PermissionError):
        attempt(mode, Forbidden())


@pytest.mark.any_database
def test_it_imports_no_web_part_of_django():
    """import-linter sees Django as one module, so it cannot hold this."""
    imported = {
        node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
        for folder in ("_core", "_db")
        for path in (ROOT / "django_idempotency" / folder).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    web = ("django.http", "django.views", "django.urls", "django.core.handlers", "django.template")
    assert "django.db" in imported
    assert [name for name in imported if str(name).startswith(web)] == []
