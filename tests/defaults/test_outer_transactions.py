"""Under ATOMIC_REQUESTS, the code around a protected view shares the request's transaction."""

from contextlib import suppress
from functools import partial, wraps

import pytest
from asgiref.sync import sync_to_async
from django.db import OperationalError, connection, transaction
from django.http import Http404, HttpResponse
from django.urls import path
from django.utils.deprecation import MiddlewareMixin
from django.views import View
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
from tests.support.api import (
    KEY,
    Caller,
    Handler,
    create,
    fail_next_commit,
    replayed,
    returning,
    write_then,
)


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


def test_a_decorator_without_wraps_is_rolled_back_with_a_receipts_400(mount, alice):
    Entry.objects.create(owner="credits", amount=10)
    act = write_then(ValidationError("no"))
    cls = idempotent(presets.RECEIPT)(type("V", (APIView,), {"post": staticmethod(act)}))
    view = spending_first(cls.as_view())
    mount(lambda request: view(request))
    assert alice.post().status_code == 400
    assert credits() == 10


def test_an_inner_reservations_error_rolls_its_writes_back(serve, alice):
    act = write_then(ValidationError("no"))
    inner = idempotent(type("V", (APIView,), {"post": staticmethod(act)})).as_view()
    serve(lambda request: inner(request._request))
    assert alice.post().status_code == 400
    assert not Entry.objects.exists()


class DryRun(MiddlewareMixin):
    def process_view(self, request, view, args, kwargs):
        with transaction.atomic():
            response = view(request, *args, **kwargs)
            transaction.set_rollback(True)
        return response


def test_a_transaction_that_middleware_opened_is_not_committed(mode, serve, alice, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.DryRun"]
    serve()
    alice.post()
    assert not Entry.objects.exists()


@pytest.mark.parametrize("mode", ["receipt"])
@pytest.mark.parametrize("fault", [fail_next_commit, partial(transaction.set_rollback, True)])
def test_a_receipt_never_outlives_another_databases_writes(
    mode, fault, set_atomic_requests, wrap, alice
):
    def act(request):
        response = Response(Entry.objects.using("other").create().pk)
        fault("other")
        return response

    set_atomic_requests("other")
    wrap(spending_a_credit, act)
    assert alice.post().status_code >= 500
    assert not Record.objects.exists()


@pytest.mark.parametrize("mode", ["receipt"])
def test_a_receipt_is_no_success_if_storing_its_masked_response_fails(mode, wrap, alice):
    def masking(view):
        def mask(request):
            response = view(request)
            response.data = {}
            with connection.execute_wrapper(fail_updates):
                return response.render()

        return wraps(view)(mask)

    def fail_updates(execute, sql, *args):
        raise OperationalError

    wrap(masking, create)
    assert alice.post().status_code == 500
    assert not Record.objects.exists()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_dispatch_may_not_try_its_handler_again(mode, policy, is_async, mount):
    handler = Handler(write_then(Http404()))

    class Retrying(View):
        def dispatch(self, request):
            with suppress(Http404):
                return super().dispatch(request)
            return super().dispatch(request)

        def post(self, request):
            return handler(request)

    class AsyncRetrying(View):
        async def dispatch(self, request):
            with suppress(Http404):
                return await super().dispatch(request)
            return await super().dispatch(request)

        async def post(self, request):
            return await sync_to_async(handler)(request)

    mount(idempotent(policy)(AsyncRetrying if is_async else Retrying))
    assert "a second time" in str(Caller().post().exc_info[1])
    assert handler.runs == 1


@pytest.mark.parametrize(
    ("mode", "cut_at", "status"),
    [("receipt", 'INSERT INTO "app_entry"', 503), ("reservation", "response_body = ", 201)],
)
def test_an_outage_leaves_the_client_its_answer(
    postgresql, mode, cut_at, status, serve, alice, monkeypatch
):
    def refuse_connection(options):
        raise connection.Database.OperationalError("The server is down.")

    def cut(execute, sql, params, many, context):
        if cut_at not in sql:
            return execute(sql, params, many, context)
        outage.setattr(context["connection"], "get_new_connection", refuse_connection)
        return execute("SELECT pg_terminate_backend(pg_backend_pid())", None, False, context)

    serve()
    with monkeypatch.context() as outage, connection.execute_wrapper(cut):
        assert alice.post().status_code == status
    assert not connection.in_atomic_block
    assert Entry.objects.count() == (status == 201)
