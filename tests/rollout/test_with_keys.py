from inspect import isawaitable
from urllib.parse import urlencode

import pytest
from asgiref.sync import async_to_sync
from django.conf.urls.i18n import i18n_patterns
from django.http import JsonResponse
from django.test import AsyncClient, Client
from django.urls import path
from ninja import NinjaAPI
from rest_framework.test import APIClient

from django_idempotency import idempotent, presets, protect, scopes
from django_idempotency.models import Record
from django_idempotency.testing import with_keys
from tests.rollout.test_protect import at_x, function
from tests.support.api import KEY, replayed

pytestmark = pytest.mark.any_database


@pytest.fixture(params=[Client, APIClient, AsyncClient])
def client(request):
    client = request.param()
    assert with_keys(client) is client
    return client


def answer(response):
    async def wait():
        return await response

    return async_to_sync(wait)() if isawaitable(response) else response


@pytest.mark.parametrize("preset", ["RECEIPT", "LIQI", "IETF", "STRIPE", "MUCANDA"])
def test_each_write_gets_a_new_key_in_its_dialects_header(preset, client, serve, alice):
    policy = getattr(presets, preset)
    handler = serve(policy=policy, required=True, scope=scopes.per_user)
    methods = [*policy.methods] * 2
    for method in methods:
        response = answer(getattr(client, method.lower())("/x/?a=1", headers=alice.headers))
        assert response.status_code == 201
    assert handler.runs == Record.objects.count() == len(methods)


def test_a_key_of_the_tests_own_is_kept(client, serve, alice):
    serve(policy=presets.RECEIPT)
    headers = {**alice.headers, "idempotency-key": KEY}
    assert [replayed(answer(client.post("/x/", headers=headers))) for _ in "ab"] == [False, True]


def test_however_it_was_given(serve, alice):
    serve(policy=presets.RECEIPT)
    by_credentials = with_keys(APIClient(headers=alice.headers))
    by_credentials.credentials(HTTP_IDEMPOTENCY_KEY=KEY)
    assert by_credentials.post("/x/").status_code == 201
    by_default = with_keys(APIClient(headers={**alice.headers, "Idempotency-Key": KEY}))
    assert replayed(by_default.post("/x/"))
    by_keyword = with_keys(APIClient(headers=alice.headers))
    assert replayed(by_keyword.post("/x/", HTTP_IDEMPOTENCY_KEY=KEY))


def test_a_read_gets_no_key(client, mount):
    mount(lambda request: JsonResponse({"key": "Idempotency-Key" in request.headers}))
    assert answer(client.get("/x/")).json() == {"key": False}
    assert answer(client.post("/x/")).json() == {"key": True}
    assert answer(client.post("/nowhere/")).status_code == 404


def test_a_route_under_protect_and_a_language(client, route, alice):
    route(protect(i18n_patterns(*at_x(function)), presets.LIQI.replace(required=True)))
    assert answer(client.post("/pt-br/x/", headers=alice.headers)).status_code == 201


@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.parametrize("own", [{}, {"idempotency_key": KEY}])
def test_a_form_gets_the_field(own, encoded, client, mount, alice):
    mount(idempotent(presets.FORM)(lambda request: JsonResponse(dict(request.POST.lists()))))
    client.force_login(alice.user)
    data, options = {"amount": "1", **own}, {}
    if encoded:
        data, options = urlencode(data), {"content_type": "application/x-www-form-urlencoded"}
    received = answer(client.post("/x/", data, **options)).json()
    assert received == {"amount": ["1"], "idempotency_key": [Record.objects.get().key]}
    assert (received["idempotency_key"] == [KEY]) == bool(own)


def test_an_empty_form_gets_it_too(client, mount, alice):
    mount(idempotent(presets.FORM)(lambda request: JsonResponse({})))
    client.force_login(alice.user)
    assert answer(client.post("/x/")).status_code == 200


def test_a_ninja_operation(client, route):
    api = NinjaAPI(urls_namespace="with-keys")

    @api.post("/x")
    @idempotent(presets.LIQI, required=True, scope=scopes.shared("all"))
    def pay(request):
        return {}

    route([path("", api.urls)])
    assert answer(client.post("/x")).status_code == 200
