"""Under ATOMIC_REQUESTS, the code around a protected view shares the request's transaction."""

from functools import wraps

import pytest
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path
from rest_framework.authentication import TokenAuthentication
from rest_framework.exceptions import ValidationError
from rest_framework.permissions import BasePermission
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import idempotent, presets, protect
from django_idempotency.models import Record
from tests import urls
from tests.app.models import Entry
from tests.contract import adapters
from tests.support.api import KEY, Caller, create, replayed, returning, write_then


@pytest.fixture(autouse=True)
def under_atomic_requests(set_atomic_requests, mount):
    set_atomic_requests()


def spending_a_credit(view):
    @wraps(view)
    def spend(request):
        credit = Entry.objects.select_for_update().get(owner="credits")
        response = view(request)
        Entry.objects.filter(pk=credit.pk).update(amount=credit.amount - 1)
        if "X-Fail" in request.headers:
            raise TimeoutError
        return response

    return spend


def spending_first(view):
    @wraps(view)
    def spend(request):
        Entry.objects.filter(owner="credits").update(amount=9)
        return view(request)

    return spend


def by_route(decorator, cls, policy):
    urls.urlpatterns[:0] = protect([path("x/", decorator(cls.as_view()))], policy)


def by_class(decorator, cls, policy):
    urls.urlpatterns.insert(0, path("x/", decorator(idempotent(policy)(cls).as_view())))


@pytest.fixture(params=[by_route, by_class])
def wrap(request, policy):
    Entry.objects.create(owner="credits", amount=10)

    def add(decorator, act):
        cls = type("V", (APIView,), {"post": lambda self, request: act(request)})
        request.param(decorator, cls, policy)

    return add


def credits():
    return Entry.objects.get(owner="credits").amount


# With a key, a reservation has to commit what came before the handler.
as_unprotected = pytest.mark.parametrize(
    ("mode", "key"), [("receipt", KEY), ("receipt", None), ("reservation", None)]
)


@as_unprotected
def test_a_decorator_is_rolled_back_with_a_raised_400(mode, key, wrap, alice):
    wrap(spending_first, write_then(ValidationError("no")))
    assert alice.post(key=key).status_code == 400
    assert credits() == 10


@as_unprotected
def test_a_decorator_commits_with_a_returned_400(mode, key, wrap, alice):
    wrap(spending_first, returning(400))
    assert alice.post(key=key).status_code == 400
    assert credits() == 9


@as_unprotected
def test_a_decorator_may_hold_a_lock(mode, key, wrap, alice):
    wrap(spending_a_credit, create)
    assert alice.post(key=key).status_code == 201
    assert credits() == 9


@as_unprotected
def test_a_decorator_that_fails_afterwards_takes_the_views_writes_along(mode, key, wrap, alice):
    wrap(spending_a_credit, create)
    assert alice.post(key=key, headers={"X-Fail": "1"}).status_code == 500
    assert Entry.objects.count() == 1
    assert not Record.objects.exists()


def test_a_decorators_lock_that_a_reservation_would_lose_is_refused(postgresql, wrap, alice):
    wrap(spending_a_credit, create)
    assert "FOR UPDATE" in str(alice.post().exc_info[1])
    assert Entry.objects.count() == 1


def note_last_seen():
    Entry.objects.update_or_create(owner="seen")


@pytest.mark.parametrize("adapter", ["drf", "django_function", "django_class", "ninja"])
def test_an_authenticator_may_lock_in_a_block_of_its_own(adapter, serve, alice, monkeypatch):
    class Noting(TokenAuthentication):
        def authenticate(self, request):
            note_last_seen()
            return super().authenticate(request)

    monkeypatch.setattr(adapters, "AUTHENTICATORS", [Noting])
    serve()
    assert alice.post().status_code == 201
    assert replayed(alice.post())


def test_an_authenticators_lock_on_the_requests_transaction_counts(postgresql, mount):
    class Locking(TokenAuthentication):
        def authenticate(self, request):
            list(Entry.objects.select_for_update())

    members = {"authentication_classes": [Locking], "permission_classes": [], "post": create}
    mount(idempotent(type("V", (APIView,), members)))
    assert "FOR UPDATE" in str(Caller().post().exc_info[1])


def test_a_permissions_lock_counts_though_its_block_has_ended(postgresql, mount, alice):
    class Noting(BasePermission):
        def has_permission(self, request, view):
            note_last_seen()
            return True

    mount(idempotent(type("V", (APIView,), {"permission_classes": [Noting], "post": create})))
    assert "FOR UPDATE" in str(alice.post().exc_info[1])


def test_what_the_checks_wrote_outlives_a_receipts_returned_4xx(mount, alice):
    class Counting(BasePermission):
        def has_permission(self, request, view):
            return Entry.objects.create(owner="check")

    members = {"permission_classes": [Counting], "post": lambda self, request: Response(status=409)}
    mount(idempotent(presets.RECEIPT)(type("V", (APIView,), members)))
    assert alice.post().status_code == 409
    assert Entry.objects.get().owner == "check"


def test_another_views_transaction_is_not_committed_for_a_reservation(mount):
    inner = idempotent(lambda request: HttpResponse())
    mount(write_then(inner))
    assert "inside a transaction" in str(Caller().post().exc_info[1])
    assert not Entry.objects.exists()


def test_a_decorator_finds_a_transaction_after_the_view_too(mode, policy, mount):
    def looking(view):
        def look(request):
            response = view(request)
            transaction.on_commit(lambda: depths.append("committed"))
            depths.append(len(connection.atomic_blocks))
            return response

        return wraps(view)(look)

    depths = []
    mount(looking(idempotent(policy)(lambda request: HttpResponse())))
    Caller().post()
    Caller().post()
    assert depths == [1, "committed"] * 2
