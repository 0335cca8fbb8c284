"""A view is protected for the right caller and answers as it would have, or it is refused."""

from functools import wraps

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse, JsonResponse
from django.test import Client
from django.urls import path
from django.utils.decorators import method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.views import View
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.gzip import gzip_page
from django.views.decorators.http import require_GET
from django.views.generic import UpdateView
from ninja import Router
from ninja.pagination import RouterPaginated
from rest_framework.authentication import BaseAuthentication
from rest_framework.decorators import action, api_view
from rest_framework.generics import GenericAPIView
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView
from rest_framework_api_key.models import APIKey
from rest_framework_api_key.permissions import HasAPIKey

from django_idempotency import IdempotentMixin, idempotent, presets, protect, scopes
from tests import urls
from tests.app.models import Entry, PartnerKey
from tests.contract.adapters import LateJsonResponse, user_of
from tests.support.api import KEY, Caller, Entries, refusal, replayed
from tests.support.checkout import write
from tests.support.encryption import stored
from tests.support.ninja import new_api, view_of

pytestmark = pytest.mark.any_database

CARD = "4242424242424242"


@pytest.fixture(autouse=True)
def only_mounted_views(mount):
    urls.urlpatterns.clear()


def errors():
    found = checks.run_checks(tags=["django_idempotency"])
    assert all(each.level == checks.ERROR for each in found)
    return [each.id[-4:] for each in found]


def page(*args):
    return HttpResponse(write(), status=201)


def on_ninja_get():
    api = new_api()
    api.get("")(idempotent(lambda request: 1))
    return view_of(api)


def on_viewset(name, function):
    return lambda: type("V", (Entries,), {name: function})


def report(self, request):
    return Response()


@pytest.mark.parametrize(
    "make",
    [
        lambda: type("V", (APIView,), {"get": idempotent(report)}),
        lambda: type("V", (View,), {"get": idempotent(page)}),
        on_viewset("list", idempotent(Entries.list)),
        on_viewset("report", action(detail=False)(idempotent(report))),
        lambda: idempotent(api_view(["GET"])(lambda request: Response())),
        lambda: api_view(["GET"])(idempotent(lambda request: Response())),
        lambda: require_GET(idempotent(page)),
        lambda: idempotent(presets.STRIPE)(api_view(["PUT"])(lambda request: Response())),
        on_ninja_get,
    ],
)
def test_a_decorator_that_can_never_apply_is_an_error(mount, make):
    mount(make())
    assert errors() == ["E026"]


@pytest.mark.parametrize("base", [APIView, View])
@pytest.mark.parametrize("name", ["create", "pay"])
def test_a_post_that_writes_and_then_calls_a_decorated_method_never_runs_twice(mount, base, name):
    def post(self, request):
        write("outer")
        return getattr(self, name)(request)

    mount(type("V", (base,), {"permission_classes": [], "post": post, name: idempotent(page)}))
    first, retry = Caller().post(), Caller().post()
    if (base, name) == (APIView, "create"):
        assert (replayed(retry), Entry.objects.filter(owner="outer").count()) == (True, 1)
    else:
        assert "Put @idempotent on the class" in str(first.exc_info[1])
        assert not Entry.objects.filter(owner="").exists()


def test_the_decorator_above_a_route_of_django_ninja_extra_is_refused():
    def routed(self, request):
        pass

    routed.OPERATION_ENDPOINT_KEY = object()
    with pytest.raises(ImproperlyConfigured, match="below @api"):
        idempotent(routed)


def test_a_later_base_keeps_its_csrf_exemption(mount):
    @idempotent
    class Protected(View):
        pass

    class Mixed(IdempotentMixin, View):
        pass

    @method_decorator(csrf_exempt, "dispatch")
    class Exempt(View):
        post = page

    for base, route in ((Protected, "a/"), (Mixed, "b/")):
        mount(type("V", (base, Exempt), {}), route)
    caller = Caller(enforce_csrf_checks=True)
    assert (caller.post(path="/a/").status_code, replayed(caller.post(path="/a/"))) == (201, True)
    assert caller.post(path="/b/", key=None).status_code == 201


# Callers


@pytest.mark.parametrize("permissions", [[], [HasAPIKey], [HasAPIKey | IsAuthenticated]])
def test_protect_refuses_callers_who_are_no_users(policy, settings, permissions):
    settings.API_KEY_CUSTOM_HEADER = "HTTP_X_API_KEY"
    view = type("V", (APIView,), {"post": page, "permission_classes": permissions})
    urls.urlpatterns += protect([path("x/", view.as_view())], policy)
    response = Caller().post(headers={"X-Api-Key": APIKey.objects.create_key(name="a")[1]})
    assert "Exclude the route" in str(response.exc_info[1])
    assert Entry.objects.count() == 0


def test_two_other_credentials_of_one_user_are_two_callers(mount, alice):
    class ByPartnerKey(BaseAuthentication):
        def authenticate(self, request):
            return alice.user, PartnerKey.objects.get(pk=request.headers["Authorization"])

    mount(
        idempotent(type("V", (APIView,), {"post": page, "authentication_classes": [ByPartnerKey]}))
    )
    one, other = (Caller(str(PartnerKey.objects.create().pk)) for _ in range(2))
    assert [replayed(each.post()) for each in (one, other, one)] == [False, False, True]


@pytest.mark.parametrize("header", ["Authorization", "X-Api-Key", "apikey", "X-Auth-Token"])
@pytest.mark.parametrize("framework", ["django", "ninja"])
def test_a_caller_with_a_credential_and_no_user_is_no_guest(mount, framework, header):
    def pay(request):
        return page()

    api = new_api()
    api.post("")(idempotent(pay))
    mount(view_of(api) if framework == "ninja" else idempotent(pay))
    assert "scope=" in str(Caller().post(headers={header: "secret"}).exc_info[1])
    assert not Entry.objects.exists()


def test_a_guests_form_may_come_through_a_proxy_with_basic_authentication(mount):
    mount(idempotent(presets.FORM)(page))
    browser, token = Client(enforce_csrf_checks=True), "c" * 32
    browser.cookies["csrftoken"] = token
    fields = {"idempotency_key": KEY, "csrfmiddlewaretoken": token}
    assert browser.post("/x/", fields, headers={"Authorization": "Basic eDp5"}).status_code == 201


def test_each_stripe_account_has_its_own_keys(adapter, serve, alice):
    handler = serve(policy=presets.STRIPE)
    accounts = ({"Stripe-Account": name} for name in ("acct_1", "acct_2", "", "acct_1"))
    responses = [alice.post(headers=each) for each in accounts]
    assert ["Idempotent-Replayed" in each for each in responses] == [False, False, False, True]
    assert handler.runs == 3


def test_a_webhook_must_name_its_sender(serve, alice):
    handler = serve(policy=presets.WEBHOOK, key_from=lambda request: "evt_1")
    assert "scopes.per_endpoint" in str(alice.post().exc_info[1])
    assert (errors(), handler.runs) == (["E027"], 0)


def test_a_key_may_have_several_parts(serve, alice):
    def parts(request):
        return tuple(request.data)

    serve(policy=presets.WEBHOOK, key_from=parts, scope=scopes.shared("bank"))
    bodies = [["pix_1", "paid"], ["pix_1", "refunded"], ["pix_1,paid"], ["pix_1", "paid"]]
    assert [replayed(alice.post(body)) for body in bodies] == [False, False, False, True]
    assert refusal(alice.post(["pix_1", None])) == refusal(alice.post([])) == (400, "key_invalid")
    assert [replayed(alice.post(["a" * 255, end])) for end in "bcb"] == [False, False, True]


# What changes a response after its handler


def mask(response):
    data = getattr(response, "context_data", None) or getattr(response, "data", {})
    data["card"] = "*" + data["card"][-4:]
    data["times"] = data.get("times", 0) + 1
    return response


class Masking(MiddlewareMixin):
    def process_template_response(self, request, response):
        return mask(response)


def assert_masked(caller, *, is_stored_masked=True):
    first, retry = caller.post(), caller.post()
    assert (first.json()["card"], first.json()["times"]) == ("*4242", 1)
    assert (replayed(retry), retry.content) == (True, first.content)
    assert (CARD not in stored()) == is_stored_masked


def test_middleware_gets_its_turn_at_the_data(adapter, mode, serve, alice, settings):
    if "ninja" in adapter:
        pytest.skip("ninja renders its own responses")
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.Masking"]
    serve(lambda request: Response({"card": CARD}))
    # DRF's data is stored as it leaves the view, so that middleware can mask a replay too.
    assert_masked(alice, is_stored_masked="drf" not in adapter)


def test_a_dispatch_gets_its_turn_at_a_templates_context(mode, policy, mount):
    @mount
    @idempotent(policy)
    @method_decorator(gzip_page, "dispatch")
    class Card(View):
        def dispatch(self, request):
            response = super().dispatch(request)
            return mask(response) if hasattr(response, "context_data") else response

        def post(self, request):
            return LateJsonResponse(None, {"card": CARD, "pad": "x" * 300}, "application/json")

    assert Caller().post(headers={"Accept-Encoding": "gzip"})["Content-Encoding"] == "gzip"
    assert_masked(Caller())


def ninja_router(mount, router):
    api = new_api(auth=user_of)
    api.add_router("", router)
    mount(view_of(api))


def test_a_ninja_routers_decorator_gets_its_turn(mode, policy, mount, alice):
    def redacting(function):
        return lambda request: {**function(request), "card": "*4242", "times": 1}

    def redacting_with_wraps(function):
        return wraps(function)(redacting(function))

    router = Router()
    router.add_decorator(redacting_with_wraps)
    router.post("")(idempotent(policy)(lambda request: {"card": CARD}))
    ninja_router(mount, router)
    assert errors() == []
    assert_masked(alice)


def test_a_paginated_router(mode, policy, mount, alice):
    router = RouterPaginated()
    router.post("", response=list[int])(idempotent(policy)(lambda request: [write(), 0]))
    ninja_router(mount, router)
    first, retry = (alice.post(path="/x/?limit=1") for _ in range(2))
    assert (first.json()["items"], first.json()["count"]) == ([Entry.objects.get().pk], 2)
    assert (replayed(retry), retry.content) == (True, first.content)


@pytest.mark.parametrize("base", [GenericAPIView, UpdateView])
@pytest.mark.parametrize("mode", ["receipt", "reservation"])
def test_a_replay_is_authorised_where_dispatch_sets_the_tenant(base, mode, mount):
    class Archive(base):
        permission_classes = []

        def dispatch(self, request, pk):
            tenants.append("a")
            try:
                return super().dispatch(request, pk=pk)
            finally:
                tenants.clear()

        def get_queryset(self):
            return Entry.objects.filter(owner__in=tenants)

        def post(self, request, pk):
            return JsonResponse({"id": self.get_object().pk})

    tenants, path = [], f"/x/{Entry.objects.create(owner='a').pk}"
    mount(idempotent(mode=mode)(Archive), "x/<int:pk>")
    assert [replayed(Caller().post(path=path)) for _ in range(2)] == [False, True]
    Entry.objects.update(owner="b")
    assert refusal(Caller().post(path=path)) == (410, "response_gone")
