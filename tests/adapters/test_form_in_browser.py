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
from tests.support.servers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.any_database]

SEND = "document.querySelector('button').click()"
ALREADY = "had been sent already"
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


@with_and_without_cache
def test_back_repeats_the_same_answers_and_says_so(tab, network):
    tab.evaluate("void addEventListener('pageshow', event => window.wasCached = event.persisted)")
    tab.leave(enter(30) + SEND)
    assert ALREADY not in tab.text()
    tab.leave(BACK)
    assert tab.evaluate("!!window.wasCached") == tab.is_cached
    tab.leave(enter(30) + SEND)
    assert ALREADY in tab.text()
    assert transfers() == [30]


@with_and_without_cache
def test_back_with_other_answers_is_a_new_transfer(tab, network):
    tab.leave(enter(5) + SEND)
    tab.leave(FOLLOW_LINK)
    tab.leave(enter(2) + SEND)
    tab.leave(BACK)
    tab.leave(enter(5) + SEND)
    assert ALREADY not in tab.text()
    assert transfers() == [2, 5, 5]


@pytest.mark.parametrize("tab", ["chromium", "chromium cached", "firefox cached"], indirect=True)
def test_so_it_is_on_a_page_that_showed_an_error(tab, network):
    tab.leave(enter(500) + SEND)
    tab.leave(enter(30) + SEND)
    tab.go_back_to_a_post()
    tab.leave(enter(10) + SEND)
    assert transfers() == [10, 30]


@with_and_without_cache
@pytest.mark.parametrize("stop", ["", "stop();"], ids=["clicks again", "stops and clicks again"])
def test_a_click_while_the_confirmation_loads_sends_nothing_more(tab, network, stop):
    network.hold_next = "GET"
    tab.leave(f"{enter(30)} {SEND}; {ONCE_HELD}.then(() => {{ {stop} {SEND} }})")
    assert ALREADY in tab.text()
    assert network.posts == 2
    assert transfers() == [30]


@with_and_without_cache
@pytest.mark.parametrize("slow", ["POST", "GET"], ids=["the answer", "where it redirects"])
def test_a_reload_during_a_slow_answer_keeps_the_key(tab, network, slow):
    network.hold_next = slow
    tab.leave(f"{enter(30)} {SEND}; {ONCE_HELD}.then(() => location.reload())")
    tab.leave(enter(30) + SEND)
    assert ("Money sent" in tab.text(), network.posts, transfers()) == (True, 2, [30])


@with_and_without_cache
def test_a_change_before_any_answer_is_refused_with_a_link_that_works(tab, network):
    network.hold_next = "POST"
    tab.leave(f"{enter(30)} {SEND}; {ONCE_HELD}.then(() => {{ {enter(40)} {SEND} }})")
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


TARGET = 'hx-target="#saved" hx-swap="beforeend"'
HTMX = {
    "form": (2, f'<form hx-post="/x/" {TARGET}>%s<button>Add</button>'),
    "data-hx-post": (2, f'<form data-hx-post="/x/" {TARGET}>%s<button>Add</button>'),
    "button": (2, f'<form>%s<button hx-post="/x/" {TARGET}>Add</button>'),
    "outside": (2, f'<form id=f>%s</form><button hx-post="/x/" hx-include="#f" {TARGET}>Add'),
    "hx-action": (4, f'<form hx-action="/x/" hx-method="post" {TARGET}>%s<button>Add</button>'),
    "outside in 4": (4, f'<form id=f>%s</form><button hx-post="/x/" hx-include="#f" {TARGET}>Add'),
}


@in_each_browser
@pytest.mark.parametrize("sender", HTMX)
def test_a_form_that_stays_on_its_page(tab, network, mount, sender):
    version, form = HTMX[sender]
    htmx = files("django_htmx") / f"static/django_htmx/htmx-{version}.min.js"
    fields = "{% csrf_token %}{% idempotency_key %}<input name=amount id=id_amount>"
    page = "{% load idempotency %}<script src=/htmx></script><p id=saved></p>" + form % fields

    @idempotent(presets.FORM)
    def add(request):
        if request.method == "POST":
            return HttpResponse(f"{Entry.objects.create(amount=request.POST['amount']).amount};")
        return HttpResponse(engines["django"].from_string(page).render(request=request))

    def click(then):
        posts = network.posts
        tab.evaluate(f"void {SEND}")
        wait_until(lambda: network.posts > posts, "the post")
        tab.wait_for(f"!document.querySelector('.htmx-request') && {then}")

    def send(amount, then):
        typed = "id_amount.dispatchEvent(new Event('input', {bubbles: true}))"
        tab.evaluate(f"void (id_amount.value = {amount}, {typed})")
        click(then)

    mount(add)
    mount(lambda request: HttpResponse(htmx.read_bytes(), content_type="text/javascript"), "htmx")
    tab.leave("location = '/x/'")
    send(1, "saved.innerText == '1;'")
    send(1, "saved.innerText == '1;1;'")
    send(2, "saved.innerText == '1;1;2;'")
    # The second click of this double click comes after the answer.
    click(f"document.body.innerText.includes('{ALREADY}')")

    network.lose_next = "POST"
    send(4, "true")
    send(5, "document.body.innerText.includes('This form was already sent')")
    assert sorted(Entry.objects.values_list("amount", flat=True)) == [1, 1, 2, 4]
    tab.leave(FOLLOW_LINK)
    send(5, "saved.innerText == '5;'")


@in_each_browser
def test_the_answer_to_another_request_does_not_split_a_double_click(tab, network):
    tab.evaluate(f"""void (() => {{
        {enter(30)}
        document.querySelector("button").name = "send";
        window.quote = new FormData(document.forms[0]);
        dispatchEvent(new CustomEvent("htmx:configRequest", {{detail: {{formData: quote}}}}));
    }})()""")
    answer_the_quote = """dispatchEvent(new CustomEvent("htmx:beforeOnLoad", {detail: {
        requestConfig: {formData: quote}, xhr: {status: 200, getResponseHeader: () => null}
    }}))"""
    network.hold_next = "POST"
    tab.leave(f"{SEND}; {ONCE_HELD}.then(() => {{ {answer_the_quote}; {SEND} }})")
    assert network.posts == 2
    assert transfers() == [30]


@in_each_browser
def test_a_script_that_sends_the_form_itself_says_when_it_is_answered(tab, network):
    tab.evaluate("""void document.forms[0].addEventListener("submit", async (event) => {
        event.preventDefault();
        await fetch("", {method: "POST", body: new FormData(event.target)});
        event.target.dispatchEvent(new Event("idempotency:answered"));
        window.answers = (window.answers ?? 0) + 1;
    })""")
    for number, amount in enumerate([10, 20], 1):
        tab.evaluate(f"void (() => {{ {enter(amount)} {SEND} }})()")
        tab.wait_for(f"window.answers == {number}")
    assert transfers() == [10, 20]
