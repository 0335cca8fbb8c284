"""Ways in which a call could run the wrong code, be given up wrongly, or hold up others."""

from datetime import timedelta
from functools import wraps

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from django_idempotency import current, once, reconciliation
from django_idempotency._calls.registry import registry
from django_idempotency.maintenance import purge_expired, run_due
from django_idempotency.models import QueuedCall, Reservation
from django_idempotency.testing import advance

from .functions import (
    brief_receipt,
    inner,
    raising,
    receipt,
    reservation,
    resumable,
    run_after,
    two,
    write,
)
from .test_running import assert_finished


@pytest.mark.parametrize("modules", [("shop", "shop"), ("shop", "mail")])
def test_two_functions_of_one_name_fail_a_check_and_cannot_be_queued(monkeypatch, modules):
    monkeypatch.setitem(registry, "copied", {})
    functions = []
    for module, name in zip(modules, ("refund", "charge"), strict=True):
        exec(f"def {name}(key): pass", names := {"__name__": module})
        functions.append(once("copied", key=str, mode="receipt")(names[name]))
    for function in functions:
        with pytest.raises(ImproperlyConfigured, match="has the same name"):
            function.later(1)
    [error] = checks.run_checks(tags=["django_idempotency"])
    assert error.id == "django_idempotency.E043"


def unless_unsubscribed(function):
    return wraps(function)(lambda key: None)


@unless_unsubscribed
@once("guarded", key=str, mode="receipt")
def guarded(key):
    pass


def test_a_function_with_a_guard_above_it_cannot_be_queued():
    with pytest.raises(ImproperlyConfigured, match="Move that decorator below"):
        guarded.later(1)
    with pytest.raises(ImproperlyConfigured, match="Move that decorator below"):
        guarded.after(timedelta(hours=1), 1)


def test_a_project_in_one_file_is_its_own_worker(monkeypatch):
    monkeypatch.setitem(registry, "script", {})
    exec("def pay(key): pass", script := {"__name__": "__main__"})
    once("script", key=str, mode="receipt")(script["pay"]).later(1)
    assert (run_due(), QueuedCall.objects.count()) == (1, 0)


def test_a_module_that_exits_when_it_is_imported_holds_up_no_other_call(monkeypatch, tmp_path):
    (tmp_path / "exits.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    receipt.later(1)
    QueuedCall.objects.update(name="gone", module="exits")
    two.later(1)
    assert run_due() == 2
    assert (QueuedCall.objects.get().attempts, two.record(1).state) == (1, "completed")


@pytest.mark.parametrize("where", ["itself", "a step", "an inner call"])
def test_a_last_attempt_that_ends_indeterminate_waits_for_a_person(body, where):
    def act(fails):
        work = raising(TimeoutError()) if fails else write
        if where == "a step":
            return current().step("pay", work, mode="reservation")
        return work() if where == "itself" else inner(1, fails)

    body.act = lambda: current().mark_no_effect()
    (reservation if where == "itself" else resumable).later(1)
    run_due()
    body.act = lambda: act(fails=True)
    run_after(days=4)
    assert not QueuedCall.objects.given_up()
    body.act = lambda: act(fails=False)
    reconciliation.release(Reservation.objects.indeterminate().get(), note="Checked")
    run_due()
    assert_finished()


@pytest.mark.parametrize(("remembered_for", "given_up"), [(3600, 0), (10, 1)])
def test_an_old_call_is_done_if_its_record_is_sure_to_answer(body, remembered_for, given_up):
    brief_receipt.later(1)
    advance(timedelta(hours=2))
    brief_receipt(1)
    run_after(hours=2, seconds=-remembered_for)
    assert len(body.runs) == 1
    assert QueuedCall.objects.count() == QueuedCall.objects.given_up().count() == given_up


@pytest.mark.parametrize(("queued_at", "runs", "given_up"), [(1, 1, 1), (3, 2, 0)])
def test_a_duplicate_that_came_in_time_does_not_run_once_the_key_has_expired(
    body, queued_at, runs, given_up
):
    brief_receipt(1)
    advance(timedelta(hours=queued_at))
    brief_receipt.later(1)
    advance(timedelta(minutes=90))
    purge_expired()
    run_due()
    assert (len(body.runs), QueuedCall.objects.given_up().count()) == (runs, given_up)
