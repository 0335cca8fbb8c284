"""A worker that succeeds after its key was released blocks the key again."""

from contextlib import suppress
from datetime import timedelta

import pytest

from django_idempotency import current, exceptions, once, reconciliation
from django_idempotency.models import Reconciliation, Record, Reservation
from django_idempotency.testing import advance
from tests.app.models import Entry
from tests.support.api import create, refusal, replayed, returning
from tests.support.concurrency import in_thread


def release_the_abandoned():
    advance(timedelta(minutes=10))
    record = Reservation.objects.indeterminate().get()
    reconciliation.release(record, note="The provider knows nothing.", worker_stopped=True)
    return record


@pytest.fixture
def slow(serve):
    """A handler whose key is released while it runs, on its first run only."""

    def make(ending=create, meanwhile=lambda: None):
        def act(request):
            handler.act = create
            handler.released = in_thread(release_the_abandoned).result()
            in_thread(meanwhile).result()
            return ending(request)

        handler = serve(act)
        return handler

    return make


def test_a_retry_does_not_pay_again(slow, alice, events):
    handler = slow()
    assert alice.post().status_code == 201
    assert refusal(alice.post()) == (503, "indeterminate")
    assert handler.runs == 1
    assert "became_indeterminate" in [name for name, _ in events]
    assert Reconciliation.objects.get(action="late_result").needs_attention


def test_it_is_the_same_operation_and_can_be_completed(slow, alice):
    handler = slow()
    alice.post()
    record = Reservation.objects.indeterminate().get()
    assert record.command_id == handler.released.command_id
    assert record.downstream_key("pay") == handler.released.downstream_key("pay")
    assert refusal(alice.post({"amount": 99})) == (409, "conflict")
    reconciliation.complete(record, status=201, note="It was paid after all.")
    assert replayed(alice.post())


def test_the_earlier_release_cannot_be_made_again(slow, alice):
    handler = slow()
    alice.post()
    with pytest.raises(reconciliation.StateChanged):
        reconciliation.release(handler.released, note="A second click.", worker_stopped=True)


def test_a_retry_that_has_taken_the_key_keeps_it(slow, alice):
    slow(meanwhile=alice.post)
    alice.post()
    assert replayed(alice.post())
    assert Record.objects.get().state == "completed"


@pytest.mark.parametrize("status", [402, 502])
def test_a_late_failure_leaves_the_key_free(slow, alice, status):
    slow(returning(status))
    alice.post()
    assert alice.post().status_code == 201


def test_a_caller_who_was_erased_meanwhile_stays_so(slow, alice):
    slow(meanwhile=lambda: reconciliation.erase_user(alice.user, note="Asked for it."))
    alice.post()
    assert "alice" not in str(Record.objects.values().get())
    assert refusal(alice.post()) == (503, "indeterminate")


@pytest.mark.parametrize("as_step", [False, True], ids=["function", "step"])
def test_a_function_or_a_step_is_blocked_too(as_step):
    def pay():
        if not Entry.objects.exists():
            in_thread(release_the_abandoned).result()
        return Entry.objects.create().pk

    def checkout():
        return current().step("pay", pay, mode="reservation")

    mode = "resumable" if as_step else "reservation"
    call = once("pay", key=lambda: "k", mode=mode)(checkout if as_step else pay)
    with suppress(exceptions.InProgress):
        call()
    with pytest.raises(exceptions.Indeterminate):
        call()
    assert Entry.objects.count() == 1
