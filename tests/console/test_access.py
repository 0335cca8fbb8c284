"""Who may see and do what, and what no address or text can break."""

from urllib.parse import urlencode

import pytest
from django.contrib import admin
from django.test import Client

from django_idempotency import reconciliation
from django_idempotency.models import CommandReceipt, Reconciliation, Record, Reservation
from tests.support.api import KEY
from tests.support.console import (
    AUDIT,
    COMPLETION,
    EVERYTHING,
    RECEIPTS,
    RELEASE,
    RESERVATIONS,
    VIEW,
    staff,
    text,
    url,
)

pytestmark = pytest.mark.any_database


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
        url(one_of_each[KEY], "body"): {"view_commandreceipt", "view_response"},
        url(one_of_each[KEY], "erase"): {"view_commandreceipt", "erase_response"},
    }


@pytest.mark.parametrize("missing", EVERYTHING)
@pytest.mark.slow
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
