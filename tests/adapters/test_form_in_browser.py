"""The example project's form, in a real browser."""

import threading

import pytest
from django.contrib.auth.models import User
from model_bakery import baker
from playwright.sync_api import expect, sync_playwright

from django_idempotency.models import Record
from example_project.ledger import money
from example_project.ledger.models import Account, Transfer
from tests.support.concurrency import PATIENCE, in_thread
from tests.support.live import live_server

pytestmark = pytest.mark.slow

KEY_FIELD = "[name=idempotency_key]"


def fill_in(page, amount):
    page.select_option("#id_source", label="Current")
    page.select_option("#id_target", label="Savings")
    page.fill("#id_amount", str(amount))


def send(page):
    with page.expect_navigation():
        page.click("button")


@pytest.fixture
def browse(program):
    """Run a function with the form on its page."""
    chromium = program("chromium", "chromium-browser", "google-chrome")
    owner = User.objects.create_user("olga", password="pw")
    for name in ("Current", "Savings"):
        baker.make(Account, owner=owner, name=name, balance=100)

    def drive(steps, address):
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page(base_url=address)
            page.goto("/send/")
            page.fill("#id_username", "olga")
            page.fill("#id_password", "pw")
            send(page)
            steps(page)

    def run(steps, wrap=lambda application: application):
        with live_server(wrap) as address:
            # Playwright runs an event loop, and Django refuses SQL in a thread that has one.
            in_thread(drive, steps, address).result(PATIENCE * 2)

    return run


def test_a_double_click_sends_the_money_once(browse, monkeypatch, events):
    posts, transfer = [], money.transfer
    first_arrived, second_arrived = threading.Event(), threading.Event()

    def counting(application):
        def count(environ, start_response):
            if (environ["REQUEST_METHOD"], environ["PATH_INFO"]) == ("POST", "/send/"):
                posts.append(environ)
                if len(posts) == 2:
                    second_arrived.set()
            return application(environ, start_response)

        return count

    def slow_transfer(**details):
        first_arrived.set()
        assert second_arrived.wait(PATIENCE)
        return transfer(**details)

    def steps(page):
        fill_in(page, 30)
        button = page.locator("button").bounding_box()
        page.mouse.move(button["x"] + 5, button["y"] + 5)
        for count in (1, 2):
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            assert first_arrived.wait(PATIENCE)
        expect(page.locator("h1")).to_have_text("Money sent", timeout=PATIENCE * 1000)

    monkeypatch.setattr(money, "transfer", slow_transfer)
    browse(steps, counting)
    assert (len(posts), Transfer.objects.get().amount) == (2, 30)
    assert Account.objects.get(name="Current").balance == 70
    assert sorted(name for name, _ in events) == ["completed", "replayed"]


@pytest.mark.any_database
def test_reloading_and_going_back(browse):
    def restore(page, key, amount):
        """As a browser does that keeps the page in its history, whatever the headers say."""
        page.go_back()
        assert page.input_value(KEY_FIELD) != key
        page.locator(KEY_FIELD).evaluate("(field, key) => { field.value = key }", key)
        fill_in(page, amount)

    def steps(page):
        fill_in(page, 500)
        send(page)
        expect(page.locator(".errorlist")).to_contain_text("does not hold that much")
        offered = page.input_value(KEY_FIELD)
        page.reload()  # It posts again, and gets the same page.
        assert page.input_value(KEY_FIELD) == offered

        page.goto("/send/?again")
        key = page.input_value(KEY_FIELD)
        fill_in(page, 30)
        send(page)
        receipt = page.url

        restore(page, key, 30)
        send(page)
        assert page.url == receipt

        restore(page, key, 40)
        send(page)
        expect(page.locator("h1")).to_have_text("This form was already sent")

        page.go_back()
        page.reload()
        fill_in(page, 40)
        send(page)
        expect(page.locator("h1")).to_have_text("Money sent")

    browse(steps)
    assert sorted(Transfer.objects.values_list("amount", flat=True)) == [30, 40]
    assert Record.objects.count() == 3
