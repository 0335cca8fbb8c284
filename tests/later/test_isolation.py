"""One call cannot harm another."""

import subprocess
import sys
from contextvars import ContextVar
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction
from django.utils import timezone, translation

from django_idempotency._engine.transactions import aliases_left_open
from django_idempotency.exceptions import GiveUp
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall
from tests.app.models import Entry
from tests.support.servers import ROOT

from .functions import receipt, reservation, the_call, two

tenant = ContextVar("tenant", default=None)


def test_each_call_starts_clean(function, body, settings):
    seen = []

    def act():
        seen.append(
            [translation.get_language(), timezone.get_current_timezone_name(), tenant.get()]
        )
        translation.activate("de")
        timezone.activate("Asia/Tokyo")
        tenant.set("acme")

    body.act = act
    function.later("first")
    function.later("second")
    with translation.override("fr"):
        run_due()
        assert translation.get_language() == "fr"
    assert seen == [[settings.LANGUAGE_CODE, settings.TIME_ZONE, None]] * 2


def test_failed_calls_that_are_due_again_hold_up_no_other(body):
    def act():
        if len(body.runs) == 25:
            QueuedCall.objects.filter(attempts=1).update(due_at=timezone.now() - timedelta(days=1))
        raise TimeoutError

    body.act = act
    for key in range(50):
        receipt.later(key)
    assert run_due() == 50
    assert set(QueuedCall.objects.values_list("attempts", flat=True)) == {1}


@pytest.fixture(params=["BEGIN", "autocommit off"])
def leave_open(request):
    def on(alias):
        if request.param == "autocommit off":
            transaction.set_autocommit(False, alias)
        else:
            connections[alias].cursor().execute("BEGIN")

    yield on
    connections.close_all()


@pytest.mark.parametrize("alias", ["default", "other"])
def test_a_transaction_that_a_call_leaves_open_fails_only_that_call(
    mode, function, body, leave_open, alias
):
    if mode == "receipt" and alias == "default":
        pytest.skip("A receipt's own transaction is open there already.")

    def act():
        if body.runs[-1] == (("careless",), {}):
            leave_open(alias)
            Entry.objects.using(alias).create()

    body.act = act
    function.later("careless")
    run_due()
    reservation.later("mail")
    run_due()
    connections.close_all()
    assert the_call().key == "careless"
    assert the_call().failure.endswith("TransactionManagementError")
    assert reservation.record("mail").state == "completed"
    assert not Entry.objects.using(alias).exists()


def test_a_calls_own_exception_is_not_hidden_by_the_transaction_that_it_left(body, leave_open):
    def act():
        leave_open("other")
        raise GiveUp

    body.act = act
    reservation.later("k")
    run_due()
    assert QueuedCall.objects.given_up().get().failure.endswith("GiveUp")
    assert aliases_left_open() == []


def test_no_key_is_claimed_inside_such_a_transaction(body, leave_open):
    leave_open("default")
    with pytest.raises(ImproperlyConfigured, match="the key must commit first"):
        reservation("mail")
    assert body.runs == []


def test_a_module_that_fails_to_import_says_so(tmp_path, monkeypatch, caplog):
    (tmp_path / "broken_billing.py").write_text("import a_package_that_is_not_installed")
    monkeypatch.syspath_prepend(tmp_path)
    receipt.later("k")
    QueuedCall.objects.update(name="billing.charge", module="broken_billing")
    run_due()
    assert "broken_billing, raised" in the_call().failure
    assert "ModuleNotFoundError" in the_call().failure
    assert "broken_billing.py" in caplog.text


@pytest.mark.any_database
@pytest.mark.parametrize(
    "apps", [("cachalot", "django_idempotency"), ("django_idempotency", "cachalot")]
)
@pytest.mark.slow
def test_cachalot_caches_none_of_our_reads(apps):
    command = [sys.executable, "-m", "tests.later.cached", *apps]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["types", "calls", "records"]


def test_an_atomic_block_that_a_call_leaves_open_fails_it(function, body):
    def act():
        transaction.atomic().__enter__()
        Entry.objects.create()

    body.act = act
    function.later("careless")
    run_due()
    assert the_call().failure.endswith("TransactionManagementError")
    assert not Entry.objects.exists()


def test_a_commit_hooks_open_transaction_takes_in_no_other_call(body, leave_open):
    body.act = lambda: transaction.on_commit(lambda: leave_open("default"))
    receipt.later("careless")
    two.later(1)
    run_due()
    connections.close_all()
    assert Entry.objects.count() == 1
    assert not QueuedCall.objects.exists()
