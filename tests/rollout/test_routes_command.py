import json
from io import StringIO

import pytest
from django.contrib import admin
from django.core.management import CommandError, call_command
from django.http import HttpResponse
from django.urls import include, path
from django.views import View
from django.views.decorators.http import require_POST, require_safe
from ninja import NinjaAPI
from rest_framework.permissions import AllowAny, IsAuthenticated
from rest_framework_api_key.permissions import HasAPIKey

from django_idempotency import idempotency_exempt, idempotent, presets, protect
from tests.rollout.test_protect import WRAPPERS, Mixed, Plain, at_x, function, routed

pytestmark = pytest.mark.any_database


def output(*options):
    out = StringIO()
    call_command("idempotency_routes", *options, stdout=out)
    return out.getvalue()


def listed():
    rows = json.loads(output("--json"))
    return [(row["method"], row["name"], row["mode"] or row["status"]) for row in rows]


def page(request):
    return HttpResponse()


def test_a_row(route):
    route([path("v1/", include((protect(at_x(function), presets.RECEIPT), "api")))])
    assert json.loads(output("--json")) == [
        {
            "route": "/v1/x/",
            "method": "POST",
            "name": "api:x",
            "view": "tests.rollout.test_protect.function",
            "status": "protected",
            "mode": "receipt",
            "required": True,
        }
    ]


def test_drfs_views(route):
    patterns = [each for each in routed(Mixed) if "format" not in str(each.pattern)]
    route(patterns)
    assert listed() == [
        ("POST", "x-list", "receipt"),
        ("POST", "x-bare", "unprotected"),
        ("POST", "x-exempt", "exempt"),
        *((method, "x-detail", "unprotected") for method in ("DELETE", "PATCH", "PUT")),
    ]
    route(protect(patterns, presets.IETF, exclude=["x-list", "x-bare"]))
    assert listed() == [
        ("POST", "x-list", "receipt"),
        ("POST", "x-bare", "exempt"),
        ("POST", "x-exempt", "exempt"),
        ("DELETE", "x-detail", "exempt"),
        ("PATCH", "x-detail", "reservation"),
        ("PUT", "x-detail", "exempt"),
    ]


def test_djangos_views(route, policy):
    class Bare(View):
        def post(self, request): ...

    views = {
        "any": page,
        "safe": require_safe(page),
        "post": require_POST(page),
        "form": require_POST(idempotent(presets.FORM)(page)),
        "exempt": idempotency_exempt(require_POST(page)),
        "excluded": require_POST(page),
        "class": Bare.as_view(),
        "protected": idempotent(type("Protected", (Bare,), {})).as_view(),
    }
    patterns = [path(name, view, name=name) for name, view in views.items()]
    route(protect([*patterns, path("admin/", admin.site.urls)], policy, exclude=["excluded"]))
    assert listed() == [
        *((method, "any", "unprotected") for method in ("DELETE", "PATCH", "POST", "PUT")),
        ("POST", "post", "unprotected"),
        ("POST", "form", "receipt"),
        ("POST", "exempt", "exempt"),
        ("POST", "excluded", "exempt"),
        ("POST", "class", "unprotected"),
        ("POST", "protected", "reservation"),
    ]


@pytest.mark.parametrize(
    "permissions",
    [[], [AllowAny], [HasAPIKey], [IsAuthenticated | HasAPIKey], [AllowAny, IsAuthenticated]],
)
def test_protect_counts_whatever_the_permissions(permissions, route, policy):
    """Only the request can tell a caller who is no user, and it refuses that caller's key."""
    route(protect(at_x(Plain.as_view(permission_classes=permissions)), policy))
    assert listed() == [("POST", "x", "reservation")]


def test_permissions_that_depend_on_the_action(route, policy):
    route(protect([path("", include("djoser.urls"))], policy, exclude=["user-list"]))
    assert {
        ("POST", "user-list", "exempt"),
        ("POST", "user-set-password", "reservation"),
        ("DELETE", "user-me", "reservation"),
    } <= set(listed())


def test_permissions_that_need_a_real_request(route, policy):
    view = type("Fussy", (Plain,), {"get_permissions": lambda self: self.kwargs["company"]})
    route(protect(at_x(view.as_view()), policy))
    assert listed() == [("POST", "x", "reservation")]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_view(wrapper, route, policy):
    route(protect(at_x(WRAPPERS[wrapper](function)), policy))
    assert listed() == [("POST", "x", "reservation")]


def test_it_fails_only_if_asked_and_something_is_unprotected(route, policy):
    route(at_x(function))
    assert "unprotected" in output()
    with pytest.raises(CommandError, match="1 write") as failure:
        output("--fail-on-unprotected")
    assert failure.value.returncode == 1
    route(protect(at_x(function), policy))
    assert output("--fail-on-unprotected").split()[-2:] == ["reservation", "optional"]


def test_ninjas_operations(route, policy):
    api = NinjaAPI(urls_namespace="ninja")

    @api.get("/x")
    def read(request): ...

    @api.post("/x")
    @idempotent(presets.RECEIPT)
    def pay(request): ...

    @api.put("/x")
    def bare(request): ...

    @api.delete("/x")
    def excluded(request): ...

    @api.patch("/y")
    @idempotency_exempt
    def exempt(request): ...

    route(protect([path("", api.urls)], policy, exclude=["ninja:excluded", "ninja:pay"]))
    assert listed() == [
        ("POST", "ninja:pay", "receipt"),
        ("PUT", "ninja:bare", "unprotected"),
        ("DELETE", "ninja:excluded", "exempt"),
        ("PATCH", "ninja:exempt", "exempt"),
    ]
