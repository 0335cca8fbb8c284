from contextlib import suppress
from decimal import Decimal

import pytest
from django.http import HttpResponse
from rest_framework.response import Response

from django_idempotency import current, presets, reconciliation
from django_idempotency.exceptions import Indeterminate
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import replayed
from tests.support.checkout import fail, operation, resumable, step, write


@pytest.fixture(params=["receipt", "reservation", "resumable"])
def mode(request):
    return request.param


def interrupted_after(first):
    attempt = resumable(lambda context: (first(context), fail()))
    with pytest.raises(TimeoutError):
        attempt()
    return attempt


def test_a_list_that_shrinks_stops_the_operation(mode):
    def pay(payees):
        return lambda c: [c.step(f"pay-{i}", write, p, mode=mode) for i, p in enumerate(payees)]

    attempt = interrupted_after(pay(["ana"]))
    with pytest.raises(Indeterminate):
        attempt(pay(["bia"]))
    assert operation().failure == "the step 'pay-0' has other arguments than it had"
    assert Entry.objects.get().owner == "ana"


def test_an_unfinished_step_is_compared_too():
    attempt = resumable(lambda c: c.step("charge", lambda amount: fail(), 10, mode="resumable"))
    with pytest.raises(TimeoutError):
        attempt()
    with pytest.raises(Indeterminate):
        attempt(lambda c: c.step("charge", str, 11, mode="resumable"))


@pytest.mark.parametrize(("first", "then"), [([Decimal(10)], [Decimal("10.00")]), ([], [5])])
def test_equal_arguments_resume_and_so_does_a_step_stored_without_any(mode, first, then):
    attempt = interrupted_after(lambda c: c.step("pay", lambda *args: write(), *first, mode=mode))
    assert attempt(lambda c: c.step("pay", fail, *then, mode=mode)) == Entry.objects.get().pk


def test_a_secret_argument_is_compared_without_a_plain_hash():
    def verify(pin):
        return None

    hashes = set()
    for pin in ("1234", "4321"):
        Record.objects.all().delete()
        attempt = interrupted_after(lambda c, pin=pin: c.step("v", verify, pin, mode="receipt"))
        hashes.add(step("v").fingerprint)
    assert len(hashes) == 1
    with pytest.raises(Indeterminate):
        attempt(lambda c: c.step("v", verify, "1234", mode="receipt"))


def test_a_model_instance_is_no_argument_even_if_the_error_is_caught():
    def act(context):
        with suppress(TypeError):
            context.step("pay", write, Entry(pk=1), mode="receipt")

    with pytest.raises(TypeError, match="primary key"):
        resumable(act)()


def test_a_downstream_key_takes_its_steps_name(mode):
    def act(context):
        with pytest.raises(TypeError, match="needs a name"):
            context.downstream_key()
        named = context.downstream_key("charge")
        return [named, context.step("charge", lambda: current().downstream_key(), mode=mode)]

    assert resumable(act)() == [step("charge").downstream_key()] * 2


@pytest.mark.parametrize(
    "response",
    [
        lambda: Response({"paid": False}, status=402, headers={"X-Why": "declined"}),
        lambda: HttpResponse(
            '{"paid":false}', "application/json", status=402, headers={"X-Why": "declined"}
        ),
    ],
)
def test_resume_takes_a_response(serve, alice, response):
    serve(lambda request: current().step("a", write, mode="receipt") and fail(), presets.RESUMABLE)
    alice.post()
    reconciliation.resume(operation(), lambda results: response(), reached=["a"], note="Declined")
    answer = alice.post()
    assert replayed(answer)
    assert (answer.status_code, answer.json(), answer["X-Why"]) == (
        402,
        {"paid": False},
        "declined",
    )


def test_resume_without_a_finished_step_is_a_changed_state():
    interrupted_after(bool)
    with pytest.raises(reconciliation.StateChanged, match="no finished step"):
        reconciliation.resume(operation(), dict, reached=["order"], note="Stuck")
