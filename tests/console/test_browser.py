"""An operator's main paths, in a real browser."""

from unittest import mock

import pytest
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from model_bakery import baker
from playwright.sync_api import expect, sync_playwright

from django_idempotency import reconciliation
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Reconciliation, Reservation
from example_project.ledger import provider
from example_project.ledger.models import Account
from tests.console.test_calls import give_up, page_of
from tests.console.test_tree import collect, troubles
from tests.later.functions import hook
from tests.support.api import KEY, OTHER_KEY, refusal, replayed
from tests.support.checkout import fail, resumable
from tests.support.concurrency import PATIENCE, in_thread
from tests.support.console import AUDIT, CALLS, RECEIPTS, RELEASE, RESERVATIONS, url
from tests.support.live import live_server

pytestmark = pytest.mark.slow

PHONE, DESKTOP = {"width": 375, "height": 740}, {"width": 1280, "height": 800}


def log_in(page):
    page.fill("#id_username", "olga")
    page.fill("#id_password", "pw")
    with page.expect_navigation():
        page.press("#id_password", "Enter")


@pytest.fixture
def browse(program):
    """Run a function with a page on which olga has logged in."""
    chromium = program("chromium", "chromium-browser", "google-chrome")
    User.objects.create_superuser("olga", password="pw")

    def drive(steps, address, options):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)
            page = browser.new_page(base_url=address, **options)
            page.goto("/admin/")
            log_in(page)
            steps(page)

    def run(steps, **options):
        with live_server() as address:
            # Playwright runs an event loop, and Django refuses SQL in a thread that has one.
            in_thread(drive, steps, address, options).result(PATIENCE * 2)

    return run


def meanwhile(function):
    in_thread(function).result(PATIENCE)


def search(page, term):
    page.goto(RESERVATIONS)
    page.fill("#searchbar", term)
    with page.expect_navigation():
        page.press("#searchbar", "Enter")


def release_ticked(page):
    page.select_option("select[name=action]", "release_selected")
    page.click("button[name=index]")


def test_a_stuck_payout_is_settled_each_way_on_a_phone(browse, alice):
    account = baker.make(Account, owner=alice.user, balance=100)

    def pay_out(key, **options):
        body = {"account": account.pk, "amount": 10, "destination": "bank-7"}
        return alice.post(body, path="/payouts/", key=key, **options)

    def find(page, pasted):
        search(page, pasted)
        page.locator("#result_list tbody a").click()
        expect(page.get_by_text("TimeoutError")).to_be_visible()
        expect(page.get_by_text("bank-7")).to_be_visible()

    def steps(page):
        expect(page.get_by_role("link", name="Indeterminate 2")).to_be_visible()
        find(page, "req-unpaid")
        assert page.get_by_role("link", name="It happened").bounding_box()["height"] >= 44
        page.get_by_role("link", name="It did not happen").click()
        page.get_by_label("Note").fill("The provider has no such payout.")
        assert page.get_by_role("button", name="Release").bounding_box()["height"] >= 44
        page.get_by_role("button", name="Release").click()
        expect(page.get_by_text(f"Released {KEY}.")).to_be_visible()

        find(page, f"`{OTHER_KEY}`")
        page.get_by_role("link", name="It happened").click()
        page.get_by_label("Note").fill("The provider paid it as pay_9.")
        for body, answer in (
            ("", "The body is empty"),
            ('{"provider_reference": "pay_9"', "not valid JSON"),
            ('{"provider_reference": "pay_9"}', "What a retry will get"),
        ):
            page.fill("#id_body", body)
            page.get_by_role("button", name="Preview").click()
            expect(page.get_by_text(answer)).to_be_visible()
        page.get_by_role("button", name="Complete").click()
        expect(page.get_by_text("A retry will get what you wrote.")).to_be_visible()

    with mock.patch.object(provider, "pay", side_effect=TimeoutError):
        for key, request_id in ((KEY, "req-unpaid"), (OTHER_KEY, "req-paid")):
            pay_out(key, headers={"X-Request-Id": request_id})
            assert refusal(pay_out(key)) == (503, "indeterminate")
    browse(steps, viewport=PHONE)

    ran, stored = pay_out(KEY), pay_out(OTHER_KEY)
    assert (ran.status_code, replayed(ran)) == (201, False)
    assert (stored.status_code, stored.json()) == (201, {"provider_reference": "pay_9"})
    assert Account.objects.get().balance == 80


def test_a_bulk_release_in_a_second_database(browse, make_stuck, settings):
    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    stale, *_others = (make_stuck(key, using="other") for key in ("stale", "a", "b"))

    def steps(page):
        search(page, "alice")
        page.get_by_role("link", name="Reservations (other)").click()
        page.check("#action-toggle")
        meanwhile(Session.objects.all().delete)
        release_ticked(page)
        expect(page.get_by_text("Your session had ended")).to_be_visible()
        log_in(page)

        page.check("#action-toggle")
        meanwhile(lambda: reconciliation.release(stale, note="not paid", by="sam"))
        meanwhile(lambda: make_stuck("stale", using="other"))
        release_ticked(page)
        expect(page.get_by_text("Left out: sam already settled stale")).to_be_visible()
        expect(page.get_by_text("You are releasing 2 reservations")).to_be_visible()
        page.get_by_label("Note").fill("The provider was down.")
        page.get_by_role("button", name="Release").click()
        expect(page.locator("#result_list tbody code")).to_have_text(["stale"])

        page.goto(f"{AUDIT}?database=other&operator=olga")
        page.get_by_label("From").fill("2020-01-01")
        with page.expect_navigation():
            page.get_by_role("button", name="Show these days").click()
        expect(page.get_by_text("2 audit entries")).to_be_visible()

    browse(steps, viewport=DESKTOP)
    assert [each.key for each in Reservation.objects.using("other")] == ["stale"]


def test_a_step_is_settled_from_its_operations_page(browse):
    attempt = resumable(
        lambda op: [
            op.step("order", lambda: 7, mode="receipt"),
            op.step("mail", fail, mode="reservation"),
        ]
    )

    def steps(page):
        search(page, "checkout")
        page.locator("#result_list tbody a").click()
        expect(page.locator(".idempotency-steps a")).to_have_text(["order", "mail"])
        expect(page.locator(".needs-a-person a")).to_have_text("mail")
        page.get_by_label("The name that the code gives").fill("charge")
        page.get_by_role("button", name="Show its key").click()
        expect(page.get_by_text('downstream_key("charge")')).to_be_visible()
        page.get_by_role("link", name="It happened").click()
        page.get_by_label("Result").fill('"msg_9"')
        page.get_by_label("Note").fill("The mail server's log has it.")
        page.get_by_role("button", name="Preview").click()
        page.get_by_role("button", name="Complete").click()
        expect(page.get_by_text("a retry resumes it")).to_be_visible()
        expect(page.locator(".needs-a-person")).to_have_count(0)

    with pytest.raises(TimeoutError):
        attempt()
    browse(steps, viewport=PHONE)
    assert attempt() == [7, "msg_9"]


def test_given_up_calls_are_retried_in_bulk_and_discarded_singly(browse):
    give_up("a", "b", "c")

    def steps(page):
        page.get_by_role("link", name="Calls given up 3").click()
        page.get_by_label("Select a", exact=True).check()
        page.get_by_label("Select b", exact=True).check()
        page.select_option("select[name=action]", label="Try again")
        page.click("button[name=index]")
        page.get_by_label("Note").fill("The provider is back.")
        page.get_by_role("button", name="Try again").click()
        expect(page.get_by_text("2 calls are due now.")).to_be_visible()

        page.locator("#result_list tbody a").click()
        page.get_by_role("link", name="Discard").click()
        page.get_by_label("Note").fill("The order was cancelled.")
        page.get_by_role("button", name="Discard").click()
        expect(page.get_by_text("1 call was discarded.")).to_be_visible()

    browse(steps, viewport=PHONE)
    assert sorted(call.key for call in QueuedCall.objects.due()) == ["a", "b"]
    assert QueuedCall.objects.count() == 2


def test_all_of_a_functions_calls_are_retried_with_a_double_click(browse):
    give_up(*range(140))
    give_up("other", function=hook)

    def steps(page):
        page.get_by_role("link", name="Calls given up 141").click()
        page.get_by_role("link", name="receipt (140)").click()
        page.get_by_role("link", name="Try all of these again").click()
        assert page.evaluate("document.body.scrollHeight") < 2 * DESKTOP["height"]
        page.get_by_label("Note").fill("The provider is back.")
        page.get_by_role("button", name="Try again").dblclick()
        expect(page.locator(".messagelist li")).to_have_text(["140 calls are due now."])

    browse(steps, viewport=DESKTOP)
    assert QueuedCall.objects.due().count() == 140


def test_a_failing_mail_is_reached_from_its_order(browse, monkeypatch):
    monkeypatch.setitem(troubles, ("mail", 7), ConnectionError("The mail server is down."))
    collect(7)
    run_due()
    address = url(collect.record(7))

    def steps(page):
        page.goto(address)
        expect(page.locator("#caused")).to_contain_text('"refused"')
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        page.locator("#unfinished").get_by_role("link", name="tree.mail").click()
        expect(page.get_by_text("The mail server is down.").first).to_be_visible()
        page.get_by_role("link", name="tree.collect").click()
        expect(page.locator("#unfinished")).to_be_visible()

    browse(steps, viewport=PHONE)


@pytest.mark.any_database
@pytest.mark.parametrize("language", ["en", "pt-BR"])
def test_no_page_is_wider_than_the_screen(browse, one_of_each, make_stuck, language):
    done = make_stuck("K" * 255, path="/x/" + "p" * 300)
    note = "n" * 200
    reconciliation.complete(done, status=201, body=[note], note=note, by="o" * 40 + "@example.com")
    stuck, entry = one_of_each["indeterminate"], Reconciliation.objects.get()
    give_up("C" * 255)
    addresses = [
        *(CALLS, page_of("C" * 255)),
        *("/admin/", f"{RESERVATIONS}?state=all", RECEIPTS, AUDIT, f"{AUDIT}{entry.pk}/change/"),
        *(
            url(done),
            url(done, "erase"),
            url(stuck, "complete"),
            f"{RELEASE}?id={stuck.command_id}",
        ),
    ]
    too_wide = """() => [...document.querySelectorAll("html, .idempotency-page, .results")]
        .filter(each => each.scrollWidth > each.clientWidth).length"""

    def steps(page):
        for address in addresses:
            page.goto(address)
            for size in (PHONE, DESKTOP):
                page.set_viewport_size(size)
                assert page.evaluate(too_wide) == 0, (address, size)

    browse(steps, locale=language)
