"""The console, page by page."""

import html
import re
from urllib.parse import urlencode

import pytest
from django.contrib import admin
from django.contrib.auth.models import Permission, User
from django.http import HttpResponse
from django.test import Client
from model_bakery import baker

from django_idempotency import reconciliation
from django_idempotency.admin import _lists
from django_idempotency.models import CommandReceipt, Reconciliation, Record, Reservation
from tests.support.api import KEY, let_time_pass, replayed
from tests.support.concurrency import killed_in_handler

RESERVATIONS = "/admin/django_idempotency/reservation/"
RECEIPTS = "/admin/django_idempotency/commandreceipt/"
AUDIT = "/admin/django_idempotency/reconciliation/"
RELEASE = f"{RESERVATIONS}release/"
VIEW = ("view_reservation", "view_commandreceipt", "view_reconciliation")
EVERYTHING = (*VIEW, "reconcile", "erase_response", "view_response")


def staff(name, *codenames, **fields):
    user = baker.make(User, username=name, is_staff=True, **fields)
    user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
    browser = Client()
    browser.force_login(user)
    return browser


@pytest.fixture
def operator():
    return staff("olga", *EVERYTHING)


def url(record, page="change"):
    return f"{RECEIPTS if record.mode == 'receipt' else RESERVATIONS}{record.command_id}/{page}/"


def text(response):
    assert response.status_code == 200
    return html.unescape(response.content.decode())


def listed(browser, address=RESERVATIONS, **query):
    return [row.key for row in browser.get(address, query).context["cl"].result_list]


def ticks(browser, **query):
    """The values of the list's check boxes."""
    page = text(browser.get(RESERVATIONS, query))
    return re.findall(r'name="_selected_action" value="([^"]+)"', page)


def submit_ticks(browser, ticked, **fields):
    form = {"action": "release_selected", "index": 0, "_selected_action": ticked, **fields}
    return browser.post(RESERVATIONS, form, follow=True)


@pytest.fixture
def one_of_each(make_stuck, serve, alice):
    def act(request):
        return HttpResponse('{"card":"body-secret","fee":1.10}', content_type="application/json")

    serve(act)
    alice.post(key="expired")
    let_time_pass(days=2)
    killed_in_handler(serve(), lambda: alice.post(key="abandoned"))
    let_time_pass(hours=1)
    make_stuck("indeterminate", headers={"X-Request-Id": "req-77"})
    killed_in_handler(serve(), lambda: alice.post(key="running"))
    serve(act)
    alice.post(key="completed")
    serve(act, mode="receipt")
    alice.post(key="hook_failed")
    alice.post(key=KEY)
    Record.objects.filter(key="hook_failed").update(state="hook_failed", failure="SMTPException")
    return {record.key: record for record in Record.objects.all()}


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


def test_releasing_needs_a_note(make_stuck, operator, alice):
    stuck = make_stuck()
    assert "happened twice" in text(operator.get(RELEASE, {"id": stuck.command_id}))
    assert "required" in text(operator.post(RELEASE, {"id": stuck.command_id, "note": " "}))
    assert Reservation.objects.exists()
    done = operator.post(RELEASE, {"id": stuck.command_id, "note": "not paid"}, follow=True)
    assert "Released 1 reservation" in text(done)
    assert alice.post().status_code == 201
    assert "an earlier attempt" in text(operator.get(url(Reservation.objects.get())))
    User.objects.get(username="olga").delete()
    assert "olga" in text(staff("auditor", *VIEW).get(AUDIT))


def test_releasing_several_needs_the_tick_if_one_is_abandoned(one_of_each, operator):
    chosen = [one_of_each[key] for key in ("abandoned", "indeterminate", "running")]
    page = submit_ticks(operator, ticks(operator, state="all"))
    assert {each.key for each in page.context["operations"]} == {"abandoned", "indeterminate"}
    form = {"id": [each.command_id for each in chosen], "note": "not paid"}
    assert list(operator.post(RELEASE, form).context["form"].errors) == ["worker_stopped"]
    assert not Reconciliation.objects.exists()
    done = operator.post(RELEASE, {**form, "worker_stopped": "on"}, follow=True)
    assert "Released 2 reservations" in text(done)
    assert Reservation.objects.running().exists()


@pytest.mark.parametrize("select_all", [0, 1])
def test_a_stale_tick_leaves_the_newer_attempt_alone(make_stuck, operator, select_all):
    first, other = make_stuck(), make_stuck("other")
    ticked = ticks(operator)
    reconciliation.release(first, note="not paid", by="sam")
    make_stuck()
    make_stuck("never shown")
    page = submit_ticks(operator, ticked, select_across=select_all)
    assert [each.command_id for each in page.context["operations"]] == [other.command_id]
    assert "sam already settled" in text(page)
    assert ("Only the rows that you were shown" in text(page)) == bool(select_all)


def test_a_tick_that_names_only_a_key_is_refused(make_stuck, operator):
    page = submit_ticks(operator, [make_stuck().pk])
    assert "Nothing was changed" in text(page)
    assert "operations" not in page.context


COMPLETION = {
    "status": 201,
    "content_type": "application/json",
    "body": '{"id": 7}',
    "note": "paid",
}


def test_completing(make_stuck, operator, alice):
    address = url(make_stuck(), "complete")
    assert "never happened" in text(operator.get(address))
    form = {**COMPLETION, "headers": "Location: /payouts/7/\r\n\r\nETag:x\r\n"}
    assert "(olga)" in text(operator.post(address, form, follow=True))
    retry = alice.post()
    assert (retry.content, retry["Location"], retry["ETag"]) == (b'{"id": 7}', "/payouts/7/", "x")
    assert replayed(retry)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("body", "{'id': 7}", "not valid JSON"),
        ("headers", "Location: /a\r\n/b", "Line 2 is not"),
        ("headers", "Location: /a\r\n  folded: b", "cannot hold a line break"),
        ("headers", "A: 1\r\na: 2", "repeats a header"),
        ("headers", "Set-Cookie: a=b", "not a header that can be stored"),
        ("headers", "Keep-Alive: timeout=5", "not a header that can be stored"),
        ("headers", "Content-Encoding: gzip", "not compressed"),
        ("headers", "Content-Type: text/plain", "two content types"),
        ("content_type", "application/jsn", "Did you mean application/json"),
        ("content_type", "json", "not a content type"),
        ("body", '{"fee": NaN}', "JSON has no NaN"),
        ("status", 99, "99 is not the status"),
        ("status", 503, "A 5xx"),
        ("note", "", "required"),
    ],
)
def test_a_bad_completion_is_explained_at_its_field(make_stuck, operator, field, value, cause):
    page = operator.post(url(make_stuck(), "complete"), {**COMPLETION, field: value})
    assert cause in page.context["form"].errors[field][0]
    assert Reservation.objects.indeterminate().exists()


@pytest.mark.parametrize("loser_tries", ["release", "complete"])
def test_the_slower_operator_is_told_who_won(make_stuck, operator, loser_tries):
    stuck = make_stuck()
    operator.post(RELEASE, {"id": stuck.command_id, "note": "not paid"})
    next_attempt = make_stuck()
    address = RELEASE if loser_tries == "release" else url(stuck, "complete")
    page = staff("sam", *EVERYTHING).post(
        address, {"id": stuck.command_id, **COMPLETION}, follow=True
    )
    assert "Nothing was changed: olga already settled" in text(page)
    assert Reservation.objects.indeterminate().get().command_id == next_attempt.command_id


@pytest.mark.parametrize("key", ["completed", KEY])
def test_erasing(one_of_each, operator, key):
    address = url(one_of_each[key], "erase")
    assert "cannot be undone" in text(operator.get(address))
    page = text(operator.post(address, {"note": "privacy request"}, follow=True))
    assert "No body is stored" in page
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


def snapshot():
    return [list(model.objects.order_by("pk").values()) for model in (Record, Reconciliation)]


@pytest.fixture
def addresses(one_of_each, make_stuck):
    """Each page, with the permissions that it needs."""
    reconciliation.release(make_stuck("released"), note="not paid")
    stuck, entry = one_of_each["indeterminate"], f"{AUDIT}{Reconciliation.objects.get().pk}/"
    return {
        RESERVATIONS: {"view_reservation"},
        RECEIPTS: {"view_commandreceipt"},
        AUDIT: {"view_reconciliation"},
        url(stuck): {"view_reservation"},
        url(one_of_each[KEY]): {"view_commandreceipt"},
        f"{entry}change/": {"view_reconciliation"},
        f"{RELEASE}?id={stuck.command_id}": {"view_reservation", "reconcile"},
        url(stuck, "complete"): {"view_reservation", "reconcile"},
        url(one_of_each["completed"], "erase"): {"view_reservation", "erase_response"},
        url(one_of_each[KEY], "erase"): {"view_commandreceipt", "erase_response"},
    }


@pytest.mark.parametrize("missing", EVERYTHING)
def test_each_page_and_post_needs_its_permissions(addresses, one_of_each, missing):
    browser, before = staff("sam", *set(EVERYTHING) - {missing}), snapshot()
    form = {"id": one_of_each["indeterminate"].command_id, **COMPLETION}
    for address, needed in addresses.items():
        assert browser.get(address).status_code == (403 if missing in needed else 200), address
        if missing in needed:
            assert browser.post(address, form).status_code == 403, address
        assert "/admin/login/" in Client().post(address, form)["Location"]
    assert snapshot() == before


def test_a_viewer_changes_nothing_and_sees_no_body(addresses, one_of_each):
    viewer, before = staff("viewer", *VIEW), snapshot()
    for record in one_of_each.values():
        page = text(viewer.get(url(record)))
        assert not [each for each in ("body-secret", "/release/", "/erase/") if each in page]
    selection = {"_selected_action": one_of_each["indeterminate"].pk, "index": 0, "note": "x"}
    page = viewer.post(RESERVATIONS, {"action": "release_selected", **selection}, follow=True)
    assert "happened twice" not in text(page)
    for probe in ("response_body__contains", "response_headers__contains", "fingerprint"):
        assert viewer.get(f"{RECEIPTS}?{urlencode({probe: 'x'})}").status_code == 400
    assert snapshot() == before


def test_even_a_superuser_cannot_add_edit_delete_or_export(addresses, one_of_each, monkeypatch):
    exported = []
    monkeypatch.setitem(admin.site._actions, "export", lambda *args: exported.append(args))
    root, before = staff("root", is_superuser=True), snapshot()
    for page in [address for address in addresses if address.endswith("change/")]:
        listing = page.rsplit("/", 3)[0] + "/"
        for address in (page, page.replace("change/", "delete/"), f"{listing}add/"):
            assert root.post(address, {"post": "yes", "key": "x"}).status_code == 403, address
        for action in ("delete_selected", "export"):
            selection = {"_selected_action": one_of_each[KEY].pk, "select_across": 1, "index": 0}
            root.post(listing, {"action": action, "post": "yes", **selection})
    assert (snapshot(), exported) == (before, [])


def test_users_text_stays_text(serve, new_caller, operator):
    script = "<script>alert(1)</script>"

    def act(request):
        request.idempotency.note(**{script: script})
        raise TimeoutError

    serve(act)
    new_caller(script).post(key=script, path=f"/x/{script}")
    record = Reservation.objects.get()
    pages = [operator.get(RESERVATIONS), operator.get(RELEASE, {"id": record.command_id})]
    form = {"status": 200, "content_type": "text/html", "body": script, "note": script}
    for _ in range(2):  # The second is told of the first.
        pages.append(operator.post(url(record, "complete"), form, follow=True))
    pages += [
        operator.get(AUDIT),
        operator.get(f"{AUDIT}{Reconciliation.objects.get().pk}/change/"),
    ]
    for page in pages:
        assert script in text(page)
        assert script.encode() not in page.content


def test_an_unknown_address_is_no_error(operator):
    for address in (
        f"{RESERVATIONS}nonsense/change/",
        f"{RECEIPTS}{KEY}/erase/",
        f"{RELEASE}?id=%00",
    ):
        assert "Nothing was changed" in text(operator.get(address, follow=True))
    assert not CommandReceipt.objects.exists()
