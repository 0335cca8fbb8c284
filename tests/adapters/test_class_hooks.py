"""A protected view is served by the project's own class, whose hooks have run once."""

import pytest
from django.http import HttpResponse
from django.urls import path
from django.views import View
from rest_framework.permissions import IsAdminUser, IsAuthenticated
from rest_framework.test import APIRequestFactory, force_authenticate
from rest_framework.views import APIView

from django_idempotency import IdempotentMixin, idempotent, presets, protect
from tests.app.models import Entry
from tests.support.api import KEY, Caller, create, replayed

pytestmark = pytest.mark.any_database


def post(self, request):
    return create(request)


def by_decorator(base, **keywords):
    return idempotent(type(base)("Refund", (base,), {"post": post}, **keywords)).as_view()


def by_mixin(base, **keywords):
    return type(base)("Refund", (IdempotentMixin, base), {"post": post}, **keywords).as_view()


def by_method(base, **keywords):
    return type(base)("Refund", (base,), {"post": idempotent(post)}, **keywords).as_view()


def by_route(base, **keywords):
    view = type(base)("Refund", (base,), {"post": post}, **keywords).as_view()
    return protect([path("", view)], presets.RESERVATION)[0].callback


@pytest.fixture(params=[by_decorator, by_mixin, by_method, by_route])
def protected(request):
    return request.param


def assert_only_staff_may_post(alice):
    assert alice.post().status_code == 403
    assert not Entry.objects.exists()
    alice.user.is_staff = True
    alice.user.save()
    assert alice.post().status_code == 201
    assert replayed(alice.post())


def test_a_class_keyword_keeps_its_permission(protected, mount, alice):
    seen = []

    class Base(APIView):
        def __init_subclass__(cls, staff_only=False, **kwargs):
            super().__init_subclass__(**kwargs)
            seen.append(cls.__name__)
            cls.permission_classes = [IsAdminUser if staff_only else IsAuthenticated]

    mount(protected(Base, staff_only=True))
    assert_only_staff_may_post(alice)
    assert seen == ["Refund"]


def test_a_metaclass_registry_knows_the_class_that_serves(protected, mount, alice):
    registry = {}

    class Registering(type):
        def __new__(metaclass, name, bases, members, staff_only=False):
            cls = super().__new__(metaclass, name, bases, members)
            registry[cls] = [IsAdminUser()] if staff_only else []
            return cls

    class Base(APIView, metaclass=Registering):
        def get_permissions(self):
            return registry.get(type(self), [IsAuthenticated()])

    mount(protected(Base, staff_only=True))
    assert_only_staff_may_post(alice)
    assert [cls.__name__ for cls in registry] == ["Base", "Refund"]


def test_the_projects_as_view_runs_once(protected):
    seen = []

    class Base(APIView):
        @classmethod
        def as_view(cls, **initkwargs):
            seen.append(cls.__name__)
            return super().as_view(**initkwargs)

    protected(Base)
    assert seen == ["Refund"]


@pytest.mark.parametrize("base", [APIView, View])
def test_a_subclass_that_skips_its_parents_new_and_init_is_protected(mount, base):
    @idempotent
    class Parent(base):
        permission_classes = []

    @mount
    class Child(Parent):
        def __new__(cls):
            return object.__new__(cls)

        def __init__(self):
            self.status = 201

        def post(self, request):
            return HttpResponse(status=self.status)

    assert Caller().post().status_code == 201
    assert replayed(Caller().post())


def test_a_view_that_is_dispatched_by_hand_is_protected(alice):
    view_class = idempotent(type("Refund", (APIView,), {"post": post}))
    for _ in range(2):
        request = APIRequestFactory().post("/", headers={"Idempotency-Key": KEY})
        force_authenticate(request, alice.user)
        view_class().dispatch(request)
    assert Entry.objects.count() == 1
