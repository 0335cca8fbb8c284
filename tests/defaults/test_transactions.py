"""Locks, settings and rollbacks mean what they would without a key, or the request fails."""

from threading import Event

import pytest
from django.db import OperationalError, close_old_connections, connection, transaction
from django.db.transaction import TransactionManagementError
from django.http import JsonResponse
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework.exceptions import ValidationError
from rest_framework.permissions import BasePermission
from rest_framework.response import Response
from rest_framework.views import APIView, exception_handler

from django_idempotency import exceptions, idempotent, once, presets
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.contract import adapters
from tests.support.api import KEY, OTHER_KEY, Caller, create, refusal, replayed
from tests.support.checkout import resumable, write
from tests.support.concurrency import PATIENCE, in_thread
from tests.support.servers import wait_until


def sql(statement, *values):
    with connection.cursor() as cursor:
        cursor.execute(statement, values or None)
        return cursor.fetchone()[0] if cursor.description else None


@pytest.fixture
def in_checks(postgresql, set_atomic_requests, monkeypatch):
    """Have every adapter's checks run a statement, under ATOMIC_REQUESTS."""
    set_atomic_requests()

    def install(*statement):
        monkeypatch.setattr(adapters, "is_throttled", lambda request: [sql(*statement)] == [])

    return install


@pytest.mark.parametrize("adapter", ["drf", "django_function", "django_class", "ninja", "adrf"])
def test_what_the_checks_set_reaches_the_handler_or_nothing_runs(
    adapter, mode, in_checks, serve, alice
):
    in_checks("SET LOCAL app.tenant = 'a'")
    handler = serve(lambda request: Response([sql("SHOW app.tenant")]))
    response = alice.post()
    if mode == "receipt":
        assert response.json() == ["a"]
    else:
        assert "SET LOCAL" in str(response.exc_info[1])
        assert (handler.runs, Record.objects.count()) == (0, 0)


@pytest.mark.parametrize(
    ("statement", "is_lost"),
    [
        (["SELECT 1 FROM app_entry, (VALUES (1)) one\nFOR\nNO KEY UPDATE OF app_entry"], True),
        (["SELECT 1 FROM app_entry FOR SHARE"], True),
        (["LOCK app_entry"], True),
        (["SELECT pg_try_advisory_xact_lock(%s)", 7], True),
        (["SELECT set_config('app.tenant', %s, %s)", "a", True], True),
        (["set local role none"], True),
        (["SELECT set_config('app.tenant', %s, false)", ""], False),
        (["SELECT set_config(%s, lower(%s), %s)", "app.tenant", "", False], False),
        (["SELECT set_config('app.a', '', false), set_config('app.b', '', true)"], True),
        (["SELECT %s", "a note for update"], False),
        (['SELECT 1 AS "lock", 2 AS "local"'], False),
    ],
)
def test_which_statements_end_with_the_checks(in_checks, serve, alice, statement, is_lost):
    Entry.objects.create()
    in_checks(*statement)
    serve()
    assert alice.post().status_code == (500 if is_lost else 201)
    assert alice.post(key=None).status_code == 201


def note_last_seen(get_response):
    def middleware(request):
        Entry.objects.update_or_create(owner="seen")
        return get_response(request)

    return middleware


@pytest.mark.parametrize("adapter", ["drf", "django_function", "ninja"])
def test_a_lock_that_middleware_has_released(adapter, in_checks, settings, serve, alice):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.note_last_seen"]
    serve()
    assert alice.post().status_code == 201


def test_the_checks_lock_holds_back_a_second_payment(postgresql, set_atomic_requests, mount, alice):
    class HasFunds(BasePermission):
        def has_permission(self, request, view):
            return Entry.objects.select_for_update().get().amount >= 100

    @mount
    @idempotent(presets.RECEIPT)
    class Pay(APIView):
        permission_classes = [HasFunds]

        def post(self, request):
            entered.set()
            assert released.wait(PATIENCE)
            return Response(Entry.objects.update(amount=0), 201)

    set_atomic_requests()
    Entry.objects.create(amount=100)
    entered, released = Event(), Event()
    first = in_thread(alice.post)
    assert entered.wait(PATIENCE)
    second = in_thread(alice.post, key=OTHER_KEY)
    wait_until(lambda: sql("SELECT count(*) FROM pg_locks WHERE NOT granted"), "the second waits")
    released.set()
    assert [each.result(PATIENCE).status_code for each in (first, second)] == [201, 403]


def test_a_bulk_handler_that_words_an_error_with_drfs_handler(
    mode, set_atomic_requests, serve, alice
):
    def bulk():
        created = write()
        return [created, exception_handler(ValidationError("no"), {}).data]

    def act(request):
        if mode == "resumable":
            return Response(request.idempotency.step("bulk", bulk, mode="receipt"), 207)
        return Response(bulk(), 207)

    set_atomic_requests()
    serve(act)
    assert isinstance(alice.post().exc_info[1], TransactionManagementError)
    assert (alice.post().status_code >= 500, Entry.objects.count()) == (True, 0)


@pytest.mark.parametrize("base", [APIView, View])
@pytest.mark.parametrize("mode", ["receipt", "reservation"])
def test_a_dispatch_that_rolls_back_after_super(mode, base, set_atomic_requests, mount):
    @mount
    @idempotent(mode=mode)
    class DryRun(base):
        permission_classes = []

        def dispatch(self, request):
            response = super().dispatch(request)
            transaction.set_rollback(True)
            return response

        def post(self, request):
            return JsonResponse({"id": write()}, status=201)

    set_atomic_requests()
    assert Caller().post().status_code == 500
    assert (replayed(Caller().post()), Entry.objects.count()) == (False, 0)


@pytest.mark.parametrize("key", [KEY, None])
@pytest.mark.parametrize("base", [APIView, View])
def test_a_receipt_whose_dispatch_is_atomic(base, key, atomic_requests, mount):
    @mount
    @idempotent(mode="receipt")
    @method_decorator(transaction.atomic, name="dispatch")
    class Atomic(base):
        permission_classes = []

        def post(self, request):
            write()
            sql(statements.pop())
            return JsonResponse({}, status=201)

    statements = ["SELECT 1", "ROLLBACK"]
    assert (Caller().post(key=key).status_code, Entry.objects.count()) == (500, 0)
    assert (Caller().post(key=key).status_code, Entry.objects.count()) == (201, 1)
    assert not key or replayed(Caller().post())


@pytest.mark.parametrize("then", [list, write, lambda: 1 / 0], ids=["return", "write", "raise"])
@pytest.mark.parametrize("statement", ["COMMIT", "ROLLBACK"])
@pytest.mark.parametrize("as_step", [False, True], ids=["receipt", "step"])
def test_raw_sql_that_ends_a_receipts_transaction(as_step, statement, then):
    def work():
        runs.append(write("first"))
        sql(statement)
        return then()

    runs = []
    call = once("job", key=lambda: "k", mode="receipt")(work)
    if as_step:
        call = resumable(lambda op: op.step("order", work, mode="receipt"))
    with pytest.raises((TransactionManagementError, ZeroDivisionError)):
        call()
    if statement == "COMMIT":
        with pytest.raises(exceptions.Indeterminate):
            call()
        assert (len(runs), Entry.objects.filter(owner="first").count()) == (1, 1)
    else:
        with pytest.raises((TransactionManagementError, ZeroDivisionError, exceptions.Refused)):
            call()
        assert not Entry.objects.filter(owner="first").exists()


@pytest.mark.parametrize("mode", ["resumable"])
def test_a_transient_error_in_a_receipt_step_invites_a_retry(adapter, mode, serve, alice):
    def order():
        write()
        if handler.runs == 1:
            raise OperationalError
        return {}

    handler = serve(lambda request: Response(request.idempotency.step("a", order, mode="receipt")))
    assert refusal(alice.post()) == (503, "unavailable")
    assert (alice.post().status_code, Entry.objects.count()) == (200, 1)


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("mode", ["receipt"])
def test_a_receipt_whose_handler_closes_its_connection_names_the_cause(mode, serve, alice, goes_on):
    def as_channels_does(request):
        write()
        close_old_connections()
        return create(request) if goes_on else Response()

    serve(as_channels_does)
    response = alice.post()
    assert response.status_code == 500
    assert "database_sync_to_async" in str(response.exc_info[1])
    assert not Entry.objects.exists()
