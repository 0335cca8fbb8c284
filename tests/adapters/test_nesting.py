"""Protected methods and views that call one another."""

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from rest_framework import generics
from rest_framework.decorators import action, api_view
from rest_framework.exceptions import ValidationError
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import idempotency_exempt, idempotent, presets
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import Entries, Handler, create, refusal, replayed, write_then


def function_view(act, **fields):
    return idempotent(**fields)(api_view(["POST"])(lambda request: act(request)))


def calling(view):
    """A handler that writes, calls the view, and succeeds whatever that answers."""
    return write_then(lambda request: Response(view(request._request).status_code, status=201))


@pytest.fixture
def bob(new_caller):
    return new_caller("bob", raise_request_exception=True)


def test_an_inner_view_shares_its_callers_claim(mode, atomic_requests, serve, alice):
    serve(calling(function_view(create, mode="receipt")))
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    assert (Entry.objects.count(), Record.objects.get().mode) == (2, mode)


@pytest.mark.parametrize("key", ["a key", None])
@pytest.mark.parametrize("ending", [lambda request: Response(status=409), ValidationError("no")])
def test_an_inner_receipt_rolls_back_only_its_own_writes(
    mode, atomic_requests, serve, alice, key, ending
):
    serve(calling(function_view(write_then(ending), mode="receipt", commit_client_errors=False)))
    assert alice.post(key=key).status_code == 201
    assert Entry.objects.count() == 1


def test_an_inner_receipt_commits_nothing_of_its_callers(set_atomic_requests, serve, alice):
    set_atomic_requests()
    inner = calling(function_view(create, mode="receipt"))
    serve(lambda request: [inner(request), 1 / 0])
    assert (alice.post(key=None).status_code, Entry.objects.count()) == (500, 0)


def test_an_inner_view_cannot_vouch_for_its_caller(serve, alice):
    serve(calling(function_view(lambda request: Response(request.idempotency.mark_no_effect()))))
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]


def test_the_rollback_of_an_inner_views_error_is_no_dry_run(
    mode, set_atomic_requests, serve, alice
):
    set_atomic_requests()
    serve(calling(api_view(["POST"])(write_then(ValidationError("no")))))
    assert (alice.post().status_code, Entry.objects.count()) == (500, 0)


def test_a_receipt_cannot_cover_a_method_that_needs_a_reservation(mount, bob):
    pay = Handler(create)

    @mount
    @idempotent(presets.RECEIPT)
    class View(Entries):
        @idempotent(presets.RESERVATION)
        def create(self, request):
            return pay(request)

        @action(detail=False, methods=["post"])
        def again(self, request):
            return self.create(request)

    with pytest.raises(ImproperlyConfigured, match="Give the caller a reservation"):
        bob.post(path="/x/again/")
    assert pay.runs == 0


def test_a_method_keeps_its_policy_when_its_caller_has_no_key(mount, alice):
    @mount
    @idempotent(presets.STRIPE)
    class View(APIView):
        def post(self, request):
            return self.refund(request)

        delete = post

        @idempotent(presets.RECEIPT)
        def refund(self, request):
            return create(request)

    assert refusal(alice.post(key=None)) == (400, "key_required")
    assert "not idempotent calls one that is" in str(alice.send("DELETE", "/x/").exc_info[1])
    assert not Entry.objects.exists()


def test_an_exemption_reaches_only_through_drfs_own_methods(mount, alice):
    @mount
    @idempotent
    class View(Entries):
        update = idempotency_exempt(Entries.update)

        def partial_update(self, request, pk):
            return create(request)

    assert [replayed(alice.send("PATCH", "/x/0/")) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("separate_views", [False, True])
def test_one_key_cannot_cover_two_calls(mount, bob, separate_views):
    class View(APIView):
        def post(self, request):
            for _ in range(2):
                response = (
                    function_view(create)(request._request) if separate_views else self.one(request)
                )
            return response

        @idempotent
        def one(self, request):
            return create(request)

    mount(View)
    fix = "Decorate the method that calls them" if separate_views else "on the class"
    with pytest.raises(ImproperlyConfigured, match=fix):
        bob.post()
    assert Entry.objects.count() == separate_views


def test_a_decorated_handlers_error_reaches_the_method_around_it(mount, alice):
    @mount
    class View(generics.GenericAPIView):
        @transaction.atomic
        def post(self, request):
            return write_then(self.create)(request)

        @idempotent(presets.RECEIPT)
        def create(self, request):
            raise ValidationError("no")

    response = alice.post()
    assert (response.status_code, Entry.objects.count()) == (400, 0)
    assert response["X-Request-Id"]
