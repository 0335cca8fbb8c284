"""Lists, filters and searches."""

from django.contrib import admin

from django_idempotency import reconciliation
from django_idempotency.admin import _lists
from django_idempotency.models import Reconciliation, Reservation
from tests.support.api import KEY
from tests.support.console import AUDIT, RECEIPTS, RELEASE, RESERVATIONS, listed, staff, text, url


def test_reservations_open_on_what_needs_attention(one_of_each, operator):
    assert listed(operator) == ["abandoned", "indeterminate"]
    page = text(operator.get(RESERVATIONS))
    for expected in ("<b>1</b> Indeterminate", "<b>1</b> Abandoned", "<b>1</b> Running"):
        assert expected in page
    for expected in ('is-abandoned">Abandoned', "1\xa0hour", "alice", "POST /x/"):
        assert expected in page


def test_filters(one_of_each, operator):
    for state in ("running", "indeterminate", "abandoned", "completed", "expired"):
        assert listed(operator, state=state) == [state]
    assert len(listed(operator, state="all")) == 5
    since = one_of_each["abandoned"].created_at
    assert listed(operator, state="all", created_at__lt=since) == ["expired"]
    assert listed(operator, RECEIPTS) == [KEY, "hook_failed"]
    assert listed(operator, RECEIPTS, state="hook_failed") == ["hook_failed"]


def test_a_search_is_exact_and_covers_every_state(one_of_each, operator):
    assert listed(operator, q="completed", state="attention") == ["completed"]
    assert listed(operator, q=' "req-77" ') == ["indeterminate"]
    assert listed(operator, q=one_of_each["expired"].command_id) == ["expired"]
    assert listed(operator, RECEIPTS, q=KEY.upper()) == [KEY]
    for miss in ("complete", "COMPLETED", "%", "REQ-77", "é🧾"):
        assert listed(operator, q=miss) == []
    assert operator.get(RESERVATIONS, {"q": "a\0"}, follow=True).status_code == 200


def test_a_search_points_to_a_match_elsewhere(one_of_each, operator):
    assert f'href="{RECEIPTS}?q={KEY}"' in text(operator.get(RESERVATIONS, {"q": KEY}))
    reconciliation.release(one_of_each["indeterminate"], note="not paid")
    assert f'href="{AUDIT}?q=req-77"' in text(operator.get(RESERVATIONS, {"q": "req-77"}))
    limited = staff("lim", "view_reservation")
    assert "Nothing matches" in text(limited.get(RESERVATIONS, {"q": KEY}))


def test_a_long_list_says_where_it_stops(one_of_each, operator, monkeypatch):
    monkeypatch.setattr(_lists, "MAX_LISTED", 3)
    monkeypatch.setattr(admin.site.get_model_admin(Reservation), "list_per_page", 2)
    assert len(listed(operator, state="all", p=2)) == 1
    assert "The list stops at 3" in text(operator.get(RESERVATIONS, {"state": "all"}))


def test_several_databases(make_stuck, operator, settings):
    assert "By database" not in text(operator.get(RESERVATIONS))
    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    stuck = make_stuck(using="other")
    assert (listed(operator), listed(operator, database="other")) == ([], [KEY])
    page = text(operator.get(RESERVATIONS, {"q": KEY}))
    assert "By database" in page
    assert f"?q={KEY}&database=other" in page
    assert "pay_77" in text(operator.get(url(stuck)))
    operator.post(RELEASE, {"id": stuck.command_id, "note": "not paid"})
    entry = Reconciliation.objects.using("other").get()
    assert "not paid" in text(operator.get(f"{AUDIT}{entry.pk}/change/"))
