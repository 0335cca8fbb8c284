"""The page of one record or audit entry."""

import pytest
from django.http import HttpResponse

from django_idempotency import reconciliation
from django_idempotency.models import Reconciliation, Record
from tests.support.console import AUDIT, RESERVATIONS, VIEW, link, staff, text, url


@pytest.mark.parametrize(
    ("key", "expected", "can_settle"),
    [
        ("indeterminate", ["TimeoutError", "provider_reference", "pay_77", "req-77"], True),
        ("abandoned", ["never reported back"], True),
        ("running", ["is being handled"], False),
        ("completed", ['{\n  "card": "body-secret",\n  "fee": 1.10\n}'], False),
        ("expired", ["retention has passed"], False),
        ("hook_failed", ["SMTPException", "will not run again"], False),
    ],
)
def test_the_detail_page_tells_what_happened(one_of_each, operator, key, expected, can_settle):
    page = text(operator.get(url(one_of_each[key])))
    assert [each for each in expected if each not in page] == []
    assert ("It did not happen" in page) == ("It happened" in page) == can_settle


def test_a_long_response_is_cut_short(serve, alice, operator):
    serve(lambda request: HttpResponse(b"\xff" + b"x" * 1_000_000))
    alice.post()
    page = text(operator.get(url(Record.objects.get())))
    assert "Cut short" in page
    assert len(page) < 50_000
    download = operator.get(link(operator.get(url(Record.objects.get())), "Download the body"))
    assert download.content == b"\xff" + b"x" * 1_000_000
    assert download["Content-Type"] == "application/octet-stream"
    assert download["Content-Disposition"].startswith("attachment;")
    assert "no-store" in download["Cache-Control"]


@pytest.mark.parametrize(
    ("content_type", "body", "shown"),
    [
        ("application/json", r'["Jo\u00e3o\u00a0\u202e"]', r'"João\u00a0\u202e"'),
        ("text/plain; charset=ISO-8859-1", "João", "<pre>João</pre>"),
        ("text/plain; charset=nonsense", "João".encode(), "<pre>João</pre>"),
        ("application/x-json", "[7]", "<pre>[7]</pre>"),
    ],
)
def test_a_body_is_shown_in_its_own_letters(make_stuck, operator, content_type, body, shown):
    stuck = make_stuck()
    reconciliation.complete(stuck, status=200, body=body, content_type=content_type, note="paid")
    assert shown in text(operator.get(url(stuck)))


def test_a_private_class_is_not_named_as_the_failure(make_stuck, operator):
    stuck = make_stuck()
    Record.objects.update(failure="django_idempotency._core.operation.TurnedAway")
    for address in (url(stuck), url(stuck, "complete")):
        page = text(operator.get(address))
        assert ("inside the idempotency layer" in page, "TurnedAway" in page) == (True, False)


def test_a_completed_entry_shows_what_was_given_and_outlives_its_record(make_stuck, operator):
    stuck = make_stuck()
    reconciliation.complete(stuck, status=201, body={"name": "Maria"}, note="paid")
    address = f"{AUDIT}{Reconciliation.objects.get().pk}/change/"
    assert link(operator.get(address), "Open the record") == url(stuck)
    assert "Maria" not in text(staff("viewer", *VIEW).get(address))
    Record.objects.all().delete()
    page = text(operator.get(address))
    assert [each for each in ("Maria", "pay_77", "record was purged") if each not in page] == []


def test_a_records_history_is_part_of_the_audit_trail(make_stuck, operator):
    stuck = make_stuck()
    reconciliation.complete(stuck, status=204, note="the provider paid")
    assert "the provider paid" in text(operator.get(url(stuck, "history"), follow=True))
    assert "the provider paid" not in text(staff("lim", "view_reservation").get(url(stuck)))
    assert staff("nobody").get(url(stuck, "history")).status_code == 403
    assert operator.get(f"{RESERVATIONS}nonsense/history/")["Location"] == RESERVATIONS
    assert operator.get(f"{RESERVATIONS}nonsense/body/").status_code == 404
