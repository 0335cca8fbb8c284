"""Living with ATOMIC_REQUESTS, with outer transactions and with those of users' tests."""

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.test import TestCase
from django.utils.decorators import method_decorator
from rest_framework.exceptions import NotFound
from rest_framework.permissions import BasePermission
from rest_framework.response import Response
from rest_framework.test import APIRequestFactory
from rest_framework.views import APIView

from django_idempotency import idempotent
from django_idempotency.models import CommandReceipt, Record, Reservation
from tests.app.models import Entry
from tests.support.api import KEY, Handler, create, fail_next_commit, refusal, replayed, write_then
from tests.support.concurrency import in_thread


def depth(request=None):
    return Response(len(connection.atomic_blocks))


def decorated_handler(policy, handler):
    @method_decorator(idempotent(policy), "post")
    class View(APIView):
        def post(self, request):
            return handler(request)

    return View


def test_handlers_get_the_transaction_that_the_project_configured(
    mode, atomic_requests, serve, alice
):
    serve(depth)
    expected = int(atomic_requests or mode == "receipt")
    assert alice.post().json() == alice.post(key=None).json() == expected
    assert alice.send("GET", "/x/").json() == int(atomic_requests)


@pytest.mark.parametrize("where", ["dispatch", "route"])
def test_non_atomic_requests_is_honoured(set_atomic_requests, mount, alice, where):
    set_atomic_requests()

    class View(APIView):
        def post(self, request):
            return depth()

    if where == "dispatch":
        method_decorator(transaction.non_atomic_requests, "dispatch")(View)
    view = idempotent(View).as_view()
    mount(transaction.non_atomic_requests(view) if where == "route" else view)
    assert alice.post().json() == 0


def test_a_reservation_is_committed_before_its_handler_runs(atomic_requests, serve, alice):
    def act(request):
        return Response(in_thread(Reservation.objects.running().count).result())

    serve(act)
    assert alice.post().json() == 1


def test_only_a_receipt_shares_its_transaction_with_drfs_checks(
    mode, set_atomic_requests, serve, alice
):
    class Writing(BasePermission):
        def has_permission(self, request, view):
            return Entry.objects.create(owner="permission")

    set_atomic_requests()
    serve(write_then(KeyError()), view={"permission_classes": [Writing]})
    alice.post()
    owners = list(Entry.objects.values_list("owner", flat=True))
    assert owners == ([] if mode == "receipt" else ["permission"])


def test_a_reservation_waits_for_the_commit_of_every_database(set_atomic_requests, serve, alice):
    def act(request):
        fail_next_commit("other")
        return Response(Entry.objects.using("other").create().pk)

    set_atomic_requests("other")
    serve(act)
    assert alice.post().status_code == 500
    assert refusal(alice.post()) == (503, "indeterminate")


@pytest.mark.parametrize("alias", ["default", "other"])
def test_a_reservation_that_cannot_commit_first_fails(
    atomic_requests, mount, new_caller, policy, alias
):
    handler = Handler(create)
    mount(transaction.atomic(alias)(idempotent(decorated_handler(policy, handler)).as_view()))
    with pytest.raises(ImproperlyConfigured, match="on the routed view"):
        new_caller("bob", raise_request_exception=True).post()
    assert (handler.runs, Record.objects.count()) == (0, 0)


@pytest.fixture
def receipt_in_outer_transaction(set_atomic_requests, mount, policy):
    set_atomic_requests()
    handler = Handler(create)
    mount(decorated_handler(policy.replace(mode="receipt", commit_client_errors=False), handler))
    return handler


def test_a_receipt_joins_an_outer_transaction(receipt_in_outer_transaction, alice):
    receipt_in_outer_transaction.act = write_then(lambda request: Response(status=400))
    assert alice.post().status_code == 400
    receipt_in_outer_transaction.act = create
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    assert Entry.objects.count() == 1


def test_the_error_of_an_outer_commit_propagates(receipt_in_outer_transaction, alice, events):
    fail_next_commit()
    assert alice.post().status_code == 500
    assert (Entry.objects.count(), Record.objects.count(), events) == (0, 0, [])


def test_a_hook_of_an_outer_commit_is_a_500_and_saved(receipt_in_outer_transaction, alice, events):
    def hook():
        raise NotFound

    receipt_in_outer_transaction.act = write_then(
        lambda request: Response(transaction.on_commit(hook))
    )
    assert alice.post().status_code == 500
    assert "NotFound" in CommandReceipt.objects.get(state="hook_failed").failure
    assert [name for name, _ in events] == ["completed"]
    assert replayed(alice.post())


@pytest.mark.django_db
def test_a_users_transactional_test_just_works(mode, atomic_requests, serve, alice, events):
    handler = serve()
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    assert refusal(alice.post({"amount": 99})) == (409, "conflict")
    assert [name for name, _ in events] == ["completed", "replayed", "refused"]
    for key, error, status in (("a", NotFound(), 404), ("b", KeyError(), 500)):
        handler.act = write_then(error)
        assert alice.post(key=key).status_code == status
    assert Record.objects.count() == (1 if mode == "receipt" else 3)


class InADjangoTestCase(TestCase):
    def test_one_request_can_be_given_to_a_view_twice(self):
        handler = Handler(create)

        @idempotent
        class View(APIView):
            permission_classes = ()

            def post(self, request):
                return handler(request)

        request = APIRequestFactory().post("/", {}, format="json", HTTP_IDEMPOTENCY_KEY=KEY)
        first, second = View.as_view()(request), View.as_view()(request)
        self.assertEqual(second.data, first.data)
        self.assertEqual(handler.runs, 1)
