"""HTML forms under `presets.FORM`, as a browser posts them."""

import html
import re
from datetime import timedelta
from secrets import token_urlsafe
from uuid import UUID, uuid4

import django
import pytest
from django import forms
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.contrib.messages import get_messages
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import OperationalError
from django.http import HttpResponse, StreamingHttpResponse
from django.middleware.csrf import rotate_token
from django.shortcuts import redirect
from django.template import engines
from django.test import Client
from django.utils.module_loading import import_string
from django.views.decorators.csrf import csrf_exempt
from django.views.generic import CreateView
from rest_framework.views import APIView

from django_idempotency import idempotent, presets, scopes
from django_idempotency.models import Record
from example_project.ledger.models import Account, Transfer
from tests.app.models import Entry
from tests.manual.test_docs import example
from tests.support.api import KEY, Handler, failing_claims, replayed, write_then
from tests.support.concurrency import at_once, held_in_handler
from tests.support.manual import examples

PAGE = "{% load idempotency %}<form>{% csrf_token %}{% idempotency_key %}{{ form }}</form>"
URLENCODED = "application/x-www-form-urlencoded"


def template(source=PAGE):
    return engines["django"].from_string(source)


def hidden_fields(page):
    return dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]+)"', page.content.decode()))


def heading(response):
    assert response["Content-Type"] == "text/html; charset=utf-8"
    return response.status_code, re.search("<h1>(.*)</h1>", response.content.decode())[1]


class Visitor:
    """Has loaded the form at /x/, and posts that one copy of it."""

    def __init__(self, user=None):
        self.client = Client(enforce_csrf_checks=True, raise_request_exception=False)
        if user:
            self.client.force_login(user)
        self.fields = {**hidden_fields(self.client.get("/x/")), "amount": 10}

    def post(self, **changes):
        fields = {**self.fields, **changes}
        return self.client.post("/x/", {k: v for k, v in fields.items() if v is not None})


def create_and_redirect(request):
    return redirect(f"/done/{Entry.objects.create().pk}/")


@pytest.fixture
def serve(mount):
    def add(act=create_and_redirect, around=lambda view: view, **fields):
        handler = Handler(act)

        @idempotent(presets.FORM, **fields)
        def view(request):
            if request.method == "POST":
                return handler(request)
            return HttpResponse(template().render(request=request))

        mount(around(view))
        return handler

    return add


def test_the_tag_gives_a_new_uuid_each_time():
    twice = template("{% load idempotency %}{% idempotency_key %}{% idempotency_key %}")
    pattern = r'<input type="hidden" name="idempotency_key" value="([^"]+)">'
    keys = re.findall(pattern, twice.render() + twice.render())
    assert [UUID(key).version for key in set(keys)] == [4] * 4


@pytest.mark.parametrize("who", ["user", "guest", "guest with the secret in a session"])
def test_a_double_click_makes_one_row_and_two_redirects(
    atomic_requests, serve, settings, alice, who
):
    settings.CSRF_USE_SESSIONS = "session" in who
    serve()
    visitor = Visitor(alice.user if who == "user" else None)
    responses = at_once(visitor.post, visitor.post)
    location = f"/done/{Entry.objects.get().pk}/"
    assert [(each.status_code, each["Location"]) for each in responses] == [(302, location)] * 2
    record = Record.objects.get()
    assert (record.mode, record.key) == ("receipt", visitor.fields["idempotency_key"])
    assert abs(record.expires_at - record.completed_at - timedelta(hours=24)).seconds < 1


def test_the_csrf_token_is_no_part_of_the_request(serve):
    serve()
    visitor = Visitor()
    visitor.post()
    token = hidden_fields(visitor.client.get("/x/"))["csrfmiddlewaretoken"]
    assert token != visitor.fields["csrfmiddlewaretoken"]
    assert replayed(visitor.post(csrfmiddlewaretoken=token))


def test_an_invalid_form_commits_and_comes_back_with_a_new_key(atomic_requests, mount):
    @mount
    @idempotent(presets.FORM)
    class View(CreateView):
        form_class = forms.modelform_factory(Entry, fields=["amount"])
        success_url = "/done/"

        def get_template_names(self):
            return template()

    visitor = Visitor()
    first, second = visitor.post(amount="ten"), visitor.post(amount="ten")
    assert (first.status_code, second.content, replayed(second)) == (200, first.content, True)
    assert visitor.post(amount=10).status_code == 409
    assert visitor.post(**hidden_fields(first)).status_code == 302
    assert Entry.objects.get().amount == 10


def test_a_4xx_frees_the_key_and_rolls_back(serve):
    decline = write_then(lambda request: HttpResponse(status=422))
    handler = serve(decline, commit_client_errors=False)
    visitor = Visitor()
    assert (visitor.post().status_code, Entry.objects.count()) == (422, 0)
    handler.act = create_and_redirect
    assert visitor.post(amount=11).status_code == 302


def test_an_upload(serve):
    serve(lambda request: HttpResponse(request.FILES["file"].read()))
    visitor = Visitor()
    first, second, changed = (
        visitor.post(file=SimpleUploadedFile("a.txt", text)) for text in (b"one", b"one", b"two")
    )
    assert (first.content, replayed(second), changed.status_code) == (b"one", True, 409)


@pytest.mark.parametrize("in_sessions", [False, True])
def test_visitors_who_got_one_key_from_a_cache_are_apart(serve, settings, alice, in_sessions):
    settings.CSRF_USE_SESSIONS = in_sessions
    serve()
    visitors = [Visitor(), Visitor(), Visitor(alice.user)]
    first, again = (
        [each.post(idempotency_key=KEY).headers["Location"] for each in visitors] for _ in "12"
    )
    assert (len(set(first)), again) == (3, first)


def test_a_user_is_one_caller_in_any_browser(serve, alice):
    serve()
    assert [replayed(Visitor(alice.user).post(idempotency_key=KEY)) for _ in "12"] == [False, True]


def test_the_projects_scope_names_a_user_but_not_a_guest(serve, settings, new_caller):
    settings.IDEMPOTENCY_SCOPE = "tests.http.test_scopes.one_company"
    serve()
    visitors = [Visitor(new_caller("a").user), Visitor(new_caller("b").user), Visitor()]
    assert [replayed(each.post(idempotency_key=KEY)) for each in visitors] == [False, True, False]


def test_the_scope_is_the_secret_that_came_though_it_is_rotated(serve):
    serve(around=lambda view: lambda request: (rotate_token(request), view(request))[1])
    secret = "s" * 32
    for is_replay in (False, True):
        browser = Client(enforce_csrf_checks=True, headers={"Cookie": f"csrftoken={secret}"})
        response = browser.post("/x/", {"csrfmiddlewaretoken": secret, "idempotency_key": KEY})
        assert (response.status_code, replayed(response)) == (302, is_replay)
    assert secret not in str(Record.objects.values().get())


@pytest.mark.parametrize("why", ["exempt", "no middleware", "no cookie"])
def test_a_guest_without_a_verified_secret_is_refused(serve, settings, why):
    handler = serve(around=csrf_exempt) if why == "exempt" else serve()
    if why == "no middleware":
        settings.MIDDLEWARE = []
    browser = Client(headers={} if why == "no cookie" else {"Cookie": f"csrftoken={'s' * 32}"})
    response = browser.post("/x/", {"idempotency_key": KEY})
    assert (heading(response), handler.runs) == ((400, "This form could not be accepted"), 0)
    assert b"verified CSRF token" in response.content


def test_a_scope_of_the_policys_own_needs_no_secret(serve):
    serve(around=csrf_exempt, scope=scopes.shared("kiosk"))
    sent = f"idempotency_key={KEY}"
    assert [replayed(Client().post("/x/", sent, URLENCODED)) for _ in "12"] == [False, True]


@pytest.mark.parametrize("key", [None, "", "order-1", "<script>"])
def test_a_form_without_a_good_key_gets_a_page(serve, key):
    handler = serve()
    response = Visitor().post(idempotency_key=key)
    assert (heading(response), handler.runs) == ((400, "This form could not be accepted"), 0)
    assert response["X-Request-Id"] in response.content.decode()
    assert b"<script>" not in response.content


def test_each_other_refusal_has_its_own_page(serve):
    handler = serve(mode="reservation", wait=timedelta(0))
    visitor = Visitor()
    with held_in_handler(handler, visitor.post, then=create_and_redirect):
        assert heading(visitor.post()) == (503, "We are still working on your form")
    conflict = visitor.post(amount=99)
    assert heading(conflict) == (409, "This form was already sent")
    assert b"were not saved" in conflict.content
    assert f"Reference: {Record.objects.get().key}" in conflict.text
    with failing_claims(OperationalError()):
        assert heading(Visitor().post()) == (503, "Something went wrong on our side")

    visitor, handler.act = Visitor(), lambda request: StreamingHttpResponse([b"a"])
    visitor.post()
    assert heading(visitor.post()) == (410, "This form was already sent")

    visitor, handler.act = Visitor(), lambda request: HttpResponse(status=502)
    first, unknown = visitor.post(), visitor.post()
    assert heading(unknown) == (503, "We cannot tell whether your form went through")
    assert "href" not in unknown.text
    assert f"Reference: {first['X-Request-Id']}" in unknown.content.decode()


@pytest.mark.parametrize(
    ("referrer", "link"),
    [
        ("http://testserver/cart/?a=1", "http://testserver/cart/?a=1"),
        ("", "/x/"),
        ("http://elsewhere.example/", "/x/"),
        ("javascript:alert(1)", "/x/"),
    ],
)
def test_a_refusal_links_to_the_forms_page(serve, referrer, link):
    serve()
    visitor = Visitor()
    visitor.post()
    visitor.client.defaults["HTTP_REFERER"] = referrer
    assert re.findall(r'href="(.*?)"', visitor.post(amount=99).text) == [link]


@pytest.mark.parametrize(("status", "header"), [(302, "Location"), (200, "HX-Redirect")])
def test_a_visitor_whose_post_is_replayed_is_told_so(serve, status, header):
    serve(lambda request: HttpResponse(status=status, headers={header: "/sent/"}))
    visitor = Visitor()
    assert not get_messages(visitor.post().wsgi_request)
    [message] = get_messages(visitor.post().wsgi_request)
    assert "sent already" in str(message)


@pytest.mark.parametrize("charset", ["utf-8", "latin-1"])
def test_a_replayed_page_says_so_at_its_top(serve, settings, charset):
    settings.LANGUAGE_CODE = "pt-br"
    head = "<title>São</title>\r\n<!-- <body> --><script>'<body>'</script>\n<BODY\nid='a>b'>"
    content = "<h1>Money sent</h1>"
    kind = f"text/html; charset={charset}"
    serve(lambda request: HttpResponse(head + content, content_type=kind))
    visitor = Visitor()
    assert visitor.post().text == head + content
    notice = visitor.post().text.removeprefix(head).removesuffix(content)
    assert re.fullmatch(r"<p [^<]*>Este formulário já [^<]*</p>", html.unescape(notice))


def policy_as_django_csp_sets_it(get_response):
    def middleware(request):
        request.csp_nonce = token_urlsafe()
        response = get_response(request)
        response["Content-Security-Policy"] = f"script-src 'nonce-{request.csp_nonce}'"
        return response

    return middleware


@pytest.mark.parametrize("source", ["django", "django-csp"])
def test_a_replayed_page_has_the_nonce_that_its_policy_allows(serve, settings, source):
    middleware, nonce = f"{__name__}.policy_as_django_csp_sets_it", "request.csp_nonce"
    if source == "django":
        if django.VERSION < (6,):
            pytest.skip("needs Django 6")
        middleware, nonce = "django.middleware.csp.ContentSecurityPolicyMiddleware", "csp_nonce"
        settings.SECURE_CSP = {"script-src": [import_string("django.utils.csp.CSP").NONCE]}
        options = {"context_processors": ["django.template.context_processors.csp"]}
        settings.TEMPLATES = [{**settings.TEMPLATES[0], "OPTIONS": options}]
    settings.MIDDLEWARE = [middleware, *settings.MIDDLEWARE]
    page = template(PAGE + '<script nonce="{{ ' + nonce + ' }}"></script>')
    serve(lambda request: HttpResponse(page.render(request=request)))
    visitor = Visitor()
    responses = [visitor.post(), visitor.post()]
    allowed = [re.search("nonce-(.*)'", each["Content-Security-Policy"])[1] for each in responses]
    used = [re.findall(r'<script [^>]*nonce="(.*?)"', each.text) for each in responses]
    assert (used, len(set(allowed))) == ([[nonce, nonce] for nonce in allowed], 2)
    assert set(responses[1].headers) ^ set(responses[0].headers) == {"Idempotent-Replay"}


@pytest.mark.any_database
def test_the_examples_form(client):
    olga, sam = (User.objects.create(username=name) for name in ("olga", "sam"))
    own, other = (Account.objects.create(owner=x, name="Main", balance=90) for x in (olga, sam))
    client.force_login(olga)

    def send(target):
        fields = {"source": own.pk, "target": target.pk, "amount": 10, "idempotency_key": uuid4()}
        return client.post("/send/", fields, follow=True).text

    page = client.get("/send/").text
    assert f"Main (no. {own.pk}): 90 cents" in page
    assert f"sam: Main (no. {other.pk})<" in page
    assert "Enviar dinheiro" in client.get("/send/", headers={"Accept-Language": "pt-BR"}).text
    assert "Choose another account" in send(own)
    client.post("/logout/")
    assert ("nothing was sent" in send(other), Transfer.objects.count()) == (True, 0)


def test_a_project_replaces_the_page(serve, settings, tmp_path):
    (tmp_path / "django_idempotency").mkdir()
    (tmp_path / "django_idempotency/refused.html").write_text(
        "{{ refusal.code }} {{ request.path }}"
    )
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    serve()
    assert Visitor().post(idempotency_key=None).content == b"idempotency_key_required /x/"


def test_a_refusal_body_replaces_the_page(serve):
    serve(dialect=presets.FORM.dialect.replace(refusal_body=lambda refusal: {"no": refusal.code}))
    assert Visitor().post(idempotency_key=None).json() == {"no": "idempotency_key_required"}


def test_a_drf_view_takes_a_form_too(mount, alice):
    post = idempotent(presets.FORM)(lambda self, request: create_and_redirect(request))
    mount(type("View", (APIView,), {"post": post}))
    responses = [alice.post(f"idempotency_key={KEY}&a={a}", content_type=URLENCODED) for a in "112"]
    assert [replayed(each) for each in responses] == [False, True, False]
    assert heading(responses[-1]) == (409, "This form was already sent")


@pytest.mark.any_database
def test_the_manuals_recipe_for_the_admins_save_button(atomic_requests, mount, settings, tmp_path):
    (tmp_path / "admin").mkdir()
    (tmp_path / "admin/keyed_form.html").write_text(examples("docs/forms.md", "html")[1])
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    site = admin.AdminSite(name="shop")
    site.register(
        Entry, example("docs/forms.md", "SaveOnceAdmin")["SaveOnceAdmin"], fields=["amount"]
    )
    mount(site.urls, "shop/")
    client = Client(enforce_csrf_checks=True)
    client.force_login(User.objects.create_superuser("olga"))

    def save_twice(address, amount):
        fields = {**hidden_fields(client.get(address)), "amount": amount, "_save": "Save"}
        responses = at_once(*[lambda: client.post(address, fields)] * 2)
        assert [each["Location"] for each in responses] == ["/shop/app/entry/"] * 2
        assert Entry.objects.get().amount == amount

    save_twice("/shop/app/entry/add/", 10)
    save_twice(f"/shop/app/entry/{Entry.objects.get().pk}/change/", 20)
    assert LogEntry.objects.count() == 2
