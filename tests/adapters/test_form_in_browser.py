"""Forms in Chromium and Firefox, with and without the back/forward cache."""

import threading
from importlib.resources import files

import pytest
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.template import engines
from model_bakery import baker

from django_idempotency import idempotent, presets
from example_project.ledger.models import Account, Transfer
from tests.app.models import Entry
from tests.support import browsers
from tests.support.concurrency import PATIENCE
from tests.support.live import live_server

pytestmark = [pytest.mark.slow, pytest.mark.any_database]

SEND = "document.querySelector('button').click()"
BACK = "history.back()"
FOLLOW_LINK = "document.querySelector('main a').click()"
# Firefox cancels a page's requests when a navigation begins.
ONCE_HELD = "(function ask() { return fetch('/held').catch(ask) })()"
PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}
with_and_without_cache = pytest.mark.parametrize(
    "tab", ["chromium", "chromium cached", "firefox", "firefox cached"], indirect=True
)
in_each_browser = pytest.mark.parametrize("tab", ["chromium", "firefox"], indirect=True)


@pytest.fixture(scope="module")
def tab(request, program):
    name, _, cached = request.param.partition(" ")
    with getattr(browsers, name)(program(*PROGRAMS[name]), back_forward_cache=bool(cached)) as tab:
        tab.is_cached, tab.name = bool(cached), name
        yield tab


class Network:
    """Stands between browser and site. A page learns from /held that an answer is being held."""

    def __init__(self, *, is_cached):
        self.is_cached, self.posts = is_cached, 0
        self.hold_next = self.lose_next = None
        self.is_holding, self.let_go = threading.Event(), threading.Event()

    def __call__(self, application):
        def relay(environ, start_response):
            method, path, start = environ["REQUEST_METHOD"], environ["PATH_INFO"], []
            if path in ("/held", "/favicon.ico"):
                assert path != "/held" or self.is_holding.wait(PATIENCE)
                start_response("204 No Content", [])
                return []
            body = application(environ, lambda *args: start.extend(args))
            self.posts += method == "POST"
            if method == self.hold_next:
                self.hold_next = None
                self.is_holding.set()
                assert self.let_go.wait(PATIENCE)
            if method == self.lose_next:
                self.lose_next = None
                start_response("504 Gateway Timeout", [("Content-Type", "text/html")])
                return [b"<h1>Gateway timeout</h1>"]
            # A page that may not be stored stays out of the back/forward cache.
            hidden = "Cache-Control" if self.is_cached else ""
            start_response(start[0], [each for each in start[1] if each[0] != hidden])
            return body

        return relay


@pytest.fixture
def network(tab):
    """The tab is at the example's form, and logged in."""
    owner = User.objects.create_user("olga", password="pw")
    for name in ("Current", "Savings"):
        baker.make(Account, owner=owner, name=name, balance=100)
    network = Network(is_cached=tab.is_cached)
    with live_server(network) as address:
        tab.leave(f"location = '{address}/send/'")
        tab.leave(f"id_username.value = 'olga'; id_password.value = 'pw'; {SEND}")
        network.posts = 0
        yield network
        network.let_go.set()


def enter(amount):
    return f"id_source.selectedIndex = 1; id_target.selectedIndex = 2; id_amount.value = {amount};"


def transfers():
    return sorted(Transfer.objects.values_list("amount", flat=True))


def after_a_double_clicks_time(tab):
    tab.evaluate("void (window.since = Date.now())")
    tab.wait_for("Date.now() - since > 500")


@with_and_without_cache
def test_back_repeats_the_same_answers_and_saves_new_ones(tab, network):
    tab.evaluate("void addEventListener('pageshow', event => window.wasCached = event.persisted)")
    tab.leave(enter(30) + SEND)
    receipt = tab.text()
    assert "Current now holds 70 cents" in receipt

    after_a_double_clicks_time(tab)
    tab.leave(BACK)
    assert tab.evaluate("!!window.wasCached") == tab.is_cached
    tab.leave(enter(30) + SEND)
    assert (tab.text(), transfers()) == (receipt, [30])

    tab.leave(BACK)
    tab.leave(enter(10) + SEND)
    assert transfers() == [10, 30]

    tab.leave(FOLLOW_LINK)
    tab.leave(enter(30) + SEND)
    assert transfers() == [10, 30, 30]

    tab.leave("history.go(-3)")
    tab.leave(enter(10) + SEND)
    assert transfers() == [10, 30, 30]


@with_and_without_cache
@pytest.mark.parametrize("slow", ["POST", "GET"], ids=["the answer", "where it redirects"])
def test_a_reload_during_a_slow_answer_keeps_the_key(tab, network, slow):
    network.hold_next = slow
    tab.leave(f"{enter(30)} {SEND}; {ONCE_HELD}.then(() => location.reload())")
    after_a_double_clicks_time(tab)
    tab.leave(enter(30) + SEND)
    assert ("Money sent" in tab.text(), network.posts, transfers()) == (True, 2, [30])


@with_and_without_cache
def test_a_change_before_any_answer_is_refused_with_a_link_that_works(tab, network):
    tab.leave(enter(500) + SEND)
    assert "does not hold that much" in tab.text()
    network.lose_next = "POST"
    tab.leave(enter(30) + SEND)
    tab.leave("location = '/send/'")
    tab.leave(enter(40) + SEND)
    assert ("This form was already sent" in tab.text(), transfers()) == (True, [30])
    tab.leave(FOLLOW_LINK)
    tab.leave(enter(40) + SEND)
    assert transfers() == [30, 40]


@in_each_browser
@pytest.mark.parametrize("script", ["with", "without"])
def test_a_double_click_sends_the_money_once(tab, network, settings, script):
    if script == "without":
        settings.STATIC_URL = "/nowhere/"
        tab.leave("location.reload()")
    assert tab.evaluate("!!window.djangoIdempotency") == (script == "with")
    network.hold_next = "POST"
    tab.leave(f"{enter(30)} {SEND}; {ONCE_HELD}.then(() => {SEND})")
    assert ("Money sent" in tab.text(), network.posts, transfers()) == (True, 2, [30])


HTMX = {
    "form": '<form hx-post="/x/" hx-target="#saved" hx-swap="beforeend">%s<button>Add</button>',
    "button": '<form>%s<button hx-post="/x/" hx-target="#saved" hx-swap="beforeend">Add</button>',
}


@in_each_browser
@pytest.mark.parametrize("sender", HTMX)
def test_a_form_that_stays_on_its_page(tab, network, mount, sender):
    htmx = files("django_htmx") / "static/django_htmx/htmx-2.min.js"
    fields = "{% csrf_token %}{% idempotency_key %}<input name=amount id=id_amount>"
    page = (
        "{% load idempotency %}<script src=/htmx></script><p id=saved></p>" + HTMX[sender] % fields
    )

    @idempotent(presets.FORM)
    def add(request):
        if request.method == "POST":
            return HttpResponse(f"{Entry.objects.create(amount=request.POST['amount']).amount};")
        return HttpResponse(engines["django"].from_string(page).render(request=request))

    def send(amount, then):
        tab.evaluate(f"void (id_amount.value = {amount}, {SEND})")
        tab.wait_for(f"!document.querySelector('.htmx-request') && {then}")

    mount(add)
    mount(lambda request: HttpResponse(htmx.read_bytes(), content_type="text/javascript"), "htmx")
    tab.leave("location = '/x/'")
    send(1, "saved.innerText == '1;'")
    send(2, "saved.innerText == '1;2;'")
    after_a_double_clicks_time(tab)
    send(2, "saved.innerText == '1;2;2;'")

    after_a_double_clicks_time(tab)
    copy = "document.forms[0].replaceWith(document.forms[0].cloneNode(true))"
    tab.evaluate(f"void ({copy}, htmx.process(document.body))")  # As its own history does.
    send(2, "saved.innerText == '1;2;2;2;'")

    # The second click of this double click comes after the answer.
    again = f"addEventListener('htmx:afterOnLoad', () => {SEND}, {{once: true}})"
    tab.evaluate(f"void (Date.now = (now => () => now)(Date.now()), {again})")
    send(3, "saved.innerText == '1;2;2;2;3;3;'")

    network.lose_next = "POST"
    send(4, "true")
    send(5, "document.body.innerText.includes('This form was already sent')")
    assert sorted(Entry.objects.values_list("amount", flat=True)) == [1, 2, 2, 3, 4]
    tab.leave(FOLLOW_LINK)
    send(5, "saved.innerText == '5;'")
