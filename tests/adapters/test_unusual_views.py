"""Views as real projects build them: from several bases, with lazy attributes and wrappers."""

import json
from functools import wraps
from io import BytesIO, StringIO

import pytest
from django.contrib.auth.decorators import login_required
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.http import HttpResponse
from django.test import Client
from django.utils.decorators import method_decorator
from django.utils.functional import SimpleLazyObject
from django.views import View
from django.views.decorators.cache import never_cache
from ninja import Body
from rest_framework.views import APIView

from django_idempotency import IdempotentMixin, idempotent, presets
from django_idempotency.models import Record
from django_idempotency.testing import with_keys
from tests.app.models import Entry
from tests.support.api import Caller, create, replayed
from tests.support.ninja import new_api, view_of

pytestmark = pytest.mark.any_database


def api_view_class(*bases, **attributes):
    return type("V", bases or (APIView,), {"post": lambda self, r: create(r), **attributes})


def test_two_protected_bases_open_one_transaction(mount, alice, set_atomic_requests):
    set_atomic_requests()
    mount(api_view_class(idempotent(api_view_class()), idempotent(api_view_class())))
    assert alice.post().status_code == 201
    assert replayed(alice.post())


def test_a_decorated_class_does_not_revive_its_parents_policy(mount, alice):
    parent = api_view_class(idempotency_policy=presets.RESERVATION)
    sibling = api_view_class(parent, idempotency_policy=presets.RECEIPT)
    mount(api_view_class(idempotent(api_view_class(parent)), sibling))
    alice.post()
    assert Record.objects.get().mode == "receipt"


def test_decorators_see_that_dispatch_is_async(mount):
    @method_decorator([never_cache, login_required], name="dispatch")
    class Pay(IdempotentMixin, View):
        async def dispatch(self, request):
            return await super().dispatch(request)

        async def post(self, request):
            return HttpResponse()

    mount(Pay)
    assert Caller(raise_request_exception=True).post().status_code == 302


def test_the_checks_run_no_code_of_an_unprotected_view(mount):
    class Page(View):
        site = SimpleLazyObject(lambda: 1 / 0)
        view_is_async = False
        http_method_names = property(lambda self: self.request.site.methods)

    mount(Page)
    assert checks.run_checks() == []


def test_an_override_of_a_decorated_handler_is_listed_as_unprotected(mount):
    parent = method_decorator(idempotent, "post")(api_view_class())
    mount(parent, "parent/")
    mount(api_view_class(parent), "child/")
    call_command("idempotency_routes", "--json", stdout=(out := StringIO()))
    statuses = {row["route"]: row["status"] for row in json.loads(out.getvalue())}
    assert (statuses["/parent/"], statuses["/child/"]) == ("protected", "unprotected")


def test_a_coroutine_that_a_decorator_hides_is_no_success(mount):
    async def pay(request):
        await Entry.objects.acreate()

    api, hidden = new_api(), wraps(pay)(lambda request: pay(request))
    api.post("", response={204: None})(idempotent(presets.RECEIPT)(hidden))
    mount(view_of(api))
    with pytest.raises(ImproperlyConfigured, match="async def"):
        Caller(raise_request_exception=True).post()
    assert not Record.objects.exists()


@pytest.fixture
def operation(mount):
    def pay(request, amounts: Body[list[int]]):
        return {}

    api = new_api()
    api.post("")(idempotent(pay))
    mount(view_of(api))


def test_ninja_says_why_a_body_is_unusable(operation, settings):
    settings.DEBUG = True
    cut = Caller().post("[10]", CONTENT_LENGTH="6", **{"wsgi.input": BytesIO(b"[10]")})
    deep = Caller().post("[" * 200_000)
    assert (cut.status_code, deep.status_code) == (400, 400)
    assert "shorter" in cut.json()["detail"]
    assert "nested" in deep.json()["detail"]


def test_a_body_too_large_for_ninja_claims_no_key(operation, settings):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 10
    assert Caller().post([0] * 10).status_code == 400
    assert not Record.objects.exists()
    assert Caller().post([0]).status_code == 200


def test_with_keys_lets_a_guest_post_a_form_unseen(mount):
    mount(idempotent(presets.FORM)(lambda request: HttpResponse()))
    assert with_keys(Client()).post("/x/", {"amount": 1}).status_code == 200
