"""A view may admit callers whom its scope cannot tell apart. Their keys are refused."""

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.urls import clear_url_caches, path
from rest_framework.permissions import AllowAny, BasePermission, IsAdminUser, IsAuthenticated
from rest_framework.views import APIView
from rest_framework_api_key.models import APIKey
from rest_framework_api_key.permissions import HasAPIKey

from django_idempotency import protect, scopes
from django_idempotency.models import Record
from tests import urls
from tests.support.api import Caller, Handler, create, replayed

pytestmark = pytest.mark.any_database


class Custom(BasePermission):
    pass


ADMIT_WITHOUT_A_USER = [
    {"permission_classes": [HasAPIKey]},
    {"permission_classes": [HasAPIKey | IsAuthenticated]},
    {"permission_classes": [IsAdminUser | HasAPIKey]},
    {"permission_classes": [HasAPIKey | Custom]},
    {"permission_classes": [HasAPIKey, Custom]},
    {"permission_classes": [HasAPIKey | IsAuthenticated, Custom]},
    {"permission_classes": [(HasAPIKey & Custom) | IsAdminUser]},
    {"permission_classes": [~IsAuthenticated]},
    {"permission_classes": [AllowAny | IsAuthenticated]},
    {"permission_classes": [Custom], "authentication_classes": []},
]
ADMIT_EVERYONE = [{"permission_classes": []}, {"permission_classes": [AllowAny]}]
TENANT_AND_USER = scopes.combine(scopes.per_header("X-Tenant"), scopes.per_user)


@pytest.fixture
def key_holder(settings):
    settings.API_KEY_CUSTOM_HEADER = "HTTP_X_API_KEY"
    caller = Caller(raise_request_exception=True)
    caller.headers = {"X-Api-Key": APIKey.objects.create_key(name="a")[1], "X-Tenant": "acme"}
    return caller


@pytest.mark.parametrize("scope", [scopes.per_credential, TENANT_AND_USER])
@pytest.mark.parametrize("view", ADMIT_WITHOUT_A_USER)
def test_a_scope_that_needs_a_user_refuses_before_the_handler(serve, key_holder, view, scope):
    handler = serve(view=view, scope=scope)
    with pytest.raises(ImproperlyConfigured, match=r"Use scopes\.per_header"):
        key_holder.post()
    assert handler.runs == 0
    assert not Record.objects.exists()


@pytest.mark.parametrize("view", ADMIT_WITHOUT_A_USER)
def test_the_scope_that_the_refusal_names_mends_it(serve, key_holder, view):
    handler = serve(view=view, scope=scopes.per_header("X-Api-Key"))
    assert key_holder.post().status_code == 201
    assert replayed(key_holder.post())
    assert handler.runs == 1


@pytest.mark.parametrize("view", ADMIT_WITHOUT_A_USER + ADMIT_EVERYONE)
def test_protect_refuses_before_the_handler(mount, policy, key_holder, view):
    handler = Handler(create)
    cls = type("V", (APIView,), {"post": lambda self, request: handler(request), **view})
    urls.urlpatterns[:0] = protect([path("x/", cls.as_view())], policy)
    clear_url_caches()
    with pytest.raises(ImproperlyConfigured, match="Exclude the route"):
        key_holder.post()
    assert handler.runs == 0
    assert not Record.objects.exists()
