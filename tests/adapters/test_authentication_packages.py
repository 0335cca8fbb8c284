"""Scopes with the real packages, each getting its credentials in its own way."""

from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.test import Client
from django.utils.timezone import now
from model_bakery import baker
from oauth2_provider.contrib.rest_framework import OAuth2Authentication, TokenHasScope
from oauth2_provider.models import AccessToken, Application
from oauth2_provider.views import TokenView
from rest_framework.authentication import SessionAuthentication
from rest_framework_api_key.models import APIKey
from rest_framework_api_key.permissions import HasAPIKey
from rest_framework_simplejwt import authentication as jwt
from rest_framework_simplejwt.tokens import RefreshToken
from rest_framework_simplejwt.views import TokenRefreshView

from django_idempotency import scopes
from django_idempotency.models import Record
from tests.support.api import KEY, Caller, replayed

pytestmark = pytest.mark.any_database


@pytest.mark.parametrize("scheme", [jwt.JWTAuthentication, jwt.JWTStatelessUserAuthentication])
def test_a_refreshed_jwt_replays(mode, atomic_requests, serve, mount, alice, new_caller, scheme):
    def refreshed(user):
        body = {"refresh": str(RefreshToken.for_user(user))}
        return Caller("Bearer " + Client().post("/refresh/", body).json()["access"])

    mount(TokenRefreshView, "refresh/")
    serve(view={"authentication_classes": [scheme]})
    callers = [refreshed(alice.user), refreshed(alice.user), refreshed(new_caller("bob").user)]
    assert callers[0].headers != callers[1].headers
    assert [replayed(caller.post()) for caller in callers] == [False, True, False]


@pytest.fixture
def oauth(serve, mount):
    mount(TokenView, "token/")
    serve(
        view={
            "authentication_classes": [OAuth2Authentication],
            "permission_classes": [TokenHasScope],
            "required_scopes": ["write"],
        }
    )

    def grant(application, **form):
        credentials = {"client_id": application.client_id, "client_secret": "s3cret"}
        tokens = Client().post("/token/", {**credentials, **form}).json()
        caller = Caller(f"Bearer {tokens['access_token']}")
        caller.refresh_token = tokens.get("refresh_token")
        return caller

    return grant


def application(grant_type):
    return baker.make(
        Application,
        client_type="confidential",
        client_secret="s3cret",
        authorization_grant_type=grant_type,
    )


def test_oauth_tokens_of_a_user(mode, oauth, alice, new_caller):
    def log_in(app, user):
        user.set_password("pw")
        user.save()
        return oauth(app, grant_type="password", username=user.username, password="pw")

    app, other_app = application("password"), application("password")
    first = log_in(app, alice.user)
    assert first.post().status_code == 201
    assert replayed(
        oauth(app, grant_type="refresh_token", refresh_token=first.refresh_token).post()
    )
    assert first.post().status_code == 401
    assert not replayed(log_in(other_app, alice.user).post())
    assert not replayed(log_in(app, new_caller("bob").user).post())
    assert Record.objects.filter(actor=f"alice, application {app.pk}").count() == 1


def test_oauth_client_credentials(mode, oauth):
    app, other_app = application("client-credentials"), application("client-credentials")
    callers = [oauth(each, grant_type="client_credentials") for each in (app, app, other_app)]
    assert [replayed(caller.post(key="order-1")) for caller in callers] == [False, True, False]
    assert Record.objects.count() == 2


def test_api_keys(mode, serve):
    (record, first), (_, second) = (APIKey.objects.create_key(name=name) for name in "ab")
    view = {"permission_classes": [HasAPIKey]}
    serve(view=view)
    with pytest.raises(ImproperlyConfigured, match="per_header"):
        Caller(f"Api-Key {first}", raise_request_exception=True).post()
    serve(view=view, scope=scopes.per_header("Authorization"))
    callers = [Caller(f"Api-Key {key}") for key in (first, first, second)]
    assert [replayed(caller.post(key="order-1")) for caller in callers] == [False, True, False]
    record.revoked = True
    record.save()
    assert callers[0].post(key="order-1").status_code == 401


def test_a_new_session_of_the_same_user_replays(mode, serve, alice, new_caller):
    def post_as(user):
        browser = Client()
        browser.force_login(user)
        return browser.post("/x/", {"amount": 10}, headers={"Idempotency-Key": KEY})

    serve(view={"authentication_classes": [SessionAuthentication]})
    users = [alice.user, alice.user, new_caller("bob").user]
    assert [replayed(post_as(user)) for user in users] == [False, True, False]


def introspected(token, user=None):
    """The row that a resource server keeps for a token of another server."""
    AccessToken.objects.create(token=token, user=user, expires=now() + timedelta(hours=1))
    return Caller(f"Bearer {token}", raise_request_exception=True)


RESOURCE_SERVER = {
    "authentication_classes": [OAuth2Authentication],
    "permission_classes": [TokenHasScope],
    "required_scopes": [],
}


def test_an_oauth_token_that_names_nobody_is_a_configuration_error(mode, serve):
    handler = serve(view=RESOURCE_SERVER)
    with pytest.raises(ImproperlyConfigured, match=r"neither an application nor a user.*scope="):
        introspected("first").post()
    assert handler.runs == 0
    serve(view=RESOURCE_SERVER, scope=scopes.shared("partner"))
    assert [replayed(introspected(token).post()) for token in "ab"] == [False, True]


def test_an_oauth_token_with_only_a_user_is_that_user(serve, alice, new_caller):
    serve(view=RESOURCE_SERVER)
    users = {"a": alice.user, "b": alice.user, "c": new_caller("bob").user}
    assert [replayed(introspected(*each).post()) for each in users.items()] == [False, True, False]
