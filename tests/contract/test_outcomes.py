"""The table of outcomes: what becomes of the key and the writes, however a handler ends."""

from contextlib import suppress

import pytest
from django.core.exceptions import (
    PermissionDenied,
)
from django.db import IntegrityError, OperationalError, connection, transaction
from django.http import Http404, HttpResponseRedirect, StreamingHttpResponse
from ninja.errors import HttpError
from rest_framework.response import Response

from django_idempotency import reconciliation
from django_idempotency.models import CommandReceipt, Record, Reservation
from tests.app.models import Entry
from tests.support.api import (
    create,
    fail_next_commit,
    refusal,
    replayed,
    returning,
    write_then,
)

from .adapters import ADAPTERS


@pytest.mark.seam(status=201)
@pytest.mark.parametrize(
    ("ending", "status"),
    [(returning(201), 201), (lambda request: HttpResponseRedirect("/y/"), 302)],
)
def test_a_success_commits_and_replays(mode, serve, alice, ending, status):
    handler = serve(write_then(ending))
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.status_code) == (status, status)
    assert (replayed(first), replayed(second)) == (False, True)
    assert second.content == first.content
    assert (handler.runs, Entry.objects.count()) == (1, 1)


@pytest.mark.seam(mode="reservation")
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (returning(400), 400),
        ("the framework's own", 400),
        (Http404(), 404),
        (PermissionDenied(), 403),
    ],
)
def test_a_client_error(adapter, mode, in_transaction, serve, alice, ending, status):
    ending = adapter.bad_request("no") if isinstance(ending, str) else ending
    handler = serve(write_then(ending), commit_client_errors=False)
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.status_code) == (status, status)
    if mode == "receipt":
        assert (handler.runs, Entry.objects.count(), Record.objects.count()) == (2, 0, 0)
    else:
        assert (handler.runs, second.content) == (1, first.content)
        is_raised = isinstance(ending, Exception)
        # An error that passes a decorator of the project's is raised again, for Django to answer.
        assert replayed(second) != (is_raised and adapter.is_decorated)
        is_answered_by_ninja = adapter.is_ninja and isinstance(ending, HttpError | Http404)
        rolled_back = in_transaction and is_raised and not is_answered_by_ninja
        assert Entry.objects.count() == (0 if rolled_back else 1)


@pytest.mark.seam(mode="receipt")
@pytest.mark.parametrize(
    ("ending", "status", "failure"),
    [
        (ZeroDivisionError(), 500, "ZeroDivisionError"),
        (returning(502), 502, "HTTP 502"),
        (returning(201, {"rate": float("nan")}), 500, "ValueError"),
    ],
)
def test_a_failure(mode, serve, alice, assert_failed, ending, status, failure):
    handler = serve(write_then(ending))
    assert alice.post().status_code == status
    assert_failed(handler)
    if mode == "reservation":
        assert Reservation.objects.get().failure == failure


@pytest.mark.seam(mode="reservation")
def test_a_worker_that_exits_has_failed(mode, serve, alice, assert_failed):
    handler = serve(write_then(SystemExit(1)))
    with pytest.raises(SystemExit):
        alice.post()
    assert_failed(handler)


def test_the_handlers_own_integrity_error_is_its_own(mode, serve, new_caller):
    Entry.objects.create(unique_number=1)
    serve(lambda request: Entry.objects.create(unique_number=1))
    with pytest.raises(IntegrityError):
        new_caller("bob", raise_request_exception=True).post()


def test_a_passing_database_error_in_the_handler(mode, serve, alice, assert_failed):
    handler = serve(write_then(OperationalError("deadlock detected")))
    response = alice.post()
    if mode == "receipt":
        assert (refusal(response), response["Retry-After"]) == ((503, "unavailable"), "2")
    else:
        assert response.status_code == 500
    assert_failed(handler)


@pytest.mark.seam(mode="receipt")
def test_a_commit_that_fails(adapter, mode, atomic_requests, serve, alice, assert_failed):
    def act(request):
        with transaction.atomic():
            fail_next_commit()
            return create(request)

    handler = serve(act)
    response = alice.post()
    # A decorator shares the request's transaction, so Django commits that, after the view.
    is_left_to_django = atomic_requests and adapter is ADAPTERS["django_function"]
    assert response.status_code == (503 if mode == "receipt" and not is_left_to_django else 500)
    assert not Entry.objects.exists()
    assert_failed(handler)


@pytest.mark.seam(mode="receipt")
def test_a_doomed_transaction_is_never_a_success(in_transaction, serve, alice, assert_failed):
    def act(request):
        response = create(request)
        with suppress(IntegrityError):
            Entry.objects.create(amount=None)
        return response

    handler = serve(act)
    if in_transaction:
        assert (alice.post().status_code, Entry.objects.count()) == (500, 0)
        assert_failed(handler)
    else:  # No transaction is around this handler, so its first write stands.
        assert (alice.post().status_code, Entry.objects.count()) == (201, 1)


@pytest.mark.parametrize("vouches", [False, True])
def test_a_dry_run_needs_mark_no_effect(in_transaction, serve, alice, assert_failed, vouches):
    def dry_run(request):
        with transaction.atomic(savepoint=False):
            response = create(request)
            transaction.set_rollback(True)
        if vouches:
            request.idempotency.mark_no_effect()
        return response

    handler = serve(dry_run)
    first = alice.post()
    assert not Entry.objects.exists()
    if vouches:
        assert (first.status_code, Record.objects.count()) == (201, 0)
        assert "meta" not in first.json()
    elif in_transaction:
        assert "mark_no_effect()" in str(first.exc_info[1])
        assert_failed(handler)
    else:  # The transaction was the handler's own.
        assert (first.status_code, replayed(alice.post())) == (201, True)


def test_the_store_fails_after_the_handler_succeeded(mode, serve, alice, assert_failed):
    def fail_completion(execute, sql, *args):
        if sql.lstrip().startswith("UPDATE") and "response_body" in sql:
            raise OperationalError("the server closed the connection")
        return execute(sql, *args)

    handler = serve()
    with connection.execute_wrapper(fail_completion):
        response = alice.post()
    if mode == "reservation":
        assert response.json() == {"id": Entry.objects.get().pk}
    else:
        assert refusal(response) == (503, "unavailable")
    if mode != "receipt":
        assert Reservation.objects.get().failure == "HTTP 201, django.db.utils.OperationalError"
    assert_failed(handler)


@pytest.mark.seam(mode="receipt")
@pytest.mark.parametrize("error", [KeyError(), Http404(), OperationalError()])
def test_a_commit_hook_that_raises(mode, serve, alice, error):
    calls = []

    def send_receipt_email():
        calls.append(1)
        raise error

    def act(request):
        with transaction.atomic():
            transaction.on_commit(send_receipt_email)
            return create(request)

    serve(act)
    assert alice.post().status_code == 500
    retry = alice.post()
    if mode == "receipt":
        assert (retry.status_code, replayed(retry)) == (201, True)
        failure = CommandReceipt.objects.get(state="hook_failed").failure
        assert type(error).__name__ in failure
    elif mode == "reservation":
        assert refusal(retry) == (503, "indeterminate")
    runs = 2 if mode == "resumable" else 1  # Its code was declared safe to run again.
    assert (len(calls), Entry.objects.count()) == (runs, runs)


@pytest.mark.parametrize("ending", [returning(201), returning(502), Http404(), KeyError()])
def test_mark_no_effect_frees_the_key(mode, serve, alice, ending):
    def act(request):
        request.idempotency.note(tried=True)
        request.idempotency.mark_no_effect()
        return write_then(ending)(request)

    handler = serve(act)
    alice.post()
    assert not Record.objects.exists()
    assert mode != "receipt" or not Entry.objects.exists()
    handler.act = create
    assert alice.post({"amount": 99}).status_code == 201
    assert Record.objects.get().notes == {}


@pytest.mark.seam(mode="reservation", why="streamed")
@pytest.mark.parametrize("why", ["streamed", "too large", "erased"])
def test_a_response_that_is_gone_is_said_to_have_completed(mode, serve, alice, settings, why):
    settings.IDEMPOTENCY_MAX_RESPONSE_BYTES = 100
    handler = serve(
        lambda request: {
            "streamed": StreamingHttpResponse([b"a", b"b"], status=202),
            "too large": Response(["a" * 100], status=202),
            "erased": Response(["a"], status=202),
        }[why]
    )
    first = alice.post()
    assert first.status_code == 202
    assert b"a" in first.getvalue()
    if why == "erased":
        reconciliation.erase_response(Record.objects.get(), note="asked")
    retry = alice.post()
    assert refusal(retry) == (410, "response_gone")
    assert "202" in retry.json()["detail"]
    assert handler.runs == 1
