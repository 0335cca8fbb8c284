"""The manual's recipes for scopes do what it says."""

from itertools import permutations
from uuid import uuid4

import pytest
from django.db import connection, models
from django.test import Client
from django.test.utils import isolate_apps
from knox.auth import TokenAuthentication as KnoxAuthentication
from knox.views import LoginView
from rest_framework.authentication import BasicAuthentication
from rest_framework.authtoken.views import ObtainAuthToken
from rest_framework.permissions import IsAuthenticated
from rest_framework_api_key.models import APIKey
from rest_framework_api_key.permissions import HasAPIKey

from django_idempotency import presets
from django_idempotency._views.tables import table_of
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall
from django_idempotency.testing import assert_idempotent
from tests.app.models import Entry
from tests.manual.test_docs import example
from tests.support.api import KEY, Caller, replayed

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


def test_a_sign_up_replays_after_its_login(serve, alice):
    handler = serve(policy=presets.RECEIPT, view=OPEN)
    browser, headers = Client(), {"Idempotency-Key": KEY}
    browser.post("/x/", {"password": "s3cret"}, headers=headers)
    browser.force_login(alice.user)
    assert replayed(browser.post("/x/", {"password": "s3cret"}, headers=headers))
    assert handler.runs == 1


def test_one_user_in_two_tenants(serve, alice):
    serve(scope=example("docs/scopes.md", "by_header")["by_header"])
    responses = [alice.post(headers={"X-Tenant": tenant}) for tenant in "aba"]
    assert list(map(replayed, responses)) == [False, False, True]


OPEN = {"authentication_classes": [], "permission_classes": []}


def deliver(event, path="/x/", host="testserver"):
    return Caller().post({"id": event}, key=None, path=path, headers={"Host": host})


def test_a_named_senders_event_runs_once_at_any_url(serve):
    view = example("docs/scopes.md", "class DepositWebhook")["DepositWebhook"]
    handler = serve(policy=table_of(view.as_view()).policy("POST"), view=OPEN)
    responses = [deliver(1), deliver(1, "/x/again"), deliver(1, host="localhost"), deliver(1)]
    assert [response.status_code for response in responses] == [201, 409, 409, 201]
    assert handler.runs == 1


@pytest.fixture
def payments(mount):
    """The model that the page's second webhook writes to, with that view at /x/."""
    with isolate_apps("tests.app"):

        class Payment(models.Model):  # noqa: DJ008
            status = models.TextField()
            version = models.IntegerField(default=0)

            class Meta:
                app_label = "app"

    with connection.schema_editor() as editor:
        editor.create_model(Payment)
    names = example("docs/scopes.md", "class PaymentWebhook")
    names["Payment"] = Payment
    mount(names["PaymentWebhook"].as_view(**OPEN))
    yield Payment.objects
    with connection.schema_editor() as editor:
        editor.delete_model(Payment)


def test_a_payments_events_in_any_order_and_twice(payments):
    for order in permutations(enumerate(["pending", "authorised", "paid"], start=1)):
        payment = payments.create()
        events = [{"id": payment.pk, "version": n, "status": status} for n, status in order]
        responses = [Caller().post(event, key=None) for event in events * 2]
        assert [each.status_code for each in responses] == [204] * 6
        assert list(map(replayed, responses)) == [False] * 3 + [True] * 3
        assert payments.get(pk=payment.pk).status == "paid"


def test_a_handshake_needs_no_id_and_an_event_does(payments):
    answers = [Caller().post({"challenge": text}, key=None).json() for text in "ab"]
    assert answers == [{"challenge": "a"}, {"challenge": "b"}]
    for body in ({"id": 1, "status": "paid"}, ["challenge"]):
        assert Caller().post(body, key=None).status_code == 400


@pytest.fixture
def recipe(mount):
    def load(view):
        names = example("docs/scopes.md", f"class {view}")
        names["Entry"] = Entry
        mount(names[view].as_view(**OPEN))
        return names

    return load


def item(reference, code, date):
    return {"reference": reference, "code": code, "amount": 5, "date": date}


def test_a_batchs_items_are_applied_once_however_they_are_grouped(recipe):
    recipe("BatchWebhook")
    deliveries = [
        [item("a", "paid", "09:00"), item("b", "paid", "09:00")],
        [item("b", "paid", "09:05"), item("a", "refunded", "09:05"), item("b", "paid", "09:06")],
    ]
    for items in deliveries * 2:
        assert Caller().post({"items": items}, key=None).status_code == 204
        run_due(raise_errors=True)
    assert sorted(Entry.objects.values_list("owner", flat=True)) == [
        "a paid",
        "a refunded",
        "b paid",
    ]
    assert not QueuedCall.objects.exists()


def test_each_ping_is_looked_into_and_a_payment_is_credited_once(recipe):
    names = recipe("PingWebhook")
    for status, credits in [("open", 0), ("paid", 1), ("paid", 1)]:
        names["fetch_payment"] = lambda payment_id, status=status: {"status": status, "amount": 5}
        assert Caller().post({"id": "tr_1"}, key=None).status_code == 204
        assert run_due(raise_errors=True) == 1
        assert Entry.objects.count() == credits


@pytest.mark.slow
@pytest.mark.parametrize("view", ["BatchWebhook", "PingWebhook"])
def test_a_delivery_has_one_effect_whatever_crashes(recipe, view):
    recipe(view)["fetch_payment"] = lambda payment_id: {"status": "paid", "amount": 5}

    def deliver_again(key):
        Caller().post({"id": key, "items": [item(key, "paid", str(uuid4()))]}, key=None)
        run_due()

    assert_idempotent(deliver_again, Entry.objects.count)
