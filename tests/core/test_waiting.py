"""A request or a call that waits makes several tries. Nothing of one may reach the next."""

import time
from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.utils import timezone

from django_idempotency import current, once, reconciliation
from django_idempotency.models import Record, Reservation
from tests.app.models import Entry
from tests.support.api import replayed

A_WHILE = timedelta(seconds=5)


def deadlock_after_the_claim():
    """Once, at the savepoint that some databases take between a receipt's claim and its handler."""
    seen = []

    def execute_or_fail(execute, sql, *args):
        if "INSERT" in sql and Record._meta.db_table in sql:
            seen.append("claim")
        elif seen == ["claim"] and sql.startswith("SAVEPOINT"):
            seen.append("deadlock")
            raise OperationalError(1213, "Deadlock found")
        return execute(sql, *args)

    return connection.execute_wrapper(execute_or_fail)


def test_a_receipt_commits_after_a_try_that_met_a_deadlock(serve, alice):
    serve(mode="receipt", wait=A_WHILE)
    with deadlock_after_the_claim():
        response = alice.post()
    assert response.json()["id"] == Entry.objects.get().pk
    assert replayed(alice.post())


def test_a_decision_about_an_earlier_try_is_refused(monkeypatch):
    @once("checkout", key=lambda: "k", mode="resumable", wait=A_WHILE)
    def checkout():
        current().step("mail", lambda: None, mode="reservation")
        raise TimeoutError

    with pytest.raises(TimeoutError):
        checkout()
    step = Record.objects.filter(step_name="mail")
    finished = step.values("state", "completed_at", "abandon_at").get()
    step.update(state="running", completed_at=None, abandon_at=timezone.now() + timedelta(hours=1))
    read_by_operator = []

    def between_tries(seconds):
        step.update(**finished)
        read_by_operator.append(Reservation.objects.get(step_name=None))

    monkeypatch.setattr(time, "sleep", between_tries)
    with pytest.raises(TimeoutError):
        checkout()
    with pytest.raises(reconciliation.StateChanged):
        reconciliation.complete(read_by_operator[0], result="stale", note="It went through.")
