"""`assert_idempotent` on resumable views and on functions."""

import pytest
from django.core import mail
from rest_framework.exceptions import ValidationError
from rest_framework.response import Response

from django_idempotency import current, once, presets
from django_idempotency.models import Reservation
from django_idempotency.testing import assert_idempotent
from tests.app.models import Entry
from tests.support.checkout import write


def send_email():
    return mail.send_mail("Paid", "", None, ["ana@example.com"])


def emails():
    return len(mail.outbox)


@pytest.fixture(params=["view", "function"])
def sender(request, serve, alice):
    def make(body):
        if request.param == "function":
            return once("checkout", key=lambda key: hash(key), mode="resumable")(lambda key: body())
        serve(lambda request: Response(body()), presets.RESUMABLE)
        return lambda key: alice.post(key=key)

    return make


def checkout(mail_mode):
    def body():
        order = current().step("order", write, mode="receipt")
        current().step("mail", send_email, mode=mail_mode) if mail_mode else send_email()
        return order

    return body


@pytest.mark.parametrize("effects", [Entry.objects.count, emails], ids=["orders", "emails"])
@pytest.mark.slow
def test_a_sound_checkout_passes(sender, effects):
    assert_idempotent(sender(checkout("reservation")), effects)
    assert {record.step_name for record in Reservation.objects.indeterminate()} == {"mail"}


def test_it_reports_an_effect_outside_any_step(sender):
    def body():
        send_email()
        return current().step("order", write, mode="receipt")

    with pytest.raises(AssertionError, match=r"2 effect.*outside any step"):
        assert_idempotent(sender(body), emails)


@pytest.mark.parametrize("mail_mode", ["receipt", "resumable"])
@pytest.mark.slow
def test_it_reports_an_effect_in_a_step_that_may_repeat(sender, mail_mode):
    with pytest.raises(AssertionError, match=r"2 effect.*step that may run again"):
        assert_idempotent(sender(checkout(mail_mode)), emails)


def test_it_reports_a_check_that_a_retry_fails(serve, alice):
    def act(request):
        if Entry.objects.filter(owner=current().key).exists():
            raise ValidationError("Already ordered.")
        return Response(current().step("order", lambda: write(current().key), mode="receipt"))

    serve(act, presets.RESUMABLE)
    with pytest.raises(AssertionError, match="must reach the same steps"):
        assert_idempotent(lambda key: alice.post(key=key), Entry.objects.count)


def test_a_function_in_the_other_modes(mode):
    assert_idempotent(once("f", key=str, mode=mode)(write), Entry.objects.count)
    task = once("g", key=str, mode=mode)(lambda key: send_email())
    if mode == "reservation":
        assert_idempotent(task, emails)
    else:
        with pytest.raises(AssertionError, match="outside the receipt's transaction"):
            assert_idempotent(task, emails)


def test_it_catches_an_unprotected_function():
    with pytest.raises(AssertionError, match="@once"):
        assert_idempotent(write, Entry.objects.count)
