"""On MySQL and MariaDB, a statement such as TRUNCATE commits a receipt's transaction halfway."""

import pytest
from django.db import OperationalError, connection
from django.db.transaction import TransactionManagementError
from rest_framework.exceptions import ValidationError
from rest_framework.response import Response

from django_idempotency import reconciliation
from django_idempotency.models import CommandReceipt, Reservation
from tests.app.models import Entry
from tests.support.api import create, let_time_pass, refusal, replayed, write_then
from tests.support.concurrency import killed_in_handler

pytestmark = pytest.mark.usefixtures("atomic_requests")


@pytest.fixture(autouse=True)
def mysql():
    if connection.vendor != "mysql":
        pytest.skip("needs MySQL or MariaDB")


def commit_halfway(then):
    def act(request):
        Entry.objects.create(owner="committed")
        request.idempotency.note(step="truncate")
        with connection.cursor() as cursor:
            cursor.execute("TRUNCATE django_session")
        return then(request)

    return act


@pytest.mark.parametrize(
    "ending",
    [
        write_then(KeyError()),
        write_then(OperationalError()),
        write_then(ValidationError("no")),
        write_then(lambda request: Response(status=400)),
        write_then(lambda request: Response(status=502)),
        create,
    ],
    ids=["failure", "transient", "raised_4xx", "returned_4xx", "5xx", "success"],
)
def test_it_is_indeterminate_however_the_handler_ends(serve, alice, events, ending):
    handler = serve(commit_halfway(ending), mode="receipt")
    assert alice.post().status_code >= 400
    assert [name for name, _ in events].count("became_indeterminate") == 1
    assert refusal(alice.post()) == (503, "indeterminate")
    assert (handler.runs, Entry.objects.get().owner) == (1, "committed")
    stuck = Reservation.objects.failed().get()
    assert (stuck.notes, "committed" in stuck.failure) == ({"step": "truncate"}, True)
    reconciliation.complete(stuck, status=201, note="finished by hand")
    assert replayed(alice.post())


def test_the_error_after_a_success_names_the_cause(serve, new_caller):
    serve(commit_halfway(create), mode="receipt")
    with pytest.raises(TransactionManagementError, match="TRUNCATE"):
        new_caller("bob", raise_request_exception=True).post()


def test_a_killed_handler_is_abandoned_in_time(serve, alice):
    handler = serve(mode="receipt")
    killed_in_handler(handler, alice.post, after=commit_halfway(create))
    let_time_pass(minutes=4)
    assert not Reservation.objects.indeterminate().exists()
    let_time_pass(minutes=2)
    stuck = Reservation.objects.abandoned().get()
    assert refusal(alice.post()) == (503, "indeterminate")
    reconciliation.release(stuck, note="undone by hand", worker_stopped=True)
    assert alice.post().status_code == 201
    assert CommandReceipt.objects.get().state == "completed"
