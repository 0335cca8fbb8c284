"""Keys, request ids and other input, good and bad."""

import json
import re
from decimal import Decimal
from xml.etree import ElementTree

import pytest
from django.db.models import UUIDField
from rest_framework.response import Response

from django_idempotency import KeyFormat, idempotent
from django_idempotency.models import Record
from tests.support.api import KEY, Entries, refusal, replayed


@pytest.mark.parametrize(
    "key", ["", "  ", "k" * 256, "chave-é", "ключ", "a\0b", "a\tb", "a\n", "\x7f"]
)
def test_a_bad_key_is_refused_and_never_ignored(mode, serve, alice, key):
    handler = serve()
    response = alice.post(key=key)
    assert (refusal(response), handler.runs) == ((400, "key_invalid"), 0)
    assert "1 to 255 printable ASCII" in response.json()["detail"]


@pytest.mark.parametrize(
    "key", ["k", "k" * 255, "a b", "'; DROP TABLE x; --", "%s %(a)s \\", "<b>"]
)
def test_a_good_key_is_stored_as_text(mode, serve, alice, key):
    serve()
    assert [replayed(alice.post(key=key)) for _ in range(2)] == [False, True]
    assert Record.objects.get().key == key


@pytest.mark.parametrize("spelling", [KEY.upper(), f" {KEY}\t"])
def test_spellings_of_one_key(mode, serve, alice, spelling):
    serve()
    alice.post()
    assert replayed(alice.post(key=spelling))


def test_no_key_format_lets_in_what_cannot_be_stored(serve, alice):
    serve(key_format=KeyFormat(r"(?s).*", "anything"), key_from=lambda request: request.data["id"])
    for key in ("", "k" * 256, "a\0", "\ud800"):
        assert refusal(alice.post({"id": key})) == (400, "key_invalid")
    assert [replayed(alice.post({"id": "ação 🧾"})) for _ in range(2)] == [False, True]


def test_a_key_from_the_body(mode, serve, alice):
    handler = serve(key_from=lambda request: request.data["id"], required=True)
    assert [replayed(alice.post({"id": 7}, key=None)) for _ in range(2)] == [False, True]
    assert refusal(alice.post({})) == refusal(alice.post({"id": None})) == (400, "key_required")
    assert refusal(alice.post([1])) == refusal(alice.post("null")) == (400, "key_required")
    for unusable in (True, 1.5, [], {"a": 1}):
        assert refusal(alice.post({"id": unusable})) == (400, "key_invalid")
    assert alice.post("{broken").status_code == 400
    assert handler.runs == 1


def test_on_other_methods_even_a_bad_key_is_ignored(serve, alice):
    handler = serve(methods=["POST"], required=True)
    assert [alice.send(verb, "/x/", key="").status_code for verb in ("GET", "PUT")] == [201, 201]
    assert (handler.runs, Record.objects.count()) == (2, 0)


@pytest.mark.parametrize("path", ["/x/a%00b", "/x/%ff%fe", "/x/ação", "/x/" + "a" * 5000])
def test_an_odd_path_is_protected_like_any_other(mode, serve, alice, path):
    serve()
    assert [replayed(alice.post(path=path)) for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        ('{"amount": ', "application/json"),
        (b'{"amount": "\xff"}', "application/json"),
        ('{"amount": NaN}', "application/json"),
        ('{"amount": 1}', "application/json; charset=nonsense"),
        ('{"amount": 1}', "text/plain"),
        ("amount=%ff&&=", "application/x-www-form-urlencoded"),
        ("--x\r\nbroken", "multipart/form-data"),
        ("--x\r\nbroken", "multipart/form-data; boundary=x"),
        ("a=1&" * 1001, "application/x-www-form-urlencoded"),
    ],
)
def test_a_bad_body_gets_the_unprotected_views_answer(
    mode, policy, mount, alice, body, content_type
):
    mount(Entries, "plain/")
    mount(idempotent(policy)(type("View", (Entries,), {})))
    expected = alice.post(body, path="/plain/", content_type=content_type)
    response = alice.post(body, content_type=content_type)
    assert response.status_code == expected.status_code < 500
    assert expected.status_code == 201 or response.content == expected.content
    assert not Record.objects.exclude(state="completed").exists()


@pytest.mark.parametrize(
    "given", ["", "a b", "é", "a\0", "x" * 129, "a\r\nSet-Cookie: a=b", "ok\n"]
)
def test_an_odd_request_id_is_replaced(serve, alice, given):
    serve(lambda request: Response(request.idempotency.request_id))
    response = alice.post(headers={"X-Request-Id": given})
    assert re.fullmatch(r"[0-9a-f-]{36}", response.json())
    assert response["X-Request-Id"] == Record.objects.get().request_id == response.json()


@pytest.mark.parametrize("key", [KEY, None])
def test_a_good_request_id_is_kept(mode, serve, alice, settings, key):
    settings.IDEMPOTENCY_REQUEST_ID_HEADER = "X-Trace"
    serve()
    assert alice.post(key=key, headers={"X-Trace": "req_1.a:b-2"})["X-Trace"] == "req_1.a:b-2"


@pytest.mark.parametrize("required", [True, False])
@pytest.mark.parametrize(
    ("key_from", "raised"),
    [
        (lambda request: json.loads(request.body)["id"], "JSONDecodeError"),
        (lambda request: int(request.body), "ValueError"),
        (lambda request: Decimal(request.body.decode()), "InvalidOperation"),
        (lambda request: ElementTree.fromstring(request.body).text, "ParseError"),
        (lambda request: UUIDField().to_python(request.body.decode()), "ValidationError"),
        (lambda request: next(iter(request.query_params)), "StopIteration"),
        (lambda request: request.misspelt, "AttributeError"),
    ],
)
def test_key_from_meets_a_body_of_another_shape(serve, alice, caplog, key_from, raised, required):
    handler = serve(key_from=key_from, required=required)
    assert (refusal(alice.post("ping")), handler.runs) == ((400, "key_required"), 0)
    (line,) = [record.getMessage() for record in caplog.records if "key_from" in record.msg]
    assert raised in line
    assert f"{__file__}:{key_from.__code__.co_firstlineno}" in line
    assert "ping" not in line.replace(__file__, "")


@pytest.mark.parametrize("required", [True, False])
def test_a_key_error_is_logged_only_where_a_key_is_required(serve, alice, caplog, required):
    serve(key_from=lambda request: request.data["id"], required=required)
    assert alice.post().status_code == (400 if required else 201)
    assert ("key_from raised KeyError" in caplog.text) == required


def test_a_failure_in_key_from_is_not_the_clients(serve, alice):
    def key_from(request):
        raise ConnectionError

    serve(key_from=key_from)
    assert alice.post().status_code == 500
