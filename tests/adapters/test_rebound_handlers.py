"""A DRF view that picks its handler for each request, as by the API's version."""

from functools import partial, wraps

import pytest
from django.db import transaction
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import idempotent
from tests.app.models import Entry
from tests.support.api import create, replayed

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


@pytest.mark.parametrize("base", [InInitial, InDispatch, AsPartial, Decorated])
def test_the_handler_that_it_picks_is_protected(mode, atomic_requests, mount, alice, base):
    mount(idempotent(mode=mode)(type("V", (base,), {})))
    first, retry = alice.post(), alice.post()
    assert (first.status_code, replayed(retry), Entry.objects.count()) == (201, True, 1)


def by_attribute(check, handler):
    view = check.__self__
    view.unchecked = handler
    return view.checked


@pytest.mark.parametrize(
    "around",
    [
        lambda check, handler: lambda request: check(handler, request),
        lambda check, handler: wraps(handler)(lambda request: check(handler, request)),
        partial,
        by_attribute,
    ],
    ids=["closure", "wraps", "partial", "attribute"],
)
def test_a_check_that_it_puts_around_the_handler_also_meets_a_retry(mode, mount, alice, around):
    @mount
    @idempotent(mode=mode)
    class Checking(APIView):
        def initial(self, request):
            super().initial(request)
            self.post = around(self.check, self.post)

        def check(self, handler, request):
            return handler(request) if allowed else Response(status=403)

        def checked(self, request):
            return self.check(self.unchecked, request)

        def post(self, request):
            return create(request)

    allowed = True
    first, retry = alice.post(), alice.post()
    assert (first.status_code, replayed(retry), Entry.objects.count()) == (201, True, 1)
    allowed = False
    assert alice.post().status_code == 403
