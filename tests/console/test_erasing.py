"""Erasing a stored response."""

import pytest

from django_idempotency import reconciliation
from django_idempotency.models import Reconciliation, Record
from tests.support.api import KEY, replayed
from tests.support.console import AUDIT, EVERYTHING, VIEW, staff, text, url


@pytest.mark.parametrize("key", ["completed", KEY])
def test_erasing(one_of_each, operator, key):
    address = url(one_of_each[key], "erase")
    assert "cannot be undone" in text(operator.get(address))
    page = text(operator.post(address, {"note": "privacy request"}, follow=True))
    assert "It was erased." in page
    assert "body-secret" not in page


def test_a_late_result_can_be_erased_once_its_record_is_gone(make_stuck, operator):
    reconciliation.release(make_stuck(), note="not paid")
    Reconciliation.objects.update(action="late_result", response_status=201, response_body=b"maria")
    address = f"{AUDIT}{Reconciliation.objects.get().pk}/"
    assert "maria" in text(operator.get(f"{address}change/"))
    assert "maria" not in text(staff("viewer", *VIEW).get(f"{address}change/"))
    assert "maria" not in text(operator.post(f"{address}erase/", {"note": "asked"}, follow=True))


def test_erasing_an_earlier_attempt_says_that_the_newer_record_remains(make_stuck, operator, alice):
    reconciliation.release(make_stuck(), note="not paid")
    Reconciliation.objects.update(action="late_result", response_status=201, response_body=b"maria")
    alice.post()
    address = f"{AUDIT}{Reconciliation.objects.get().pk}/erase/"
    link = f'href="{url(Record.objects.get())}"'
    for page in (operator.get(address), operator.post(address, {"note": "asked"}, follow=True)):
        assert "This key has a newer record" in text(page)
        assert link in text(page)
    assert Reconciliation.objects.get(action="late_result").response_body is None
    assert replayed(alice.post())


def test_the_page_promises_only_what_is_true_of_the_key(one_of_each, operator):
    reconciliation.release(one_of_each["indeterminate"], note="not paid")
    released = f"{AUDIT}{Reconciliation.objects.get().pk}/erase/"
    assert "does not run it" in text(operator.get(url(one_of_each["completed"], "erase")))
    for address in (url(one_of_each["expired"], "erase"), released):
        page = text(operator.get(address))
        assert "A retry runs it again" in page
        assert "does not run it" not in page


def test_erasing_twice(one_of_each, operator):
    address, form = url(one_of_each["completed"], "erase"), {"note": "asked"}
    assert "The response was erased" in text(operator.post(address, form, follow=True))
    page = staff("sam", *EVERYTHING).post(address, form, follow=True)
    assert "Nothing was changed: olga already erased" in text(page)
    assert Reconciliation.objects.count() == 1
