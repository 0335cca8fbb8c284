"""A view that puts authentication off, as DRF allows, to admit a caller whose token is stale."""

import pytest
from django.test import Client
from django.urls import path
from rest_framework.authentication import SessionAuthentication, TokenAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.permissions import AllowAny
from rest_framework.views import APIView

from django_idempotency import presets, protect
from tests.app.models import Entry
from tests.support.api import KEY, Caller, create, replayed

pytestmark = pytest.mark.any_database


@pytest.fixture
def serve_lazily(mount):
    def add(act, **attributes):
        class Lazy(APIView):
            permission_classes = [AllowAny]

            def perform_authentication(self, request):
                pass

            def post(self, request):
                return act(request)

        mount(protect([path("x/", Lazy.as_view(**attributes))], presets.RESERVATION)[0].callback)

    return add


@pytest.mark.parametrize(("key", "status"), [(None, 201), (KEY, 401)])
def test_a_stale_token_reaches_the_handler_only_without_a_key(serve_lazily, key, status):
    serve_lazily(create)
    assert Caller("Token stale").post(key=key).status_code == status


def test_a_handler_that_asks_for_the_user_still_refuses_it(serve_lazily):
    serve_lazily(lambda request: request.user and create(request))
    assert Caller("Token stale").post(key=None).status_code == 401


def test_a_good_token_is_protected(serve_lazily, alice):
    serve_lazily(create)
    assert (alice.post().status_code, replayed(alice.post())) == (201, True)


def test_a_retry_that_is_refused_for_a_moment_does_not_run_unprotected(serve_lazily, alice):
    outages = []

    class Remote(TokenAuthentication):
        def authenticate(self, request):
            if outages:
                raise outages.pop()
            return super().authenticate(request)

    serve_lazily(lambda request: request.user and create(request), authentication_classes=[Remote])
    assert alice.post().status_code == 201
    outages.append(AuthenticationFailed("The identity provider did not answer."))
    assert (alice.post().status_code, Entry.objects.count()) == (401, 1)


@pytest.mark.parametrize(
    ("act", "status"), [(create, 201), (lambda request: request.user and create(request), 403)]
)
def test_a_session_needs_a_csrf_token_only_if_the_handler_asks(serve_lazily, alice, act, status):
    serve_lazily(act, authentication_classes=[SessionAuthentication])
    browser = Client(enforce_csrf_checks=True)
    browser.force_login(alice.user)
    assert browser.post("/x/").status_code == status


def test_a_receiver_of_key_missing_does_not_get_a_stale_token_refused(serve, missing):
    serve(view={"permission_classes": [AllowAny], "perform_authentication": lambda *args: None})
    assert Caller("Token stale").post(key=None).status_code == 201
    assert [event.actor for event in missing] == ["anonymous"]
