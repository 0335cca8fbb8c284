"""`request.idempotency`."""

from decimal import Decimal
from uuid import UUID

import pytest
from django.db import transaction
from rest_framework.exceptions import NotFound
from rest_framework.response import Response

from django_idempotency import reconciliation
from django_idempotency.models import Record, Reservation
from tests.support.api import KEY, OTHER_KEY, let_time_pass
from tests.support.concurrency import killed_in_handler


def describe(request):
    context = request.idempotency
    context.note(seen=True)
    return Response(
        {
            "key": context.key,
            "command_id": context.command_id,
            "request_id": context.request_id,
            "downstream": [context.downstream_key(name) for name in ("pay", "pay", "fee")],
        }
    )


def test_the_record_agrees_with_what_the_handler_saw(mode, serve, alice):
    serve(describe)
    seen, record = alice.post(path="/x/7").json(), Record.objects.get()
    assert seen["key"] == record.key == KEY
    assert (UUID(seen["command_id"]), seen["request_id"]) == (record.command_id, record.request_id)
    assert seen["downstream"] == [record.downstream_key(name) for name in ("pay", "pay", "fee")]
    assert (record.method, record.path, record.notes) == ("POST", "/x/7", {"seen": True})
    assert record.expires_at - record.completed_at == record.retention


@pytest.mark.parametrize(("method", "key"), [("POST", None), ("GET", KEY)])
def test_it_is_there_without_a_key(mode, serve, alice, method, key):
    serve(describe)
    first, second = (alice.send(method, "/x/", key=key).json() for _ in range(2))
    assert first["key"] is None
    assert first["command_id"] != second["command_id"]
    pay, pay_again, fee = first["downstream"]
    assert pay == pay_again not in (fee, second["downstream"][0])


def test_a_downstream_key_names_caller_key_and_request(serve, alice, new_caller):
    def downstream(caller, **options):
        key = caller.post(**options).json()["downstream"][0]
        let_time_pass(days=2)
        return key

    serve(describe)
    original = downstream(alice)
    assert downstream(alice) == original
    others = {
        downstream(alice, key=OTHER_KEY),
        downstream(alice, body={"amount": 99}),
        downstream(new_caller("bob")),
    }
    assert len(others - {original}) == 3


def test_a_release_keeps_the_downstream_key_but_not_the_command_id(make_stuck, serve, alice):
    stuck = make_stuck()
    reconciliation.release(stuck, note="not paid")
    serve(describe)
    seen = alice.post().json()
    assert seen["downstream"][0] == stuck.downstream_key("pay")
    assert UUID(seen["command_id"]) != stuck.command_id


def test_a_note_outside_a_transaction_survives_a_kill(atomic_requests, serve, alice):
    killed_in_handler(serve(), alice.post, lambda request: request.idempotency.note(paid="pay_1"))
    assert Reservation.objects.get().notes == ({} if atomic_requests else {"paid": "pay_1"})


@pytest.mark.parametrize("error", [KeyError(), NotFound()])
def test_a_note_survives_a_rollback(atomic_requests, serve, alice, error):
    def act(request):
        request.idempotency.note(step=1, amount=Decimal("1.10"))
        with transaction.atomic():
            request.idempotency.note(step=2)
            raise error

    serve(act)
    alice.post()
    assert Reservation.objects.get().notes == {"step": 2, "amount": "1.10"}


def test_a_note_may_hold_any_text(mode, serve, alice):
    serve(lambda request: Response(request.idempotency.note(said=["a\0b", "\ud800 é 🧾"])))
    assert alice.post().status_code == 200
    assert Record.objects.get().notes == {"said": [r"a\x00b", r"\ud800 é 🧾"]}


@pytest.mark.parametrize(
    ("fact", "error", "cause"),
    [
        ("x" * 16_384, ValueError, "may take 16384 bytes"),
        (float("nan"), ValueError, "not JSON compliant"),
        (object(), TypeError, "not JSON serializable"),
    ],
    ids=["too large", "nan", "object"],
)
def test_a_bad_note_is_refused_and_loses_no_other(serve, new_caller, fact, error, cause):
    def act(request):
        request.idempotency.note(good=1)
        request.idempotency.note(bad=fact)

    serve(act)
    with pytest.raises(error, match=cause):
        new_caller("bob", raise_request_exception=True).post()
    assert Reservation.objects.get().notes == {"good": 1}
