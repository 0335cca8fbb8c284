"""Every way of attaching a policy to a view, and the ways that cannot work."""

import subprocess
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.http import HttpResponse
from django.utils.decorators import method_decorator
from django.views import View as PlainView
from rest_framework import generics, viewsets
from rest_framework.decorators import action, api_view
from rest_framework.response import Response
from rest_framework.test import APIRequestFactory, force_authenticate
from rest_framework.views import APIView

from django_idempotency import IdempotentMixin, idempotency_exempt, idempotent, presets
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import KEY, OTHER_KEY, Entries, EntrySerializer, create, refusal, replayed
from tests.support.servers import ROOT


def class_decorator(policy):
    @idempotent(policy)
    class View(Entries):
        pass

    return View


def mixin(policy):
    class View(IdempotentMixin, Entries):
        idempotency_policy = policy

    return View


def policy_given_to_as_view(policy):
    class View(IdempotentMixin, Entries):
        pass

    return View.as_view({"post": "create"}, idempotency_policy=policy)


def generic_create(policy):
    class View(generics.CreateAPIView):
        serializer_class = EntrySerializer

        @idempotent(policy)
        def create(self, request):
            return super().create(request)

    return View


def generic_create_with_mixin(policy):
    class View(IdempotentMixin, generic_create(policy)):
        pass

    return View


def through_method_decorator(policy):
    @method_decorator(idempotent(policy), name="create")
    class View(Entries):
        pass

    return View


def above_api_view(policy):
    return idempotent(policy)(api_view(["POST"])(create))


def below_api_view(policy):
    return api_view(["POST"])(idempotent(policy)(create))


def everywhere_at_once(policy):
    @idempotent
    class View(generic_create_with_mixin(policy)):
        @idempotent
        def post(self, request):
            return super().post(request)

    return View


def dispatch_that_skips_super(policy):
    class View(mixin(policy)):
        def dispatch(self, request, *args, **kwargs):
            return APIView.dispatch(self, request, *args, **kwargs)

    return View


def override_of_a_decorated_method(policy):
    class View(generic_create_with_mixin(policy)):
        def create(self, request):
            return create(request)

    return View


HANDLER_ONLY = [through_method_decorator, below_api_view]
WHOLE = [
    generic_create,
    class_decorator,
    mixin,
    policy_given_to_as_view,
    generic_create_with_mixin,
    above_api_view,
    everywhere_at_once,
    dispatch_that_skips_super,
    override_of_a_decorated_method,
]


@pytest.mark.parametrize("form", HANDLER_ONLY + WHOLE)
def test_each_form_protects_once(mode, atomic_requests, policy, mount, alice, form):
    mount(form(policy))
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.content, replayed(second)) == (201, first.content, True)
    assert (Entry.objects.count(), Record.objects.get().mode) == (1, mode)


@pytest.mark.parametrize("with_mixin", [False, True])
def test_decorators_work_above_and_below_action(mount, alice, with_mixin):
    class View(*[IdempotentMixin] * with_mixin, viewsets.ViewSet):
        @idempotent(presets.RECEIPT)
        @action(detail=False, methods=["post"])
        def above(self, request):
            return create(request)

        @action(detail=False, methods=["post"])
        @idempotent(presets.RECEIPT, required=False)
        def below(self, request):
            return create(request)

        @below.mapping.delete
        @idempotency_exempt
        def exempt(self, request):
            return Response(request.idempotency.key)

    mount(View)
    assert refusal(alice.post(path="/x/above/", key=None)) == (400, "key_required")
    assert alice.post(path="/x/below/", key=None).status_code == 201
    assert [replayed(alice.post(path="/x/above/")) for _ in range(2)] == [False, True]
    assert refusal(alice.post(path="/x/below/")) == (409, "conflict")
    assert alice.send("DELETE", "/x/below/").data is None


def test_a_method_beats_its_class_which_beats_the_project(settings, mount, alice):
    settings.IDEMPOTENCY_POLICY = "django_idempotency.presets.RECEIPT"

    @idempotent(retention=presets.RESERVATION.retention)
    class View(APIView):
        def post(self, request):
            return create(request)

        @idempotent(required=False)
        def put(self, request):
            return create(request)

        @idempotent(presets.RESERVATION)
        def patch(self, request):
            return create(request)

    mount(View)
    statuses = [alice.send(verb, "/x/", key=None).status_code for verb in ("POST", "PUT", "PATCH")]
    assert statuses == [400, 201, 201]
    alice.send("PUT", "/x/")
    alice.send("PATCH", "/x/", key="short")
    assert Record.objects.get(method="PUT", mode="receipt").expires_at is not None
    assert Record.objects.get(method="PATCH").mode == "reservation"


@pytest.mark.parametrize("with_mixin", [False, True])
@pytest.mark.parametrize("base", [Entries, generics.RetrieveUpdateDestroyAPIView])
def test_the_lookup_follows_drfs_delegation(mount, alice, base, with_mixin):
    class View(*[IdempotentMixin] * with_mixin, base):
        queryset, serializer_class = Entry.objects.all(), EntrySerializer

        @idempotent(presets.RECEIPT)
        def update(self, request, **kwargs):
            return super().update(request, **kwargs)

        @idempotency_exempt
        def destroy(self, request, **kwargs):
            return super().destroy(request, **kwargs)

    mount(View, "x/" if base is Entries else "x/<pk>/")
    path = f"/x/{Entry.objects.create().pk}/"
    assert [replayed(alice.send("PATCH", path)) for _ in range(2)] == [False, True]
    assert Record.objects.get().mode == "receipt"
    assert [alice.send("DELETE", path).status_code for _ in range(2)] == [204, 404]


def test_decorating_a_subclass_leaves_its_parent_alone(mount, alice):
    class_decorator(presets.RECEIPT)
    mount(Entries)
    assert [alice.post().status_code for _ in range(2)] == [201, 201]
    assert not Record.objects.exists()


async def async_handler(self, request):
    return HttpResponse()


@pytest.mark.parametrize(
    ("define", "fix"),
    [
        (lambda: idempotent(type("V", (APIView,), {"post": async_handler})), "Write it with def"),
        (lambda: type("V", (IdempotentMixin, Entries), {"create": async_handler}), "with def"),
        (lambda: idempotent(api_view(["PUT"])(async_handler)), "Write it with def"),
        (lambda: idempotent(type("V", (), {})), "Derive it from View or APIView"),
        (lambda: type("V", (PlainView, IdempotentMixin), {}), "List it first"),
        (lambda: type("V", (Entries, IdempotentMixin), {}), "List it first"),
        (lambda: type("V", (APIView, IdempotentMixin), {}), "List it first"),
        (lambda: idempotent(APIView.as_view()), "Decorate the class"),
    ],
)
def test_a_form_that_cannot_be_protected_fails_at_import(define, fix):
    with pytest.raises(ImproperlyConfigured, match=fix):
        define()


def test_a_bad_argument_fails_at_import():
    with pytest.raises(TypeError, match="requried"):
        idempotent(requried=True)
    with pytest.raises(ValueError, match="mode"):
        idempotent(presets.RECEIPT, mode="exactly-once")
    with pytest.raises(TypeError, match="takes a Policy"):
        idempotent("receipt")


def test_the_root_imports_without_settings_or_models():
    code = "import sys, django_idempotency; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env={}).split()
    assert b"django_idempotency.presets" in modules
    assert not {b"django_idempotency.models", b"rest_framework.views"} & set(modules)


@pytest.mark.parametrize("form", [mixin, above_api_view])
def test_a_direct_call_without_a_key_opens_no_transaction(
    set_atomic_requests, django_assert_num_queries, alice, form
):
    set_atomic_requests()
    view = form(presets.RESERVATION)
    view = view.as_view({"post": "create"}) if isinstance(view, type) else view
    request = APIRequestFactory().post("/", {"amount": 1})
    force_authenticate(request, alice.user)
    with transaction.atomic(), django_assert_num_queries(1):
        assert view(request).status_code == 201


@pytest.mark.django_db
def test_a_direct_call_with_a_key_spares_the_tests_transaction(
    mode, policy, set_atomic_requests, alice
):
    set_atomic_requests()
    view = mixin(policy).as_view({"post": "create"})
    statuses = []
    for key, amount in [(KEY, 1), (KEY, 2), (OTHER_KEY, "no"), (KEY, 1)]:
        headers = {**alice.headers, "Idempotency-Key": key}
        statuses.append(
            view(APIRequestFactory().post("/", {"amount": amount}, headers=headers)).status_code
        )
    assert (statuses, Entry.objects.count()) == ([201, 409, 400, 201], 1)
