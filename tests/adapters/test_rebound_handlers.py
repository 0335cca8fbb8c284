"""A view that picks its handler for each request, as by the API's version."""

from contextlib import suppress
from functools import partial

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import IntegrityError, transaction
from django.http import HttpResponse
from django.views import View
from rest_framework.views import APIView

from django_idempotency import idempotent, presets
from tests.app.models import Entry
from tests.support.api import Caller, create, replayed

pytestmark = pytest.mark.any_database


class Versioned(APIView):
    def post(self, request):
        raise NotImplementedError

    def post_v2(self, request):
        return create(request)


class InInitial(Versioned):
    def initial(self, request, *args, **kwargs):
        super().initial(request, *args, **kwargs)
        self.post = self.post_v2


class InDispatch(Versioned):
    def dispatch(self, request, *args, **kwargs):
        self.post = self.post_v2
        return super().dispatch(request, *args, **kwargs)


class AsPartial(Versioned):
    def initial(self, request):
        super().initial(request)
        self.post = partial(self.post_v2)


class Decorated(Versioned):
    def initial(self, request):
        super().initial(request)
        self.post = transaction.atomic(self.post_v2)


class AsLambda(Versioned):
    def initial(self, request):
        super().initial(request)
        self.post = lambda request: self.post_v2(request)


@pytest.mark.parametrize("base", [InInitial, InDispatch, AsPartial, Decorated, AsLambda])
def test_the_handler_that_it_picks_is_protected(mode, atomic_requests, mount, alice, base):
    mount(idempotent(mode=mode)(type("V", (base,), {})))
    first, retry = alice.post(), alice.post()
    assert (first.status_code, replayed(retry), Entry.objects.count()) == (201, True, 1)


def test_a_django_view_may_not_replace_its_handler(mount):
    @mount
    @idempotent
    class Replacing(View):
        def dispatch(self, request):
            self.post = lambda request: HttpResponse(Entry.objects.create())
            return super().dispatch(request)

    with pytest.raises(ImproperlyConfigured, match="Choose between the two inside post"):
        Caller(raise_request_exception=True).post()
    assert not Entry.objects.exists()


def test_a_django_view_may_keep_an_object_under_a_handlers_name(mount):
    @mount
    @idempotent
    class Comment(View):
        def post(self, request):
            self.post = Entry.objects.create()
            return HttpResponse(self.post, status=201)

    assert (Caller().post().status_code, replayed(Caller().post())) == (201, True)


@pytest.mark.parametrize(
    "post",
    [
        lambda self, request: super(self.__class__, self).post(request),
        transaction.atomic(lambda self, request: super(type(self), self).post(request)),
    ],
)
def test_super_may_be_given_the_instances_class(mount, alice, post):
    parent = type("Parent", (APIView,), {"post": Versioned.post_v2})
    mount(idempotent(type("V", (parent,), {"post": post})))
    assert alice.post().status_code == 201
    assert replayed(alice.post())


def test_a_view_may_not_pick_its_policy(mount, new_caller):
    @mount
    @idempotent(presets.RECEIPT)
    class Picking(InInitial):
        def initial(self, request):
            self.idempotency_policy = presets.RESERVATION
            super().initial(request)

    with pytest.raises(ImproperlyConfigured, match="during a request"):
        new_caller("bob", raise_request_exception=True).post()
    assert not Entry.objects.exists()


@pytest.mark.parametrize("base", [APIView, View])
def test_a_dispatch_may_not_try_again_after_a_rollback(base, atomic_requests, mount):
    @mount
    @idempotent(presets.RECEIPT)
    class Retrying(base):
        permission_classes = []

        def dispatch(self, request):
            with suppress(IntegrityError):
                return super().dispatch(request)
            return super().dispatch(request)

        def post(self, request):
            if failures:
                raise failures.pop()
            return HttpResponse(Entry.objects.create(), status=201)

    failures = [IntegrityError]
    with pytest.raises(ImproperlyConfigured, match="a second time"):
        Caller(raise_request_exception=True).post()
    assert (Caller().post().status_code, Entry.objects.count()) == (201, 1)
