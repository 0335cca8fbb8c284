"""Which requests replay, to whom, and what the replay holds."""

import hashlib
from decimal import Decimal

import pytest
from django.http import HttpResponse
from rest_framework.response import Response
from rest_framework_simplejwt.tokens import AccessToken

from django_idempotency.models import Record
from tests.app.models import Entry
from tests.http.test_fingerprint import hash_upload, upload
from tests.support.api import Caller, refusal, replayed


def lasting_headers(response):
    fleeting = ("X-Request-Id", "Idempotent-Replay")
    return {name: value for name, value in response.items() if name not in fleeting}


@pytest.mark.seam(mode="receipt")
def test_a_replay_is_the_same_byte_for_byte(serve, alice):
    responses = [
        Response({"amount": Decimal("10.10"), "name": "ação\0"}),
        Response({}),
        Response([]),
        Response(status=204),
        HttpResponse(bytes(range(256)), content_type="application/octet-stream"),
        HttpResponse("ação", content_type="text/plain; charset=latin-1"),
        HttpResponse(headers={"X-Odd": "é \0 ключ"}),
    ]
    serve(lambda request: responses.pop())
    for key in map(str, range(len(responses))):
        first, second = alice.post(key=key), alice.post(key=key)
        assert replayed(second)
        assert (second.status_code, second.content) == (first.status_code, first.content)
        assert lasting_headers(second) == lasting_headers(first)
        assert second["X-Request-Id"] != first["X-Request-Id"]


@pytest.mark.seam(mode="reservation")
def test_headers_are_replayed_but_cookies_are_never_stored(mode, serve, alice):
    def act(request):
        headers = {"Location": "/x/7/", "ETag": '"v1"', "Set-Cookie": "raw=cookie-secret"}
        response = Response(status=201, headers=headers)
        response.set_cookie("session", "cookie-secret")
        return response

    serve(act)
    first, second = alice.post(), alice.post()
    assert "session" in first.cookies
    assert (second["Location"], second["ETag"]) == ("/x/7/", '"v1"')
    assert not second.cookies
    assert "cookie-secret" not in str(Record.objects.values().get())


@pytest.mark.seam(mode="receipt")
def test_two_callers_never_share_a_response(mode, atomic_requests, serve, alice, new_caller):
    serve()
    bob = new_caller("bob")
    for_alice, for_bob = alice.post(), bob.post()
    assert for_alice.content != for_bob.content
    assert (alice.post().content, bob.post().content) == (for_alice.content, for_bob.content)


def test_a_refreshed_jwt_is_the_same_caller(serve, alice):
    serve()
    first, second = (Caller(f"Bearer {AccessToken.for_user(alice.user)}") for _ in range(2))
    assert first.headers != second.headers
    assert [replayed(caller.post()) for caller in (first, second)] == [False, True]


@pytest.mark.seam(mode="reservation")
def test_the_views_own_checks_come_first_and_leave_the_key_alone(serve, alice):
    handler, throttled = serve(), {"X-Throttled": "1"}
    assert Caller("Token wrong").post().status_code == 401
    assert alice.post(headers=throttled).status_code == 429
    assert not Record.objects.exists()
    assert alice.post().status_code == 201
    assert alice.post(headers=throttled).status_code == 429
    alice.token.delete()
    assert (alice.post().status_code, Record.objects.count(), handler.runs) == (401, 1, 1)


def test_a_delete_replays_though_its_object_is_gone(serve, alice):
    Entry.objects.create()
    serve(lambda request: Response(status=204 if Entry.objects.all().delete()[0] else 404))
    assert [alice.send("DELETE", "/x/1").status_code for _ in range(2)] == [204, 204]


def test_the_order_of_members_does_not_count(serve, alice):
    serve()
    alice.post('{"a": 1, "b": 2}')
    assert replayed(alice.post('{"b":2,"a":1}'))


@pytest.mark.seam(mode="receipt")
def test_an_upload_works_as_without_a_key(serve, alice, settings):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = settings.FILE_UPLOAD_MAX_MEMORY_SIZE = 1000
    serve(hash_upload)
    for key, content in [("small", b"x" * 10), ("large", b"x" * 100_000)]:
        first = alice.post(**upload("one", content), key=key)
        assert first.json() == hashlib.sha256(content).hexdigest()
        assert replayed(alice.post(**upload("other", content), key=key))
        changed = upload("one", content[:-1] + b"y")
        assert refusal(alice.post(**changed, key=key)) == (409, "conflict")


def reading_the_form(get_response):
    """As a CSRF check does."""
    return lambda request: (request.POST, get_response(request))[1]


@pytest.mark.seam(mode="receipt")
def test_an_upload_that_was_read_before_the_view_is_the_same_request(serve, alice, settings):
    serve(hash_upload)
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.reading_the_form"]
    assert alice.post(**upload("one")).json() == hashlib.sha256(b"pdf bytes").hexdigest()
    assert refusal(alice.post(**upload("one", b"other"))) == (409, "conflict")
    settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    assert replayed(alice.post(**upload("other")))
