"""Runs in a release's process, which nobody stopped for the upgrade."""

from functools import partial

from django.contrib.auth.models import User
from django.db import DatabaseError
from django.test import override_settings

from django_idempotency import maintenance, reconciliation
from django_idempotency.models import CommandReceipt, Reconciliation, Reservation

from . import project

NOTE = {"note": "Ticket 14"}
_read_in_time = []


def read_rows():
    """Before the migration, or each of an operator's calls would fail at its first read."""
    for model in (Reservation, CommandReceipt, Reconciliation):
        _read_in_time.extend(model.objects.all())
    return len(_read_in_time)


def send_all(cases):
    """The cases that did anything but fail before their handler."""
    survivors = []
    for case in cases:
        attempt = project.Attempt()
        with project.keys_for(case):
            failed = _fails(partial(project.send, case, attempt))
        if not failed or attempt.downstream_key:
            survivors.append((case, attempt))
    return survivors


def has_a_working_worker():
    return hasattr(maintenance, "run_due") and not _fails(maintenance.run_due)


def operate():
    """The operator's calls that did not fail."""
    calls = [maintenance.purge_expired]
    if hasattr(reconciliation, "erase_user"):
        alice = User.objects.get()
        calls.append(partial(reconciliation.erase_user, alice, names=["alice"], **NOTE))
    for row in _read_in_time:
        if not getattr(row, "step_name", None):
            calls.append(partial(reconciliation.erase_response, row, **NOTE))
        if isinstance(row, Reservation):
            status = {"status": 201} if row.method else {}
            calls.append(partial(reconciliation.release, row, worker_stopped=True, **NOTE))
            calls.append(partial(reconciliation.complete, row, **status or {"result": 1}, **NOTE))
            if "resumable" in row.view_name and not row.step_name:
                calls.append(partial(reconciliation.resume, row, dict, **status, **NOTE))
    with override_settings(IDEMPOTENCY_ENCRYPTION_KEYS=[project.ENCRYPTION_KEY]):
        return [repr(call) for call in calls if not _fails(call)]


def _fails(call):
    try:
        call()
    except DatabaseError:
        return True
    except (reconciliation.StateChanged, reconciliation.WorkerMayBeRunning):
        pass  # It could read the table.
    return False
