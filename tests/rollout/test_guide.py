"""The rollout guide, followed from its first step to its last."""

import shlex
from io import StringIO

import pytest
from django.contrib.auth.models import Group
from django.core.management import CommandError, call_command
from django.urls import path
from playwright.sync_api import expect, sync_playwright
from rest_framework.authentication import SessionAuthentication
from rest_framework.permissions import AllowAny
from rest_framework.renderers import BrowsableAPIRenderer, JSONRenderer
from rest_framework.response import Response

from django_idempotency import presets, protect, signals
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.rollout.test_protect import Plain, function, happens_once, routed
from tests.support.api import Entries, refusal, write_then
from tests.support.concurrency import PATIENCE, in_thread
from tests.support.live import live_server
from tests.support.manual import examples

pytestmark = pytest.mark.any_database

PAGE = "docs/rollout.md"
PATTERNS = [
    path("login/", Plain.as_view(permission_classes=[AllowAny]), name="login"),
    path("reports/export/", function, name="report-sales"),
    path("transfers/", function, name="transfer"),
]


def run(word, **names):
    (code,) = [code for code in examples(PAGE) if word in code]
    exec(code, names)
    return names


def manage(line):
    out = StringIO()
    call_command(*shlex.split(line.removeprefix("python manage.py ")), stdout=out)
    return out.getvalue()


def test_the_five_steps(route, alice, new_caller, caplog):
    (listing, guarding), (before, after) = examples(PAGE, "sh"), examples(PAGE, "text")
    route(PATTERNS)
    assert manage(listing) == before
    with pytest.raises(CommandError):
        manage(guarding)

    route(run("protect(", urlpatterns=PATTERNS)["urlpatterns"])
    assert happens_once(alice, "/transfers/")
    assert not happens_once(alice, "/reports/export/")

    caplog.set_level("INFO", "rollout")
    receiver = run("key_missing")["log_missing_key"]
    try:
        assert alice.post(path="/transfers/", key=None).status_code == 201
    finally:
        signals.key_missing.disconnect(receiver)
    assert caplog.messages == ["alice sent no key to transfer"]

    route(protect(PATTERNS, run("is_ready")["API_POLICY"], exclude=["login", "report-*"]))
    alice.user.groups.add(Group.objects.create(name="sends-keys"))
    assert refusal(alice.post(path="/transfers/", key=None)) == (400, "key_required")
    assert new_caller("bob").post(path="/transfers/", key=None).status_code == 201
    client = run("with_keys")["api_client"].__wrapped__()
    assert client.post("/transfers/", headers=alice.headers).status_code == 201

    assert manage(guarding) == after


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, 1),
        ({"mode": "receipt", "commit_client_errors": False}, 0),
        ({"mode": "receipt", "commit_client_errors": True}, 1),
    ],
)
def test_under_a_receipt_a_4xx_without_a_key_rolls_back(fields, kept, route, policy, alice):
    decline = write_then(lambda request: Response(status=402))
    view = type("Declining", (Plain,), {"post": staticmethod(decline)})
    route(protect([path("x/", view.as_view())], policy.replace(**fields)))
    assert (alice.post(key=None).status_code, Entry.objects.count()) == (402, kept)


@pytest.mark.slow
def test_the_browsable_api_sends_keys(route, settings, tmp_path, program, client, alice):
    class Browsable(Entries):
        authentication_classes = [SessionAuthentication]
        renderer_classes = [JSONRenderer, BrowsableAPIRenderer]

    def submit(page, button, status):
        page.evaluate("document.body.dataset.old = ''")
        page.click(button)
        expect(page.locator("body:not([data-old]) .response-info")).to_contain_text(status)
        page.wait_for_function("document.readyState == 'complete' && $._data($('form')[0]).events")

    def browse(chromium, address, session):
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page(base_url=address)
            page.context.add_cookies([{"name": "sessionid", "value": session, "url": address}])
            page.goto("/x/")
            for _ in range(2):
                page.fill("input[name=amount]", "5")
                submit(page, "#post-object-form button", "201 Created")
            page.click("a[name=raw-tab]")
            page.fill("textarea[name=_content]", '{"amount": 6}')
            submit(page, "#post-generic-content-form button", "201 Created")
            page.goto(f"/x/{in_thread(Entry.objects.last).result(PATIENCE).pk}/")
            page.click("a[name=html-tab]")
            page.fill("input[name=amount]", "7")
            submit(page, "#put-object-form button", "200 OK")

    (tmp_path / "rest_framework").mkdir()
    (tmp_path / "rest_framework/api.html").write_text(*examples(PAGE, "html"))
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    route(protect(routed(Browsable), presets.RECEIPT))
    client.force_login(alice.user)
    chromium = program("chromium", "chromium-browser", "google-chrome")
    with live_server() as address:
        in_thread(browse, chromium, address, client.session.session_key).result(PATIENCE * 2)
    assert sorted(Entry.objects.values_list("amount", flat=True)) == [5, 5, 7]
    assert Record.objects.count() == 4
