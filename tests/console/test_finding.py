"""Lists, filters and searches."""

import re
from datetime import UTC, datetime, timedelta
from urllib.parse import urljoin

import pytest
from django.contrib import admin
from django.db import OperationalError, connection
from django.db.models.expressions import RawSQL
from model_bakery import baker

from django_idempotency import once, reconciliation
from django_idempotency.admin import _lists, _settling
from django_idempotency.models import Reconciliation, Record, Reservation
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


def test_a_search_is_for_a_whole_id_in_any_state(one_of_each, operator):
    assert listed(operator, q="completed") == ["completed"]
    assert listed(operator, q=one_of_each["expired"].command_id) == ["expired"]
    for miss in ("complete", "%", "é🧾", "''", ".", "\u200b", "/" * 5000):
        assert listed(operator, q=miss) == []
    assert operator.get(RESERVATIONS, {"q": "a\0"}, follow=True).status_code == 200


def test_an_id_is_found_however_it_was_pasted(one_of_each, operator):
    wrappings = ("'{}'", "\u201c{}\u201d", "`{}`", ' "{}", ', "{}.", "\u200b{}\ufeff", "({}).")
    command_id = str(one_of_each[KEY].command_id)
    for each in (KEY, command_id):
        bare = each.replace("-", "")
        for pasted in (
            each.upper(),
            bare,
            f"`{bare.upper()}`",
            *(w.format(each) for w in wrappings),
        ):
            assert listed(operator, RECEIPTS, q=pasted) == [KEY], pasted
    for pasted in ("REQ-77", "req77", "re\u200bq-77,"):
        assert listed(operator, q=pasted) == ["indeterminate"], pasted
    assert listed(operator, q="COMPLETED") == ["completed"]


def test_the_exact_match_comes_first(make_stuck, operator):
    keys = ["Order-1", "order-1.", "order-1", "ORDER-1"]
    for number, key in enumerate(keys):
        Record.objects.filter(pk=make_stuck(f"k{number}").pk).update(key=key)
    for key in keys:
        assert listed(operator, q=key)[0] == key
    assert listed(operator, q="'order-1.'")[:2] == ["order-1.", "order-1"]
    assert len(listed(operator, q="order-1.")) == 4


def test_a_search_by_caller_or_path(make_stuck, operator):
    make_stuck("alice"), make_stuck("k1", path="/x/é/"), make_stuck("k2"), make_stuck("k3")
    Record.objects.filter(key="k2").update(actor="alice, application 4")
    Record.objects.filter(key="k3").update(actor="alicent")
    # Without an index on callers, a search that finds an id goes no further.
    also = ["k2", "k1"] if connection.vendor == "postgresql" else []
    assert listed(operator, q="Alice") == ["alice", *also]
    assert listed(operator, q="ALICENT") == ["k3"]
    assert listed(operator, q="alice, application 4") == ["k2"]
    for path in ("/x/é/", "/x/%C3%A9", "POST /x/é/?a=1", "`/x/é/`"):
        assert listed(operator, q=path) == ["k1"], path
    assert listed(operator, q="/x/") == ["k3", "k2", "alice"]
    Record.objects.filter(key="k3").update(actor=KEY)
    assert listed(operator, q=KEY) == ["k3"]


def test_filters_narrow_a_search_and_say_what_they_hide(one_of_each, operator):
    assert listed(operator, q="alice", state="abandoned") == ["abandoned"]
    page = operator.get(RESERVATIONS, {"q": "alice", "state": "abandoned"})
    assert len(operator.get(link(page, "Search without them")).context["cl"].result_list) == 5
    assert "filters hide" not in text(operator.get(RESERVATIONS, {"q": "alice", "state": "all"}))
    for hiding in ({"state": "attention"}, {"created_at__date__lte": "2001-01-01"}):
        assert listed(operator, q="completed", **hiding) == ["completed"]
        assert "shown anyway" in text(operator.get(RESERVATIONS, {"q": "completed", **hiding}))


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
    for day in range(1, 6):
        entries(day, key=f"k{day}", note="ticket 7" if day in (1, 3) else "")
    page = operator.get(AUDIT, {"q": "ticket 7"})
    assert [each.key for each in page.context["cl"].result_list] == ["k3"]
    page = operator.get(AUDIT + link(page, "Search earlier"))
    assert [each.key for each in page.context["cl"].result_list] == ["k1"]
    assert "Search earlier" not in text(page) + text(operator.get(AUDIT, {"q": "k1"}))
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


def test_the_audit_trail_pages_back_to_its_first_entry(operator, monkeypatch):
    monkeypatch.setattr(_lists, "MAX_LISTED", 4)
    monkeypatch.setattr(admin.site.get_model_admin(Reconciliation), "list_per_page", 3)
    made = entries(9, 7, operator="sam") + entries(8, operator="sam")
    entries(7, operator="olga")
    page, seen = operator.get(AUDIT, {"operator": "sam"}), []
    while "Older entries" in text(page):
        seen += page.context["cl"].result_list
        entries(10, operator="sam")
        page = operator.get(urljoin(AUDIT, link(page, "Older entries")))
    seen += page.context["cl"].result_list
    assert (len(seen), set(seen), seen[-1]) == (8, set(made), made[-1])
    assert "2 audit entries" in text(page)
    assert link(page, "Newest entries") == "?operator=sam"


@pytest.mark.parametrize("stored", ["2026-03-07 01:00:00.000", "2026-03-07 01:00:00.123"])
def test_paging_by_times_as_sqlite_writes_them(operator, monkeypatch, stored):
    monkeypatch.setattr(admin.site.get_model_admin(Reconciliation), "list_per_page", 2)
    made = entries(7, 3)
    Reconciliation.objects.update(created_at=RawSQL(f"'{stored}'", []))
    first = operator.get(AUDIT)
    second = operator.get(urljoin(AUDIT, link(first, "Older entries")))
    seen = [*first.context["cl"].result_list, *second.context["cl"].result_list]
    assert (len(seen), set(seen)) == (3, set(made))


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


@pytest.mark.parametrize(
    "query",
    [
        {"before": "yesterday"},
        {"before": f"0001-01-01T00:00:00+09:00_{KEY}"},
        {"created_at__date__gte": "31/12"},
        {"created_at__date__lte": "9999-12-31"},
        {"operator": "\0", "action__exact": "\0"},
    ],
)
def test_a_nonsensical_filter_is_no_error(operator, query):
    assert operator.get(AUDIT, query, follow=True).status_code == 200


@pytest.mark.parametrize("page", ["/admin/", "/admin/django_idempotency/"])
def test_the_front_page_shows_how_many_wait(make_stuck, operator, page, monkeypatch):
    def down(aliases):
        raise OperationalError

    make_stuck()
    assert "<b>1</b> Indeterminate" in text(operator.get(page))
    assert "Indeterminate" not in text(staff("lim", "view_commandreceipt").get(page))
    monkeypatch.setattr(_settling, "_backlog", down)
    assert "could not be counted" in text(operator.get(page))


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
