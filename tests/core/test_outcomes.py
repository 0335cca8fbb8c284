"""Rarer ways for a handler to end, and those that only DRF has. The rest are in the contract."""

from contextlib import suppress

import pytest
from django.contrib.auth import login
from django.contrib.auth.models import User
from django.core.exceptions import (
    BadRequest,
    DisallowedRedirect,
    SuspiciousOperation,
)
from django.db import DatabaseError, IntegrityError, OperationalError, connection, transaction
from django.http import JsonResponse
from django.http.multipartparser import MultiPartParserError
from django.utils.deprecation import MiddlewareMixin
from rest_framework.exceptions import APIException, NotFound, ValidationError
from rest_framework.response import Response

from django_idempotency import Policy, idempotent
from django_idempotency.models import Record, Reservation
from tests import urls
from tests.app.models import Entry
from tests.support.api import (
    KEY,
    Caller,
    create,
    refusal,
    replayed,
    returning,
    write_then,
)

pytestmark = pytest.mark.usefixtures("atomic_requests")


@pytest.mark.parametrize(
    ("ending", "commits"),
    [(returning(402), True), (ValidationError("no"), False), (returning(502), False)],
)
def test_commit_client_errors_covers_only_a_returned_4xx(serve, alice, ending, commits):
    serve(write_then(ending), mode="receipt", commit_client_errors=True)
    first, second = alice.post(), alice.post()
    assert (replayed(second), Entry.objects.count()) == (commits, int(commits))
    assert ("Command-Id" in first) == commits
    assert "meta" not in first.json()


@pytest.mark.parametrize(
    ("ending", "failure"),
    [
        (APIException(), "rest_framework.exceptions.APIException"),
        (lambda request: None, "AssertionError"),
    ],
)
def test_a_failure_that_drf_answers_or_explains(mode, serve, alice, assert_failed, ending, failure):
    handler = serve(write_then(ending))
    assert alice.post().status_code == 500
    assert_failed(handler)
    assert mode == "receipt" or Reservation.objects.get().failure == failure


def test_an_unhandled_exception_reaches_django(mode, serve, new_caller):
    seen = []
    handlers = {"get_exception_handler": lambda self: lambda error, context: seen.append(error)}
    serve(write_then(ZeroDivisionError()), view=handlers)
    with pytest.raises(ZeroDivisionError):
        new_caller("bob", raise_request_exception=True).post()
    assert len(seen) == 1


def answering_errors_with(status):
    return {"get_exception_handler": lambda self: lambda *args: Response({}, status=status)}


@pytest.mark.parametrize("status", [200, 400])
def test_an_exception_handler_cannot_disguise_a_failure(mode, serve, alice, status):
    serve(write_then(KeyError()), view=answering_errors_with(status))
    assert alice.post().status_code == status
    states = list(Record.objects.values_list("state", flat=True))
    assert states == ([] if mode == "receipt" else ["indeterminate"])


def test_an_exception_handler_cannot_disguise_a_client_error(mode, serve, alice):
    serve(write_then(NotFound()), view=answering_errors_with(200))
    assert alice.post().status_code == 200
    assert replayed(alice.post()) == (mode == "reservation")
    assert mode == "reservation" or not Entry.objects.exists()


def test_without_a_key_a_database_error_invites_no_retry(mode, serve, alice):
    serve(write_then(OperationalError("deadlock detected")))
    assert alice.post(key=None).status_code == 500


@pytest.mark.parametrize(
    ("ending", "kept"),
    [(returning(201), 1), (returning(400), 0), (returning(500), 0), (KeyError(), 0)],
)
def test_without_a_key_receipt_mode_is_still_atomic(serve, alice, ending, kept):
    serve(write_then(ending), mode="receipt")
    response = alice.post(key=None)
    assert (Entry.objects.count(), Record.objects.count()) == (kept, 0)
    assert "Command-Id" not in response


def swallow_orm_error():
    with suppress(IntegrityError):
        Entry.objects.create(amount=None)


def swallow_bulk_error():
    with suppress(IntegrityError):
        Entry.objects.bulk_create([Entry(), Entry(amount=None)], batch_size=1)


def swallow_error_in_block_without_savepoint():
    with suppress(KeyError), transaction.atomic(savepoint=False):
        raise KeyError


def swallow_error_then_ask_for_rollback():
    swallow_orm_error()
    transaction.set_rollback(True)


def swallow_error_after_an_inner_dry_run():
    with transaction.atomic():
        transaction.set_rollback(True)
    swallow_orm_error()


def swallow_raw_error():
    with suppress(DatabaseError), connection.cursor() as cursor:
        # The other databases survive a bad statement, but not the rollback of a deadlock.
        cursor.execute("SELECT 1 / 0" if connection.vendor == "postgresql" else "ROLLBACK")


@pytest.mark.parametrize(
    "doom",
    [
        swallow_orm_error,
        swallow_bulk_error,
        swallow_error_in_block_without_savepoint,
        swallow_error_then_ask_for_rollback,
        swallow_error_after_an_inner_dry_run,
        swallow_raw_error,
        lambda: transaction.set_rollback(True),
    ],
)
@pytest.mark.parametrize("with_key", [True, False])
def test_a_doomed_transaction_is_never_a_success(
    mode, atomic_requests, serve, alice, assert_failed, doom, with_key
):
    if mode == "reservation" and not (atomic_requests and with_key):
        pytest.skip("no transaction of ours is around this handler")
    handler = serve(write_then(lambda request: Response(doom(), status=201)))
    assert (alice.post() if with_key else alice.post(key=None)).status_code == 500
    assert not Entry.objects.exists()
    if with_key:
        assert_failed(handler)


def test_an_error_handled_in_its_own_atomic_dooms_nothing(mode, serve, alice):
    def act(request):
        with suppress(IntegrityError), transaction.atomic():
            Entry.objects.create(amount=None)
        return create(request)

    serve(act)
    assert alice.post().status_code == 201
    assert replayed(alice.post())


def test_a_robust_hook_may_fail(mode, serve, alice):
    def act(request):
        transaction.on_commit(lambda: 1 / 0, robust=True)
        return create(request)

    serve(act)
    assert alice.post().status_code == 201
    assert Record.objects.get().state == "completed"


def djangos_answer(request, exception):
    return JsonResponse({"refused": type(exception).__name__}, status=400)


@pytest.mark.parametrize(
    ("error", "logger"),
    [
        (BadRequest("no"), "django.request"),
        (MultiPartParserError("no"), "django.request"),
        (SuspiciousOperation("no"), "django.security.SuspiciousOperation"),
        (DisallowedRedirect("no"), "django.security.DisallowedRedirect"),
    ],
)
def test_what_django_answers_with_a_400_is_a_client_error(
    mode, atomic_requests, serve, alice, monkeypatch, caplog, error, logger
):
    monkeypatch.setattr(urls, "handler400", djangos_answer, raising=False)
    handler = serve(write_then(error))
    first = alice.post()
    assert [record.name for record in caplog.records if record.exc_info] == [logger]
    second = alice.post()
    assert (first.status_code, second.status_code) == (400, 400)
    assert first.json() == second.json() == {"refused": type(error).__name__}
    if mode == "receipt":
        assert (handler.runs, Entry.objects.count(), Record.objects.count()) == (2, 0, 0)
    else:
        assert (handler.runs, replayed(second)) == (1, True)
        assert Entry.objects.count() == (0 if atomic_requests else 1)


@pytest.mark.parametrize(
    ("content_type", "read"),
    [
        ("application/octet-stream", lambda request: request.body),
        ("application/x-www-form-urlencoded", lambda request: request._request.POST),
        ("multipart/form-data", lambda request: request._request.POST),
    ],
)
def test_a_handler_reads_an_oversized_or_broken_body(serve, alice, settings, content_type, read):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 10
    handler = serve(read, fingerprint=lambda request: b"")
    # With this cookie, Django's own 400 page looks into the form again.
    options = {"content_type": content_type, "headers": {"Cookie": f"csrftoken={'a' * 32}"}}
    unprotected = alice.post("a=" + "1" * 20, key=None, **options)
    first, second = (alice.post("a=" + "1" * 20, **options) for _ in range(2))
    assert unprotected.status_code == first.status_code == second.status_code == 400
    assert unprotected.content == first.content == second.content
    assert (handler.runs, replayed(second)) == (2, True)


class AnswersErrors(MiddlewareMixin):
    def process_exception(self, request, exception):
        return djangos_answer(request, exception)


def test_middleware_still_sees_a_bad_request(serve, alice, settings):
    settings.MIDDLEWARE = [f"{__name__}.AnswersErrors"]
    handler = serve(write_then(BadRequest()))
    assert alice.post().json() == {"refused": "BadRequest"}
    assert alice.post().json() == {"refused": "BadRequest"}
    assert handler.runs == 1


def test_a_debug_page_is_not_stored(serve, alice, settings):
    settings.DEBUG = True
    serve(write_then(BadRequest()))
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.status_code, replayed(second)) == (400, 400, True)
    assert [b"Traceback" in response.content for response in (first, second)] == [True, False]


def test_the_exception_handler_may_answer_a_bad_request(serve, alice):
    serve(write_then(BadRequest()), view=answering_errors_with(422))
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.status_code, replayed(second)) == (422, 422, True)


class Declined(Exception):
    pass


class CardExpired(Declined):
    pass


def test_the_projects_own_client_error(mode, serve, alice):
    serve(write_then(CardExpired()), view=answering_errors_with(400), client_errors=(Declined,))
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.status_code) == (400, 400)
    assert replayed(second) == (mode == "reservation")
    assert mode == "reservation" or not Entry.objects.exists()


def test_a_client_error_that_nothing_answers_is_a_failure(mode, serve, alice, assert_failed):
    handler = serve(write_then(Declined()), client_errors=(Declined,))
    assert alice.post().status_code == 500
    assert_failed(handler)


@pytest.mark.parametrize("error", [Declined(), BadRequest(), ValidationError("no")])
def test_a_commit_hook_never_makes_a_client_error(mode, serve, alice, error):
    def hook():
        raise error

    act = write_then(lambda request: Response(transaction.on_commit(hook)))
    serve(act, view=answering_errors_with(400), client_errors=(Declined,))
    assert alice.post().status_code == 500
    assert Record.objects.get().state == ("hook_failed" if mode == "receipt" else "indeterminate")


@pytest.mark.parametrize("value", [Declined, [Declined], (Declined(),), (SystemExit,), None])
def test_client_errors_are_a_tuple_of_exception_classes(value):
    with pytest.raises(ValueError, match="client_errors must be a tuple of exception classes"):
        Policy(client_errors=value)


@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_followed_with_the_same_key(mode, serve, alice, status):
    handler = serve(lambda request: Response(status=status, headers={"Location": "/x/new"}))
    followed = alice.post(path=alice.post()["Location"])
    assert (refusal(followed), handler.runs) == ((409, "conflict"), 1)
    assert f"{status} redirect" in followed.json()["detail"]


def test_a_redirect_without_effect_can_be_followed(mode, serve, alice):
    def act(request):
        if request.path == "/x/new":
            return create(request)
        request.idempotency.mark_no_effect()
        return Response(status=307, headers={"Location": "/x/new"})

    serve(act)
    assert alice.post(path=alice.post()["Location"]).status_code == 201


@pytest.mark.parametrize("key", [KEY, None])
def test_a_durable_block_inside_a_receipt(serve, new_caller, key):
    serve(write_then(transaction.atomic(durable=True)(create)), mode="receipt")
    with pytest.raises(RuntimeError, match=r"receipt.*Remove durable=True.*reservation"):
        new_caller("bob", raise_request_exception=True).post(key=key)
    assert (Entry.objects.count(), Record.objects.count()) == (0, 0)


def test_a_durable_block_inside_a_receipt_that_a_reservation_calls(serve, new_caller):
    serve(idempotent(mode="receipt")(transaction.atomic(durable=True)(create)))
    with pytest.raises(RuntimeError, match="receipt"):
        new_caller("bob", raise_request_exception=True).post()


def test_another_runtime_error_is_left_alone(serve, new_caller):
    serve(write_then(RuntimeError("mine")), mode="receipt")
    with pytest.raises(RuntimeError, match=r"^mine$"):
        new_caller("bob", raise_request_exception=True).post()


def sign_in(request):
    login(request, User.objects.get(), backend="django.contrib.auth.backends.ModelBackend")
    return Response()


def test_a_guest_whom_the_handler_logs_in_gets_a_replay_if_the_cookie_was_lost(mode, serve, alice):
    handler = serve(sign_in, view={"permission_classes": []})
    first, retry = Caller().post(), Caller().post()
    assert ("sessionid" in first.cookies, "sessionid" in retry.cookies) == (True, False)
    assert (replayed(retry), handler.runs) == (True, 1)
