"""The page of one record or audit entry."""

import pytest
from django.http import HttpResponse

from django_idempotency.models import Record
from tests.support.console import text, url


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
