"""From a customer's request id to a successful retry, in a real browser."""

from unittest import mock

import pytest
from django.contrib.auth.models import User
from model_bakery import baker
from playwright.sync_api import expect, sync_playwright

from example_project.ledger import provider
from example_project.ledger.models import Account
from tests.support.api import KEY, OTHER_KEY, refusal, replayed
from tests.support.concurrency import PATIENCE, in_thread
from tests.support.live import live_server


def resolve_both(chromium, url):
    def find(request_id):
        page.goto(f"{url}/admin/django_idempotency/reservation/")
        page.fill("#searchbar", request_id)
        page.press("#searchbar", "Enter")
        expect(page.locator("#result_list tbody tr")).to_have_count(1)
        page.locator("#result_list tbody a").click()
        expect(page.get_by_text("TimeoutError")).to_be_visible()
        expect(page.get_by_text("bank-7")).to_be_visible()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(f"{url}/admin/")
        page.get_by_label("Username").fill("olga")
        page.get_by_label("Password").first.fill("pw")
        page.get_by_role("button", name="Log in").click()
        expect(page.get_by_role("link", name="Reservations")).to_be_visible()

        find("req-unpaid")
        page.get_by_role("link", name="It did not happen").click()
        page.get_by_label("Note").fill("The provider has no such payout.")
        page.get_by_role("button", name="Release").click()
        expect(page.get_by_text("Released 1 reservation")).to_be_visible()

        find("req-paid")
        page.get_by_role("link", name="It happened").click()
        page.get_by_label("Body").fill('{"provider_reference": "pay_9"')
        page.get_by_label("Note").fill("The provider paid it as pay_9.")
        page.get_by_role("button", name="Complete").click()
        expect(page.get_by_text("not valid JSON")).to_be_visible()
        page.get_by_label("Body").fill('{"provider_reference": "pay_9"}')
        page.get_by_role("button", name="Complete").click()
        expect(page.get_by_text("The provider paid it as pay_9.")).to_be_visible()


@pytest.mark.any_database
def test_an_operator_resolves_a_stuck_payout_each_way(program, alice):
    chromium = program("chromium", "chromium-browser", "google-chrome")
    User.objects.create_superuser("olga", password="pw")
    account = baker.make(Account, owner=alice.user, balance=100)

    def pay_out(key, **options):
        body = {"account": account.pk, "amount": 10, "destination": "bank-7"}
        return alice.post(body, path="/payouts/", key=key, **options)

    with mock.patch.object(provider, "pay", side_effect=TimeoutError):
        for key, request_id in ((KEY, "req-unpaid"), (OTHER_KEY, "req-paid")):
            pay_out(key, headers={"X-Request-Id": request_id})
            assert refusal(pay_out(key)) == (503, "indeterminate")
    with live_server() as url:
        # Playwright runs an event loop, and Django refuses SQL in a thread that has one.
        in_thread(resolve_both, chromium, url).result(PATIENCE * 2)

    ran, stored = pay_out(KEY), pay_out(OTHER_KEY)
    assert (ran.status_code, replayed(ran), ran.json()["provider_reference"]) == (
        201,
        False,
        "pay_1",
    )
    assert (stored.status_code, stored.json()) == (201, {"provider_reference": "pay_9"})
    assert Account.objects.get().balance == 80
