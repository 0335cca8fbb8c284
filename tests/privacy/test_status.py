"""`status_of`, from each kind of view."""

from uuid import UUID

import pytest
from asgiref.sync import sync_to_async
from django.db import connection
from django.http import JsonResponse
from django.test import Client
from django.test.utils import CaptureQueriesContext
from ninja.security import HttpBearer
from rest_framework.authtoken.models import Token
from rest_framework.decorators import api_view, permission_classes

from django_idempotency import current, idempotent, presets, scopes, status_of
from django_idempotency.models import Record
from tests.support.api import KEY, OTHER_KEY, Caller, let_time_pass, returning
from tests.support.checkout import fail
from tests.support.concurrency import held_in_handler
from tests.support.ninja import new_api, view_of


def told(status):
    return JsonResponse(status and vars(status), safe=False)


@pytest.fixture
def ask(mount, policy):
    def ask(caller, key=KEY, policy=policy, permissions=None):
        def view(request):
            return told(status_of(request, key, policy))

        if permissions is not None:
            view = permission_classes(permissions)(view)
        mount(api_view()(view), "status/")
        return caller.send("GET", "/status/", key=None).json()

    return ask


def test_a_caller_sees_only_its_own_key(serve, ask, alice, new_caller, mode):
    serve()
    assert ask(alice) is None
    alice.post()
    with CaptureQueriesContext(connection) as queries:
        status = ask(alice)
    assert [query["sql"][:6] for query in queries] == ["SELECT"] * 2  # The token, and the record.
    assert status.pop("created_at")
    command_id = str(Record.objects.get().command_id)
    assert status == {"state": "completed", "command_id": command_id, "status": 201}
    assert ask(alice, KEY.upper()) == ask(alice, UUID(KEY)) == ask(alice)
    assert ask(new_caller("bob")) is None
    let_time_pass(days=2)
    assert ask(alice) is None


@pytest.mark.parametrize("key", [OTHER_KEY, "", "\x00", "\ud800", "k" * 256, None], ids=range(6))
def test_a_key_that_names_nothing(serve, ask, alice, key):
    serve()
    alice.post()
    assert ask(alice, key) is None


def test_a_stored_client_error_is_completed(serve, ask, alice):
    serve(returning(402))
    alice.post()
    assert (ask(alice)["state"], ask(alice)["status"]) == ("completed", 402)


def test_a_running_request(serve, ask, alice, mode):
    with held_in_handler(serve(), alice.post):
        if mode == "receipt":
            assert ask(alice) is None
            return
        assert (ask(alice)["state"], ask(alice)["status"]) == ("running", None)
        let_time_pass(minutes=30)
        assert ask(alice)["state"] == ("interrupted" if mode == "resumable" else "indeterminate")
        let_time_pass(days=1)
        assert ask(alice)["state"] == "indeterminate"


def test_a_step_can_make_its_operation_indeterminate(serve, ask, alice, mode):
    serve(lambda request: current().step("pay", fail, mode=mode), presets.RESUMABLE)
    alice.post()
    assert ask(alice)["state"] == ("indeterminate" if mode == "reservation" else "interrupted")


def test_the_policy_names_the_scope_and_the_database(serve, ask, alice, policy, settings):
    settings.IDEMPOTENCY_DATABASES = ["default", "other"]
    policy = policy.replace(scope=scopes.per_header("X-Company"), using=lambda request: "other")
    serve(policy=policy)
    alice.post(headers={"X-Company": "acme"})
    assert ask(alice, policy=policy) is None
    alice.headers["X-Company"] = "acme"
    assert ask(alice, policy=policy)["state"] == "completed"


def test_an_anonymous_caller(serve, ask):
    serve(view={"permission_classes": []})
    Caller().post()
    assert ask(Caller(), permissions=[])["state"] == "completed"
    assert ask(Caller(), "guessable", permissions=[]) is None


@pytest.mark.parametrize("is_async", [False, True])
def test_from_a_django_view(mount, policy, alice, new_caller, is_async):
    def view(request):
        return told(status_of(request, KEY, policy))

    async def async_view(request):
        return await sync_to_async(view)(request)

    mount(idempotent(policy)(lambda request: JsonResponse({})))
    mount(async_view if is_async else view, "status/")
    browser = Client()
    browser.force_login(alice.user)
    browser.post("/x/", headers={"Idempotency-Key": KEY})
    assert browser.get("/status/").json()["state"] == "completed"
    browser.force_login(new_caller("bob").user)
    assert browser.get("/status/").json() is None
    assert Client().get("/status/").json() is None


def test_from_a_ninja_operation(mount, policy, alice, new_caller):
    class Bearer(HttpBearer):
        def authenticate(self, request, token):
            return Token.objects.get(key=token).user

    api = new_api(auth=Bearer())

    @api.post("/x/")
    @idempotent(policy)
    def write(request):
        return told(status_of(request, KEY, policy)) if request.idempotency.key == KEY else {}

    @api.get("/x/")
    def read(request):
        return told(status_of(request, KEY, policy))

    mount(view_of(api))
    own, other = (Caller(f"Bearer {each.token.key}") for each in (alice, new_caller("bob")))
    assert own.post().json()["state"] == "running"
    assert own.send("GET", "/x/", key=None).json()["state"] == "completed"
    assert other.send("GET", "/x/", key=None).json() is None
