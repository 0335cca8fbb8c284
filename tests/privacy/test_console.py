"""The console, with encrypted and erased rows."""

import pytest

from django_idempotency import reconciliation
from django_idempotency.models import Reconciliation, Record
from tests.support.api import refusal
from tests.support.console import (
    AUDIT,
    COMPLETION,
    EVERYTHING,
    RESERVATIONS,
    VIEW,
    staff,
    text,
    url,
)
from tests.support.encryption import NEW_KEY, OLD_KEY, SECRET, tell_secret


@pytest.fixture
def operator():
    return staff("olga", *EVERYTHING)


def test_it_opens_a_response_for_those_who_may_see_it(encrypted, make_stuck, operator):
    reconciliation.complete(
        make_stuck(), status=201, body=SECRET.encode(), note="Paid.", content_type="text/plain"
    )
    viewer = staff("viewer", *VIEW)
    for page in (url(Record.objects.get()), f"{AUDIT}{Reconciliation.objects.get().pk}/change/"):
        assert SECRET in text(operator.get(page))
        assert SECRET not in text(viewer.get(page))
    assert operator.get(url(Record.objects.get(), "body")).content == SECRET.encode()


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ([], "is not in"),
        ([NEW_KEY], "is not in"),
        (["short"], "is unusable"),
        ([OLD_KEY], "altered"),
    ],
    ids=["missing", "wrong", "malformed", "damaged"],
)
def test_it_says_why_a_row_does_not_open_and_erases_it(
    encrypted, use_keys, serve, alice, operator, keys, why
):
    serve(tell_secret)
    alice.post()
    if why == "altered":
        Record.objects.update(response_body=b"?" * 40)
    use_keys(*keys)
    record = Record.objects.get()
    assert why in text(operator.get(url(record)))
    assert operator.get(url(record, "body")).status_code == 404
    operator.post(url(record, "erase"), {"note": "Asked."})
    assert Record.objects.get().response_body is None
    use_keys(OLD_KEY)
    assert refusal(alice.post()) == (410, "response_gone")


def test_its_pages_show_an_erased_user_without_naming_them(serve, alice, operator):
    serve(tell_secret)
    alice.post()
    reconciliation.erase_user(alice.user, note="Ticket 12.")
    record, entry = Record.objects.get(), f"{AUDIT}{Reconciliation.objects.get().pk}/change/"
    pages = [
        text(operator.get(each))
        for each in (f"{RESERVATIONS}?state=all", url(record), AUDIT, entry)
    ]
    assert ["(erased with its caller)" in page for page in pages] == [True, True, False, False]
    assert "User erased" in pages[2]
    assert "Ticket 12." in pages[3]
    assert "released" not in pages[3]
    assert [page for page in pages if "alice" in page] == []


def test_a_malformed_key_refuses_a_completion(make_stuck, use_keys, operator):
    stuck = make_stuck()
    use_keys("short")
    assert "It happened" in text(operator.get(url(stuck), {"name": "payout"}))
    assert "nothing can be stored" in text(operator.post(url(stuck, "complete"), COMPLETION))
    assert not Reconciliation.objects.exists()
