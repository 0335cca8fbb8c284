"""One policy for all the DRF views in a list of patterns."""

from functools import partial, update_wrapper, wraps

import adrf.views
import adrf.viewsets
import pytest
from django.conf.urls.i18n import i18n_patterns
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import include, path, resolve, reverse
from django.views.decorators.cache import cache_page, never_cache
from django.views.decorators.csrf import csrf_exempt
from drf_spectacular.generators import SchemaGenerator
from rest_framework.authentication import BaseAuthentication
from rest_framework.decorators import action, api_view
from rest_framework.permissions import AllowAny
from rest_framework.response import Response
from rest_framework.routers import DefaultRouter
from rest_framework.urlpatterns import format_suffix_patterns
from rest_framework.views import APIView

from django_idempotency import (
    IdempotentMixin,
    current,
    idempotency_exempt,
    idempotent,
    presets,
    protect,
    scopes,
)
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import KEY, OTHER_KEY, Caller, Entries, create, refusal, replayed

pytestmark = pytest.mark.any_database


class Plain(APIView):
    def post(self, request, **kwargs):
        return create(request)


class OwnInit(Plain):
    def __init__(self):
        super().__init__()


@api_view(["POST"])
def function(request, **kwargs):
    return create(request)


class Mixed(Entries):
    @idempotent(presets.RECEIPT)
    def create(self, request):
        return create(request)

    @action(detail=False, methods=["post"])
    def bare(self, request):
        return create(request)

    @action(detail=False, methods=["post"])
    @idempotency_exempt
    def exempt(self, request):
        return create(request)


def routed(viewset):
    router = DefaultRouter()
    router.register("x", viewset, basename="x")
    return router.urls


def at_x(view):
    return [path("x/", view, name="x")]


def happens_once(caller, path="/x/", key=KEY):
    before = Entry.objects.count()
    first, second = (caller.post(path=path, key=key) for _ in range(2))
    assert (first.status_code, second.status_code) == (201, 201)
    assert Entry.objects.count() - before == (1 if replayed(second) else 2)
    return replayed(second)


def problems():
    return sorted(each.id[-4:] for each in checks.run_checks(tags=["django_idempotency"]))


def key_parameters(path, method="post"):
    operation = SchemaGenerator().get_schema(public=True)["paths"][path][method]
    headers = [each for each in operation.get("parameters", []) if each["in"] == "header"]
    return [(each["name"], each["required"]) for each in headers]


SHAPES = {
    "class": (lambda: at_x(Plain.as_view()), "/x/"),
    "own __init__": (lambda: at_x(OwnInit.as_view()), "/x/"),
    "api_view": (lambda: at_x(function), "/x/"),
    "router": (lambda: routed(Entries), "/x/"),
    "router's suffix": (lambda: routed(Entries), "/x.json"),
    "suffix": (lambda: format_suffix_patterns(at_x(function)), "/x.json"),
    "i18n": (lambda: i18n_patterns(*at_x(function)), "/en/x/"),
    "nested": (
        lambda: [path("a/", include(([path("b/", include((at_x(function), "b")))], "a")))],
        "/a/b/x/",
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_of_route(mode, atomic_requests, shape, policy, route, alice):
    patterns, url = SHAPES[shape]
    route(protect(patterns(), policy))
    assert happens_once(alice, url)
    assert Record.objects.get().mode == mode
    assert not happens_once(alice, url, key=None)
    assert problems() == []


def test_suffixes_added_afterwards(policy, route, alice):
    route(format_suffix_patterns(protect(at_x(function), policy)))
    assert happens_once(alice, "/x.json")


def test_the_originals_are_unchanged(policy, route, alice):
    patterns = [path("", include(at_x(never_cache(Plain.as_view()))))]
    before = dict(vars(Plain))
    route([path("new/", include(protect(patterns, policy))), *patterns])
    assert happens_once(alice, "/new/x/")
    assert not happens_once(alice, "/x/")
    assert dict(vars(Plain)) == before


def test_names_and_arguments_survive(policy, route, alice):
    class Echo(APIView):
        greeting = None

        def post(self, request, **kwargs):
            return Response([isinstance(self, Echo), self.greeting, kwargs])

    inner = [path("<int:pk>/", Echo.as_view(greeting="hi"), {"b": 2}, name="echo")]
    patterns = [path("v1/", include((inner, "app"), "v1"), {"a": 1}), path("f/", function)]
    route(protect(patterns, policy))
    assert reverse("v1:echo", args=[7]) == reverse("app:echo", args=[7]) == "/v1/7/"
    assert alice.post(path="/v1/7/").json() == [True, "hi", {"a": 1, "b": 2, "pk": 7}]
    assert Record.objects.get().view_name == "v1:echo"
    assert (reverse(function), resolve("/f/").func) == ("/f/", function)
    assert resolve("/f/").view_name == f"{__name__}.function"


def stamp(view, request):
    response = view(request)
    response["Cache-Control"] = "no-store"
    return response


class Stamping:
    def __init__(self, view):
        update_wrapper(self, view)
        self.view = view

    def __call__(self, request):
        return stamp(self.view, request)


WRAPPERS = {
    "django's": never_cache,
    "several": lambda view: csrf_exempt(cache_page(60)(never_cache(view))),
    "without wraps": lambda view: csrf_exempt(lambda request: stamp(view, request)),
    "partial": lambda view: partial(stamp, view),
    "instance": Stamping,
}


@pytest.mark.parametrize("view", [Plain.as_view(), Entries.as_view({"post": "create"}), function])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_survive(wrapper, view, atomic_requests, policy, route, alice):
    route(protect(at_x(WRAPPERS[wrapper](view)), policy))
    assert happens_once(alice)
    assert "no-store" in alice.post()["Cache-Control"]
    assert problems() == []


def test_a_wrapper_that_keeps_its_view_out_of_reach_is_an_error(policy):
    views = {"current": function}
    wrapper = wraps(function)(lambda request: views["current"](request))
    with pytest.raises(ImproperlyConfigured, match=r"wrapper of function, at 'x/'.*exclude"):
        protect(at_x(wrapper), policy)
    protect(at_x(wrapper), policy, exclude=["x"])


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("opts_out", [True, False])
def test_atomic_requests_survives(atomic_requests, opts_out, is_known, method, route, alice):
    class Probe(APIView):
        permission_classes = [AllowAny]

        def post(self, request):
            return Response(connection.in_atomic_block)

        get = post

    view = transaction.non_atomic_requests(Probe.as_view()) if opts_out else Probe.as_view()
    route(protect(at_x(view), presets.RESERVATION))
    for key in (KEY, None) if is_known else (None,):
        response = (alice if is_known else Caller()).send(method, "/x/", key=key)
        assert response.json() == (atomic_requests and not opts_out)


def test_a_decorated_handler_keeps_its_policy_and_the_rest_get_the_routes(
    atomic_requests, route, alice
):
    route(protect(routed(Mixed), presets.RESERVATION))
    assert refusal(alice.post(key=None)) == (400, "key_required")
    assert happens_once(alice)
    assert happens_once(alice, "/x/bare/", OTHER_KEY)
    assert not happens_once(alice, "/x/exempt/")
    modes = dict(Record.objects.values_list("path", "mode"))
    assert modes == {"/x/": "receipt", "/x/bare/": "reservation"}
    assert problems() == []


def test_a_protected_or_exempt_class_is_left_as_it_is(policy):
    class Mixin(IdempotentMixin, Plain):
        pass

    exempt = idempotency_exempt(type("Exempt", (Plain,), {}))
    patterns = [*at_x(Mixin.as_view()), *at_x(exempt.as_view()), *at_x(lambda r: HttpResponse())]
    patterns += at_x(idempotent(WRAPPERS["without wraps"](function)))
    assert protect(patterns, policy) == patterns


def test_a_views_policy_attribute_wins(route, alice):
    view = type("Own", (Plain,), {"idempotency_policy": presets.RECEIPT})
    route(protect(at_x(view.as_view()), presets.RESERVATION))
    assert happens_once(alice)
    assert (Record.objects.get().mode, problems()) == ("receipt", [])


def test_the_inner_protect_decides(route, alice):
    inner = [*at_x(function), path("y/", function, name="y")]
    route(protect(protect(inner, presets.RECEIPT, exclude=["y"]), presets.RESERVATION))
    assert happens_once(alice)
    assert not happens_once(alice, "/y/")
    assert Record.objects.get().mode == "receipt"


def test_exclude(policy, route, alice):
    names = ["report-a", "report-b", "pay"]
    inner = [path(f"{name}/", function, name=name) for name in names]
    patterns = [path("", include((inner, "shop")))]
    route(protect(patterns, policy, exclude=["shop:report-*"]))
    assert [happens_once(alice, f"/{name}/") for name in names] == [False, False, True]
    with pytest.raises(ImproperlyConfigured, match=r"'report-\*', which matches no route"):
        protect(patterns, policy, exclude=["shop:pay", "report-*"])


def test_csrf_exemptions_survive(policy, route, alice):
    class Hook:
        csrf_exempt = True

        def __call__(self, request):
            return HttpResponse(status=201)

    patterns = [*at_x(function), path("hook/", Hook(), name="hook")]
    route(protect(patterns, policy, exclude=["hook"]))
    alice.client_options["enforce_csrf_checks"] = True
    assert [alice.post(path=url).status_code for url in ("/x/", "/hook/")] == [201, 201]


def test_bad_arguments(policy):
    with pytest.raises(TypeError, match="list of names"):
        protect(at_x(function), policy, exclude="x")
    with pytest.raises(TypeError, match="takes a Policy"):
        protect(at_x(function), "receipt")


def test_each_request_is_decided_after_authentication(route, alice):
    route(protect(at_x(Plain.as_view(permission_classes=[AllowAny])), presets.RECEIPT))
    for key in (KEY, None):
        assert "Exclude the route" in str(Caller().post(key=key).exc_info[1])
    assert not Entry.objects.exists()
    assert happens_once(alice)
    assert refusal(alice.post(key=None)) == (400, "key_required")
    alice.token.delete()
    assert alice.post().status_code == 401


def test_steps_resume_under_protect(route, alice):
    endings = [TimeoutError(), None]

    @api_view(["POST"])
    def checkout(request):
        current().step("order", lambda: Entry.objects.create().pk, mode="receipt")
        if error := endings.pop(0):
            raise error
        return Response(status=201)

    route(protect(at_x(checkout), presets.RESUMABLE))
    assert [alice.post().status_code for _ in range(3)] == [500, 201, 201]
    assert Entry.objects.count() == 1


def test_a_client_with_a_token_and_no_user_is_authenticated(policy, route):
    class Machine(BaseAuthentication):
        def authenticate(self, request):
            return None, "machine"

    view = Plain.as_view(authentication_classes=[Machine], permission_classes=[])
    route(protect(at_x(view), policy.replace(scope=scopes.shared("machine"))))
    assert happens_once(Caller())


def test_the_checks_see_the_policy(route):
    route(protect(at_x(transaction.atomic(function)), presets.RESERVATION))
    assert problems() == ["E016"]
    for view in (OwnInit.as_view(), WRAPPERS["without wraps"](function)):
        route(protect(at_x(view), presets.MUCANDA))
        assert problems() == ["E011"]


@pytest.mark.parametrize("shape", ["class", "own __init__", "api_view", "router", "nested"])
def test_openapi_sees_the_policy(shape, route):
    patterns, url = SHAPES[shape]
    route(protect(patterns(), presets.LIQI.replace(required=True)))
    assert key_parameters(url) == [("X-Idempotency-Key", True)]


def test_openapi_tells_the_actions_apart(route):
    policy = presets.LIQI.replace(required=lambda request: True)
    route(protect(routed(Mixed), policy, exclude=["x-detail"]))
    assert key_parameters("/x/") == [("Idempotency-Key", True)]
    assert key_parameters("/x/bare/") == [("X-Idempotency-Key", False)]
    assert key_parameters("/x/exempt/") == key_parameters("/x/{id}/", "put") == []


class AsyncPlain(adrf.views.APIView):
    async def post(self, request):
        return Response({"id": (await Entry.objects.acreate()).pk}, status=201)


class AsyncSet(adrf.viewsets.ViewSet):
    create = AsyncPlain.post


@pytest.mark.parametrize("view", [AsyncPlain, AsyncSet])
def test_adrf(mode, atomic_requests, view, policy, route, alice):
    actions = [{"post": "create"}] if view is AsyncSet else []
    route(protect(at_x(never_cache(view.as_view(*actions, permission_classes=[]))), policy))
    assert happens_once(alice)
    assert not happens_once(alice, key=None)
    assert "not users" in str(Caller().post().exc_info[1])
    assert "no-store" in alice.post()["Cache-Control"]
