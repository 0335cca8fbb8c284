"""A protected Django function, inside which a DRF view does the authenticating."""

import pytest
from django.contrib.auth.models import User
from django.http import JsonResponse
from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import AllowAny, IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import idempotent, scopes
from tests.support.api import Caller, replayed

pytestmark = pytest.mark.any_database


class ByName(BaseAuthentication):
    """By a header that does not look like a credential."""

    def authenticate(self, request):
        name = request.headers.get("X-Who")
        return name and (User(username=name), None)


def named(name):
    caller = Caller()
    caller.headers["X-Who"] = name
    return caller


@pytest.fixture
def alice():
    return named("alice")


class Pay(APIView):
    authentication_classes = [ByName]
    permission_classes = [IsAuthenticated]

    def post(self, request):
        return Response({"payer": request.user.username}, status=201)


def without_wraps(view):
    return lambda request: view(request)


def test_its_callers_do_not_pass_for_guests(mode, mount, alice):
    mount(idempotent(mode=mode)(without_wraps(Pay.as_view())))
    first = alice.post()
    assert not replayed(named("bob").post())
    assert not replayed(Caller().post())
    assert "Decorate the DRF view" in str(first.exc_info[1])


def test_nor_if_the_response_is_made_anew_or_the_scope_has_more_parts(mode, mount, alice):
    def proxy(request):
        return JsonResponse(Pay.as_view()(request).data)

    scope = scopes.combine(scopes.per_user, scopes.shared("shop"))
    mount(idempotent(mode=mode, scope=scope)(proxy))
    assert "Decorate the DRF view" in str(alice.post().exc_info[1])
    assert not replayed(Caller().post())


def test_nor_if_a_scope_of_the_projects_own_calls_ours(mode, mount, alice):
    protected = idempotent(mode=mode, scope=lambda request: f"shop:{scopes.per_user(request)}")
    mount(protected(without_wraps(Pay.as_view())))
    first = alice.post()
    assert not replayed(named("bob").post())
    assert "Decorate the DRF view" in str(first.exc_info[1])


def test_a_scope_of_the_policys_own_may_tell_them_apart(mode, mount, alice):
    protected = idempotent(mode=mode, scope=scopes.per_header("X-Who"))
    mount(protected(without_wraps(Pay.as_view())))
    assert (alice.post().status_code, replayed(alice.post())) == (201, True)


def test_a_real_guest_is_served(mode, mount):
    mount(idempotent(mode=mode)(without_wraps(Pay.as_view(permission_classes=[AllowAny]))))
    assert (Caller().post().status_code, replayed(Caller().post())) == (201, True)
