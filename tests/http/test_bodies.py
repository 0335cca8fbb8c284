"""Bodies that must not cost a key: cut off in transit, too deep to parse, or of the wrong type."""

import asyncio
import bisect
import json
import socket
from io import BytesIO
from unittest import mock
from urllib.parse import urlsplit
from uuid import uuid4

import pytest
from asgiref.sync import async_to_sync
from django.core.handlers.asgi import ASGIHandler
from django.test import Client
from django.urls import clear_url_caches
from rest_framework.authentication import SessionAuthentication
from rest_framework.generics import ListCreateAPIView
from rest_framework.permissions import BasePermission
from rest_framework.response import Response

from django_idempotency import idempotent, scopes
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.http.test_fingerprint import FORM, JSON
from tests.support.api import (
    KEY,
    OTHER_KEY,
    Entries,
    EntrySerializer,
    leave_as_format_1,
    refusal,
    replayed,
)
from tests.support.concurrency import PATIENCE
from tests.support.live import live_server

pytestmark = pytest.mark.any_database

VENDOR_JSON = "application/vnd.x+json"
# Without its last bytes, each still parses.
BODIES = {
    FORM: b"amount=1000",
    JSON: b'{"amount": 1000}\r\n',
    "multipart/form-data; boundary=b": (
        b'--b\r\nContent-Disposition: form-data; name="amount"\r\n\r\n1000\r\n--b--\r\n'
    ),
}
CSRF_SECRET = "t" * 32


def echo(request):
    return Response(int(request.data["amount"]), status=201)


def parse(request):
    return Response(len(request.data), status=201)


def checking(read):
    """View options under which `read` sees the request before the key is looked at."""

    class Reading(BasePermission):
        def has_permission(self, request, view):
            read(request)
            return True

    return {"permission_classes": [Reading]}


def cut(body, missing=2):
    return {"wsgi.input": BytesIO(body[:-missing])}


def assert_refused_unclaimed(response, cause):
    assert (response.status_code, Record.objects.count()) == (400, 0)
    assert cause in response.json()["detail"]


# Cut off in transit


@pytest.mark.parametrize("content_type", BODIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"view": checking(lambda request: request.data)},
        {"view": checking(lambda request: request.body)},
        {"view": checking(lambda request: request._request.POST)},
        {"key_from": lambda request: request.data and KEY},
        {"fingerprint": lambda request: request.data["amount"]},
        {"fingerprint": lambda request: b""},
    ],
    ids=["nobody", "data", "body", "middleware", "key_from", "fingerprint", "only the handler"],
)
def test_a_cut_body_leaves_the_key_free_whoever_reads_it(mode, serve, alice, content_type, options):
    handler, body = serve(echo, **options), BODIES[content_type]
    response = alice.post(body, content_type=content_type, **cut(body))
    assert_refused_unclaimed(response, "shorter than it announced")
    assert alice.post(body, content_type=content_type).json() == 1000
    assert handler.runs == 1


@pytest.mark.parametrize("content_type", BODIES)
def test_a_browser_that_hangs_up_during_the_csrf_check(mode, serve, alice, content_type):
    serve(echo, scope=scopes.per_user, view={"authentication_classes": [SessionAuthentication]})
    browser, body = Client(), BODIES[content_type]
    browser.force_login(alice.user)
    head = (
        f"POST /x/ HTTP/1.1\r\nHost: localhost\r\nIdempotency-Key: {KEY}\r\n"
        f"Cookie: sessionid={browser.session.session_key}; csrftoken={CSRF_SECRET}\r\n"
        f"X-CSRFToken: {CSRF_SECRET}\r\n"
        f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
    ).encode()

    def send(sent):
        with socket.create_connection(("127.0.0.1", urlsplit(url).port), PATIENCE) as connection:
            connection.sendall(head + sent)
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as answer:
                return answer.read()

    with live_server() as url:
        assert b"shorter than it announced" in send(body[:-2])
        assert send(body).endswith(b"\r\n\r\n1000")


@pytest.mark.parametrize("key_from", [lambda r: r.data.get("id"), lambda r: r.data["id"]])
def test_a_body_cut_before_its_key_does_not_run_unprotected(mode, serve, alice, key_from):
    handler, body = serve(echo, key_from=key_from), f"amount=1000&id={KEY}".encode()
    response = alice.post(body, content_type=FORM, **cut(body, len(f"00&id={KEY}")))
    assert_refused_unclaimed(response, "shorter than it announced")
    assert handler.runs == 0


def test_a_fingerprint_that_misses_a_lost_field_is_no_server_error(serve, alice):
    serve(fingerprint=lambda request: request.data["to"])
    response = alice.post(b"a=1&to=2", content_type=FORM, **cut(b"a=1&to=2", 5))
    assert_refused_unclaimed(response, "shorter than it announced")


@pytest.mark.parametrize("options", [{}, {"key_from": lambda request: request.data["id"]}])
def test_a_connection_reset_while_reading_is_a_cut_body(serve, alice, options):
    serve(**options)
    broken = mock.Mock(**{"read.side_effect": ConnectionResetError})
    assert_refused_unclaimed(alice.post(**{"wsgi.input": broken}), "shorter than it announced")


def test_a_reader_may_leave_the_rest_of_the_stream_to_the_handler(serve, alice):
    serve(
        lambda request: Response(request.read().decode()),
        key_from=lambda request: request.readline().decode().strip(),
        fingerprint=lambda request: b"",
    )
    body = f"{KEY}\nthe rest".encode()
    assert_refused_unclaimed(alice.post(body, **cut(body)), "shorter than it announced")
    assert alice.post(body).json() == "the rest"


def test_middleware_may_put_a_shorter_body_in_place(serve, alice):
    def compact(request):
        request._request._body = request.body.replace(b" ", b"")

    serve(echo, view=checking(compact))
    assert alice.post('{ "amount": 1000 }').json() == 1000


@pytest.mark.parametrize(
    ("framing", "ending", "statuses"),
    [
        ((b"content-length", b"11"), {"type": "http.disconnect"}, []),
        ((b"transfer-encoding", b"chunked"), {"type": "http.disconnect"}, []),
        ((b"content-length", b"11"), {"type": "http.request"}, [400]),
    ],
)
def test_a_cut_body_under_asgi(serve, alice, framing, ending, statuses):
    handler = serve(echo)
    headers = {**alice.headers, "Host": "localhost", "Idempotency-Key": KEY, "Content-Type": FORM}
    encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "path": "/x/", "headers": [*encoded, framing]}
    received, send = asyncio.Queue(), mock.AsyncMock()
    received.put_nowait({"type": "http.request", "body": b"amount=10", "more_body": True})
    received.put_nowait(ending)
    async_to_sync(ASGIHandler())(scope, received.get, send)
    assert [call.args[0]["status"] for call in send.call_args_list[:1]] == statuses
    assert (handler.runs, Record.objects.count()) == (0, 0)


# Nested too deeply


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.fixture(scope="module")
def too_deep():
    """The first depth that this Python's parser cannot read."""

    def overflows(depth):
        try:
            json.loads(nested(depth))
        except RecursionError:
            return True
        return False

    return bisect.bisect_left(range(1_000_000), True, lo=1, key=overflows)


@pytest.mark.parametrize(
    "options",
    [{}, {"key_from": lambda request: request.data["id"]}, {"fingerprint": lambda r: r.data}],
    ids=["header", "key_from", "fingerprint"],
)
@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_json_too_deep_to_parse_leaves_the_key_free(mode, serve, alice, too_deep, options, opening):
    handler = serve(parse, **options)
    assert_refused_unclaimed(alice.post(opening * too_deep * 2), "nested too deeply")
    assert handler.runs == 0


def test_no_depth_near_the_parsers_limit_leaves_a_key_indeterminate(serve, alice, too_deep):
    serve(parse)
    depths = range(too_deep - 200, too_deep + 50, 3)
    statuses = {alice.post(nested(depth), key=str(uuid4())).status_code for depth in depths}
    assert statuses <= {201, 400}


def test_deep_json_that_the_parser_reads_still_replays(serve, alice, too_deep):
    serve(parse)
    assert alice.post(nested(too_deep - 200)).status_code == 201
    assert replayed(alice.post(nested(too_deep - 200)))


@pytest.mark.parametrize(
    ("options", "charset"), [({"fingerprint": lambda request: b""}, "utf-8"), ({}, "utf-16")]
)
def test_deep_json_that_only_the_handler_parses_is_a_client_error(
    serve, alice, too_deep, options, charset
):
    serve(parse, **options)
    body, content_type = nested(too_deep * 2).encode(charset), f"{JSON}; charset={charset}"
    first, retry = (alice.post(body, content_type=content_type) for _ in range(2))
    assert (first.status_code, replayed(retry)) == (400, True)


def test_deep_json_is_only_bytes_to_a_view_without_a_json_parser(serve, alice, too_deep):
    serve(view={"parser_classes": []})
    assert alice.post(nested(too_deep * 2)).status_code == 201
    assert replayed(alice.post(nested(too_deep * 2)))


def test_deep_json_that_already_has_a_record_still_replays(mode, serve, alice, too_deep):
    serve(view={"parser_classes": []})  # Stores what version 1.0 did for any view that ignored it.
    alice.post(nested(too_deep * 2))
    leave_as_format_1()
    serve()
    clear_url_caches()
    assert alice.post(nested(too_deep * 2), key=OTHER_KEY).status_code == 400
    assert replayed(alice.post(nested(too_deep * 2)))


# A media type that the view has no parser for


class EntryList(ListCreateAPIView):
    queryset = Entry.objects.all()
    serializer_class = EntrySerializer


@pytest.mark.parametrize(
    ("view", "method"),
    [(EntryList, "POST"), (Entries, "POST"), (Entries, "PUT"), (Entries, "PATCH")],
)
def test_a_generic_view_refuses_it_unread(mode, policy, mount, alice, view, method):
    mount(idempotent(policy, methods={method})(type("View", (view,), {})))
    path = "/x/" if method == "POST" else f"/x/{Entry.objects.create().pk}/"
    stream = BytesIO(b"[0]")
    response = alice.send(method, path, b"[0]", content_type=VENDOR_JSON, **{"wsgi.input": stream})
    assert (response.status_code, stream.tell(), Record.objects.count()) == (415, 0, 0)


@pytest.mark.parametrize("view", [EntryList, Entries])
@pytest.mark.parametrize("read", [lambda r: b"", lambda r: r.body, lambda r: r.read()])
def test_a_handler_of_the_projects_own_may_take_it(mode, policy, mount, alice, view, read):
    own = {"create": lambda self, request: Response(len(read(request)), status=201)}
    mount(idempotent(policy)(type("View", (view,), own)))
    assert alice.post('{"a":1,"b":2}', content_type=VENDOR_JSON).status_code == 201
    assert replayed(alice.post('{"b":2,"a":1}', content_type=VENDOR_JSON))
    assert refusal(alice.post('{"a":2}', content_type=VENDOR_JSON)) == (409, "conflict")


# DRF's versions


@pytest.mark.parametrize("content_type", [JSON, FORM])
def test_a_3_mb_body_gets_the_answer_that_it_gets_without_a_key(mode, serve, alice, content_type):
    serve(parse)
    body = json.dumps(["x" * 3_000_000])
    plain, first, retry = (
        alice.post(body, content_type=content_type, key=key) for key in (None, KEY, KEY)
    )
    assert plain.status_code == first.status_code == retry.status_code
    assert Record.objects.exists() == replayed(retry) == (plain.status_code == 201)


def test_a_form_is_the_same_request_whether_or_not_it_was_parsed_first(serve, alice):
    serve(view=checking(lambda request: "X-Parse" in request.headers and request.data))
    alice.post("to=Jos%C3%A9&csrfmiddlewaretoken=x", content_type=FORM)
    parsed = {"content_type": FORM, "headers": {"X-Parse": "1"}}
    assert replayed(alice.post("to=Jos%C3%A9&csrfmiddlewaretoken=y", **parsed))
    assert refusal(alice.post("to=Jose", **parsed)) == (409, "conflict")
