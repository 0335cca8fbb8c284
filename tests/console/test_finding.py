"""Lists, filters and searches."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib import admin
from django.db import OperationalError
from model_bakery import baker

from django_idempotency import once, reconciliation
from django_idempotency.admin import _lists
from django_idempotency.models import Reconciliation, Record
from django_idempotency.templatetags import idempotency_admin
from tests.support.api import KEY, let_time_pass
from tests.support.console import (
    AUDIT,
    RECEIPTS,
    RELEASE,
    RESERVATIONS,
    link,
    listed,
    staff,
    text,
    url,
)


def test_reservations_open_on_what_needs_attention(one_of_each, operator):
    assert listed(operator) == ["abandoned", "indeterminate"]
    page = text(operator.get(RESERVATIONS))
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


def test_a_search_is_exact_but_for_spaces_and_quotes(one_of_each, operator):
    for pasted in ("req-77", ' "req-77" ', "\u201creq-77\u201d", "`indeterminate`"):
        assert listed(operator, q=pasted) == ["indeterminate"], pasted
    assert listed(operator, q=one_of_each["expired"].command_id) == ["expired"]
    assert listed(operator, RECEIPTS, q=KEY.upper()) == [KEY]
    for miss in ("complete", "%", "é🧾", "''", "/" * 5000):
        assert listed(operator, q=miss) == []
    assert "Case matters" in text(operator.get(RESERVATIONS, {"q": "a\0"}, follow=True))


def test_a_search_by_caller_name_or_path(make_stuck, operator):
    make_stuck("k1", path="/x/7/"), make_stuck("k2"), make_stuck("k3")
    Record.objects.filter(key="k2").update(actor="alice, application 4", view_name="payout-list")
    Record.objects.filter(key="k3").update(actor="alicent")
    assert listed(operator, q="alice") == ["k2", "k1"]
    assert listed(operator, q="alice, application 4") == ["k2"]
    assert listed(operator, q="payout-list") == ["k2"]
    assert listed(operator, q="/x/7/") == listed(operator, q="POST /x/7/") == ["k1"]


def test_filters_narrow_a_search_and_say_so(one_of_each, operator):
    page = operator.get(RESERVATIONS, {"q": "alice", "state": "abandoned"})
    assert [each.key for each in page.context["cl"].result_list] == ["abandoned"]
    assert len(operator.get(link(page, "Search without them")).context["cl"].result_list) == 5
    assert "may hide" not in text(operator.get(RESERVATIONS, {"q": "alice", "state": "all"}))


def test_the_way_back_keeps_the_filters(make_stuck, operator):
    stuck = make_stuck()
    came_from = f"{RESERVATIONS}?state=indeterminate&q=alice"
    page = operator.get(link(operator.get(came_from), KEY))
    assert f'href="{came_from}"' in text(page)
    page = operator.get(link(page, "It did not happen"))
    action = re.search(r'<form method="post" action="([^"]+)" class="idem', text(page))[1]
    assert action.startswith(RELEASE)
    assert operator.post(action, {"id": stuck.command_id, "note": "x"})["Location"] == came_from


def entries(day, count=1, **fields):
    time = datetime(2026, 3, day, 1, tzinfo=UTC)
    return baker.make(Reconciliation, count, created_at=time, action="released", **fields)


def test_a_search_without_an_index_goes_back_a_stretch_at_a_time(operator, monkeypatch):
    monkeypatch.setattr(_lists, "STRETCH", 2)
    for day in range(1, 5):
        entries(day, key=f"k{day}", note="ticket 7" if day in (1, 3) else "")
    page = operator.get(AUDIT, {"q": "ticket 7"})
    assert [each.key for each in page.context["cl"].result_list] == ["k3"]
    page = operator.get(AUDIT + link(page, "Search earlier"))
    assert [each.key for each in page.context["cl"].result_list] == ["k1"]
    assert "Search earlier" not in text(page)
    assert listed(operator, AUDIT, q="k1") == ["k1"]


def test_a_list_merges_every_kind_of_record_in_order(operator, serve, alice, monkeypatch):
    serve()
    for key, mode in enumerate(("reservation", "receipt", "resumable") * 2):
        once("job", key=lambda key: key, mode=mode, retention=timedelta(hours=1))(lambda key: None)(
            key
        )
    alice.post(key="request")
    keys = [*"012345", "request"]
    assert listed(operator, state="all") == listed(operator, state="completed") == keys[::-1]
    assert listed(operator, q="job") == [*"543210"]
    assert listed(operator, RECEIPTS) == ["4", "1"]
    let_time_pass(days=2)
    assert (listed(operator, state="expired"), listed(operator, state="completed")) == (keys, [])
    monkeypatch.setattr(_lists, "MAX_LISTED", 2)
    assert listed(operator, state="all") == ["request", "5"]


def test_a_long_list_counts_truly_and_leads_to_older_entries(operator, monkeypatch):
    monkeypatch.setattr(_lists, "MAX_LISTED", 4)
    monkeypatch.setattr(admin.site.get_model_admin(Reconciliation), "list_per_page", 3)
    entries(9, 3, key="new", operator="sam"), entries(8, 2, key="tied", operator="sam")
    entries(7, key="old", operator="sam"), entries(6, operator="olga")
    page = operator.get(AUDIT, {"operator": "sam"})
    assert "More than 4 match" in text(page)
    assert listed(operator, AUDIT, operator="sam", p=2) == ["tied"]
    page = operator.get(AUDIT + link(page, "Older entries"))
    assert [each.key for each in page.context["cl"].result_list] == ["tied", "tied", "old"]
    assert "More than" not in text(page)
    assert "4 audit entries" in text(operator.get(AUDIT, {"created_at__lt": "2026-03-09 00:00Z"}))


def test_the_audit_trail_by_days_operator_and_notes(operator, settings):
    settings.TIME_ZONE = "America/Sao_Paulo"  # Where 01:00 UTC is the day before.
    entries(8, key="a", operator="sam", note="Ticket OPS-41: not paid")
    entries(9, key="b", operator="olga", notes={"reference": "pay_77"})
    entries(10, key="c", operator="olga")
    days = {"created_at__date__gte": "2026-03-07", "created_at__date__lte": "2026-03-08"}
    assert listed(operator, AUDIT, **days) == ["b", "a"]
    assert listed(operator, AUDIT, **{**days, "created_at__date__lte": ""}) == ["c", "b", "a"]
    assert listed(operator, AUDIT, operator="olga", **days) == ["b"]
    assert listed(operator, AUDIT, q="ops-41") == ["a"]
    assert listed(operator, AUDIT, q="pay_77") == ["b"]


def test_a_nonsensical_filter_is_no_error(operator):
    for query in ({"created_at__date__gte": "31/12"}, {"created_at__date__lte": "9999-12-31"}):
        assert operator.get(AUDIT, query, follow=True).status_code == 200
    assert operator.get(AUDIT, {"operator": "\0"}).status_code == 400


@pytest.mark.parametrize("page", ["/admin/", "/admin/django_idempotency/"])
def test_the_front_page_shows_how_many_wait(make_stuck, operator, page, monkeypatch):
    def down(*arguments):
        raise OperationalError

    make_stuck()
    assert "Indeterminate <b>1</b>" in text(operator.get(page))
    assert "Indeterminate" not in text(staff("lim", "view_commandreceipt").get(page))
    monkeypatch.setattr(idempotency_admin, "count_visible", down)
    assert "could not be counted" in text(operator.get(page))


def test_a_search_points_to_a_match_elsewhere(one_of_each, operator):
    assert f'href="{RECEIPTS}?q={KEY}"' in text(operator.get(RESERVATIONS, {"q": KEY}))
    reconciliation.release(one_of_each["indeterminate"], note="not paid")
    assert f'href="{AUDIT}?q=req-77"' in text(operator.get(RESERVATIONS, {"q": "req-77"}))
    limited = staff("lim", "view_reservation")
    assert "Nothing matches" in text(limited.get(RESERVATIONS, {"q": KEY}))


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
