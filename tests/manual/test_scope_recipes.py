"""The manual's recipes for scopes do what it says."""

import pytest
from django.contrib.auth.models import User
from django.test import Client
from knox.auth import TokenAuthentication as KnoxAuthentication
from knox.views import LoginView
from rest_framework.authentication import BasicAuthentication, SessionAuthentication
from rest_framework.authtoken.views import ObtainAuthToken
from rest_framework.permissions import IsAuthenticated
from rest_framework.views import APIView
from rest_framework_api_key.models import APIKey
from rest_framework_api_key.permissions import HasAPIKey

from django_idempotency import presets, scopes
from django_idempotency._views.tables import table_of
from django_idempotency.models import Record
from tests.manual.test_docs import example, run
from tests.support.api import KEY, OTHER_KEY, Caller, replayed
from tests.support.manual import examples

pytestmark = pytest.mark.any_database


def test_a_new_knox_login_is_the_same_caller(mode, serve, mount, alice):
    def log_in():
        response = Client().post("/login/", headers={"Authorization": "Basic YWxpY2U6cHc="})
        return Caller(f"Token {response.json()['token']}")

    alice.user.set_password("pw")
    alice.user.save()
    mount(LoginView.as_view(authentication_classes=[BasicAuthentication]), "login/")
    serve(view={"authentication_classes": [KnoxAuthentication]})
    first, second = log_in(), log_in()
    assert [replayed(caller.post()) for caller in (first, first, second)] == [False, True, True]


def test_a_drf_login_is_the_same_caller_though_the_token_was_deleted(serve, mount, alice):
    def log_in():
        response = Client().post("/login/", {"username": "alice", "password": "pw"})
        return Caller(f"Token {response.json()['token']}")

    alice.user.set_password("pw")
    alice.user.save()
    mount(ObtainAuthToken, "login/")
    serve()
    assert [replayed(log_in().post()) for _ in range(2)] == [False, True]
    alice.token.delete()
    assert replayed(log_in().post())


def test_users_and_api_keys_on_one_view(mode, serve, alice, settings):
    settings.API_KEY_CUSTOM_HEADER = "HTTP_X_API_KEY"
    view = {"permission_classes": [HasAPIKey | IsAuthenticated]}
    serve(view=view)
    alice.post()
    serve(view=view, scope=example("docs/scopes.md", "user_or_api_key")["user_or_api_key"])
    assert replayed(alice.post())
    one, other = (APIKey.objects.create_key(name=name)[1] for name in "ab")
    responses = [Caller().post(headers={"X-Api-Key": key}) for key in (one, one, other)]
    assert [response.status_code for response in responses] == [201] * 3
    assert list(map(replayed, responses)) == [False, True, False]


def test_sign_up(mount, monkeypatch):
    def sign_up(password):
        body = {"username": "carol", "password": password}
        return browser.post("/x/", body, "application/json", headers={"Idempotency-Key": KEY})

    monkeypatch.setattr(APIView, "authentication_classes", [SessionAuthentication])
    mount(example("docs/scopes.md", "class SignUp")["SignUp"])
    browser = Client(enforce_csrf_checks=True)
    first = sign_up("s3cret")
    assert (first.status_code, set(first.json())) == (201, {"username", "meta"})
    assert browser.login(username="carol", password="s3cret")
    assert replayed(sign_up("s3cret"))
    # No password gives another fingerprint, so the stored one cannot confirm a guess.
    assert replayed(sign_up("a guess"))
    assert User.objects.get().check_password("s3cret")
    assert Record.objects.get().expires_at is not None
    assert Caller().post([1], key=OTHER_KEY).status_code == 400


OPEN = {"authentication_classes": [], "permission_classes": []}
WEBHOOK = presets.WEBHOOK.replace(key_from=lambda request: request.data["id"])


def deliver(event, path="/x/", host="testserver"):
    return Caller().post({"id": event}, key=None, path=path, headers={"Host": host})


def test_a_named_senders_event_runs_once_at_any_url(serve):
    view = example("docs/webhooks.md", "class DepositWebhook")["DepositWebhook"]
    handler = serve(policy=table_of(view.as_view()).policy("POST"), view=OPEN)
    responses = [deliver(1), deliver(1, "/x/again"), deliver(1, host="localhost"), deliver(1)]
    assert [response.status_code for response in responses] == [201, 409, 409, 201]
    assert handler.runs == 1


def test_two_senders_at_one_url_are_apart(serve):
    serve(policy=WEBHOOK, view=OPEN, scope=example("docs/webhooks.md", "def sender")["sender"])
    responses = [deliver(1, f"/x/?account={account}") for account in "aba"]
    assert list(map(replayed, responses)) == [False, False, True]


def test_an_endpoint_keeps_its_events_when_it_names_its_scope(serve, settings):
    settings.ALLOWED_HOSTS = ["*"]
    serve(policy=WEBHOOK, view=OPEN, scope=scopes.per_endpoint)
    url = ("/x/deposits/", "API.example.com:8443")
    deliver(1, *url)
    (code,) = [code for code in examples("docs/webhooks.md") if "endpoint:" in code]
    serve(policy=WEBHOOK, view=OPEN, scope=run(code.replace("/webhooks/", "/x/"))["bank"])
    assert [replayed(deliver(event, *url)) for event in (1, 2)] == [True, False]
    assert deliver(1, "/x/moved").status_code == 409
