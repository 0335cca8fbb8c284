"""Which requests are the same request."""

import hashlib
import json
from datetime import date
from decimal import Decimal
from io import BytesIO
from urllib.parse import urlencode

import pytest
from django.core.exceptions import BadRequest, ImproperlyConfigured
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client, RequestFactory
from django.test.client import encode_multipart
from hypothesis import given, settings
from hypothesis import strategies as st
from rest_framework.authentication import SessionAuthentication, TokenAuthentication
from rest_framework.parsers import DataAndFiles, FileUploadParser, MultiPartParser
from rest_framework.permissions import BasePermission
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.test import APIRequestFactory

from django_idempotency import scopes
from django_idempotency._http.fingerprints import Fingerprinter
from django_idempotency.models import Record
from tests.support.api import KEY, fingerprint, refusal, replayed

pytestmark = pytest.mark.any_database

FORM = "application/x-www-form-urlencoded"
JSON = "application/json"
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def fingerprint_of(body=b"", content_type=JSON, path="/x/", custom=None, **extra):
    request = APIRequestFactory().generic("POST", path, body, **extra)
    request.META["CONTENT_TYPE"] = content_type
    return fingerprint(Request(request), custom)


def upload(boundary="b1", content=b"pdf bytes", name="a.pdf", note="hello"):
    body = encode_multipart(boundary, {"note": note, "file": SimpleUploadedFile(name, content)})
    return {"body": body, "content_type": f"multipart/form-data; boundary={boundary}"}


def nested(depth, space=""):
    return {"body": ("[" + space) * depth + "]" * depth}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"body": '{"a":1,"b":[2]}'}, {"body": '{\r\n\t"b": [ 2 ],\r\n\t"a": 1\r\n}\r\n'}),
        ({"body": '"é/🧾"'}, {"body": r'"\u00E9\/\ud83e\uddfe"'}),
        ({"body": "{}"}, {"body": b"\xef\xbb\xbf{}"}),
        ({"body": "{}"}, {"body": "{}", "content_type": "Application/JSON; charset=UTF-8"}),
        (
            {"body": '{"a":1,"b":2}', "content_type": "application/vnd.api+json"},
            {"body": '{"b":2,"a":1}', "content_type": "application/vnd.api+json"},
        ),
        ({"path": "/x/?a=1&b=2&a=3"}, {"path": "/x/?b=2&a=1&a=3"}),
        ({"path": "/x/?q=a+b"}, {"path": "/x/?q=a%20b"}),
        ({"body": "a=1&b=é", "content_type": FORM}, {"body": "b=%C3%A9&a=1", "content_type": FORM}),
        ({"HTTP_HOST": "localhost:8000"}, {"HTTP_HOST": "LOCALHOST:443"}),
        ({"HTTP_X_SIGNATURE": "1"}, {"HTTP_X_SIGNATURE": "2"}),
        (upload("one"), upload("other")),
        (nested(100), nested(100, " ")),
    ],
)
def test_spellings_of_one_request(one, other):
    assert fingerprint_of(**one) == fingerprint_of(**other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"body": "1.0"}, {"body": "1.00"}),
        ({"body": "0.1"}, {"body": "0.10000000000000001"}),
        ({"body": "9007199254740992"}, {"body": "9007199254740993"}),
        ({"body": "1"}, {"body": '"1"'}),
        ({"body": "[1,2]"}, {"body": "[2,1]"}),
        ({"body": "{}"}, {"body": "[]"}),
        ({"body": '{"a":1,"a":2}'}, {"body": '{"a":2,"a":1}'}),
        ({"body": '{"a":1'}, {"body": '{"a": 1'}),
        ({"body": "{}"}, {"body": "{}", "content_type": "text/plain"}),
        ({"path": "/x/?a=1&a=2"}, {"path": "/x/?a=2&a=1"}),
        ({"path": "/x/?a="}, {"path": "/x/"}),
        ({"path": "/x/?a=%FF"}, {"path": "/x/?a=%FE"}),
        ({"body": "a=1&a=2", "content_type": FORM}, {"body": "a=2&a=1", "content_type": FORM}),
        ({"HTTP_HOST": "localhost"}, {"HTTP_HOST": "127.0.0.1"}),
        (upload(), upload(content=b"pdf bytez")),
        (upload(), upload(name="b.pdf")),
        (upload(), upload(note="bye")),
        (
            {"HTTP_CONTENT_DISPOSITION": "attachment; filename=a.csv"},
            {"HTTP_CONTENT_DISPOSITION": "attachment; filename*=UTF-8''b.csv"},
        ),
        (nested(101), nested(101, " ")),
    ],
)
def test_different_requests(one, other):
    assert fingerprint_of(**one) != fingerprint_of(**other)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)


@quick
@given(json_values, st.sampled_from([None, 0, 4, "\t"]), st.booleans(), st.booleans())
def test_any_json_is_one_request_however_it_is_written(value, indent, ascii_only, sort):
    spelling = json.dumps(value, indent=indent, ensure_ascii=ascii_only, sort_keys=sort)
    assert fingerprint_of(spelling) == fingerprint_of(json.dumps(value))


@quick
@given(json_values, json_values)
def test_json_agrees_only_when_it_is_the_same(one, other):
    texts = [json.dumps(value, sort_keys=True) for value in (one, other)]
    assert (fingerprint_of(texts[0]) == fingerprint_of(texts[1])) == (texts[0] == texts[1])


@quick
@given(st.lists(st.tuples(st.sampled_from("abc"), st.binary(max_size=3)), max_size=5), st.data())
def test_form_fields_agree_only_when_each_names_values_keep_their_order(fields, data):
    shuffled = data.draw(st.permutations(fields))
    by_name = [sorted(each, key=lambda field: field[0]) for each in (fields, shuffled)]
    one, other = (fingerprint_of(urlencode(each), FORM) for each in (fields, shuffled))
    assert (one == other) == (by_name[0] == by_name[1])


multipart_pieces = st.sampled_from(
    [
        *(b"--b\r\n", b"\r\n", b"--b--", b'Content-Disposition: form-data; name="a"'),
        *(b'; filename="f"', b"; filename*=nonsense''%ff", b"Content-Type: a/b; charset=nonsense"),
        b"\r\nContent-Transfer-Encoding: base64",
    ]
)


@settings(quick, max_examples=600)
@given(
    st.lists(st.binary(max_size=8) | multipart_pieces, max_size=12).map(b"".join),
    st.sampled_from([JSON, FORM, "multipart/form-data; boundary=b", "multipart/form-data", ""]),
    st.text(max_size=8).map("a; filename*={}''%ff".format),
)
def test_arbitrary_bytes_never_raise(body, content_type, disposition):
    result = fingerprint_of(body, content_type, HTTP_CONTENT_DISPOSITION=disposition)
    assert result.startswith("v1:")


def test_a_custom_fingerprint_stands_in_for_query_media_type_and_body(mode, serve, alice):
    serve(fingerprint=lambda request: {"amount": Decimal(request.data["amount"]), "on": date.min})
    alice.post({"amount": "10", "sent_at": 1})
    assert replayed(alice.post("amount=10&sent_at=2", content_type=FORM, path="/x/?try=2"))
    assert refusal(alice.post({"amount": "99"})) == (409, "conflict")
    assert refusal(alice.post({"amount": "10"}, path="/x/2")) == (409, "conflict")


def test_a_custom_fingerprint_must_be_data():
    with pytest.raises(TypeError, match="bytes or JSON-like"):
        fingerprint_of(custom=lambda request: object())


def hash_upload(request):
    return Response(hashlib.sha256(request.FILES["file"].read()).hexdigest())


@pytest.mark.parametrize("body", [{"body": '{"a": 1}'}, upload()], ids=["json", "multipart"])
@pytest.mark.parametrize("read", [lambda request: request.body, lambda request: request.read()])
def test_a_handler_may_read_the_raw_body(serve, alice, body, read):
    serve(lambda request: Response(len(read(request))))
    assert alice.post(**body).json() == len(body["body"])


@pytest.mark.parametrize("raw_file", [False, True])
def test_a_body_consumed_by_the_csrf_check_is_the_same_request(
    mode, atomic_requests, serve, alice, raw_file
):
    def request(content):
        if raw_file:
            return {"body": content, "content_type": "text/csv"}
        return upload(content=content)

    def by_session(content):
        options = request(content)
        headers = {"Idempotency-Key": KEY, "X-CSRFToken": "t" * 32, **name}
        return browser.generic(
            "POST", "/x/", options["body"], options["content_type"], headers=headers
        )

    view = {"authentication_classes": [SessionAuthentication, TokenAuthentication]}
    if raw_file:
        view["parser_classes"] = [FileUploadParser]
    serve(hash_upload, scope=scopes.per_user, view=view)
    name = {"Content-Disposition": "attachment; filename=a.csv"}
    browser = Client(enforce_csrf_checks=True)
    browser.force_login(alice.user)
    browser.cookies["csrftoken"] = "t" * 32
    assert by_session(b"one").json() == hashlib.sha256(b"one").hexdigest()
    assert replayed(by_session(b"one"))
    assert replayed(alice.post(**request(b"one"), headers=name))
    assert refusal(by_session(b"two")) == (409, "conflict")


@pytest.mark.parametrize(
    "reshape",
    [
        lambda form: DataAndFiles(form.data.dict(), form.files),
        lambda form: DataAndFiles(form.data, form.files.dict()),
        lambda form: {"nested": {**form.data.dict(), **form.files.dict()}},
    ],
)
def test_a_consumed_upload_may_have_the_shape_of_a_projects_parser(serve, alice, reshape):
    class Parser(MultiPartParser):
        def parse(self, *args):
            return reshape(super().parse(*args))

    class Parsing(BasePermission):
        def has_permission(self, request, view):
            return request.data

    serve(view={"parser_classes": [Parser], "permission_classes": [Parsing]})
    assert alice.post(**upload()).status_code == 201
    assert replayed(alice.post(**upload("another")))
    for change in ({"content": b"other"}, {"name": "b.pdf"}, {"note": "other"}):
        assert refusal(alice.post(**upload(**change))) == (409, "conflict")


def test_a_forms_csrf_token_is_not_content():
    one, other = (fingerprint_of(f"a=1&csrfmiddlewaretoken={mask}", FORM) for mask in "xy")
    assert one == other


def test_a_stream_that_is_gone_is_a_configuration_error(serve, new_caller):
    class Draining(BasePermission):
        def has_permission(self, request, view):
            return request.read()

    handler = serve(view={"permission_classes": [Draining]})
    with pytest.raises(ImproperlyConfigured, match=r"Read request\.body instead"):
        new_caller("bob", raise_request_exception=True).post()
    assert handler.runs == 0


def test_a_body_cut_short_does_not_use_up_the_key(mode, serve, alice):
    serve()
    cut = alice.post('{"amount": 10}', **{"wsgi.input": BytesIO(b'{"amou')})
    assert (cut.status_code, Record.objects.count()) == (400, 0)
    assert "shorter than it announced" in cut.json()["detail"]
    assert alice.post('{"amount": 10}').status_code == 201


@pytest.mark.parametrize("read_first", ["method", "POST"])
@pytest.mark.parametrize(
    "sent",
    [upload(), {"body": "a=é", "content_type": FORM}, {"body": "[1.50]", "content_type": JSON}],
    ids=["multipart", "form", "json"],
)
def test_djangos_request_has_the_same_fingerprint_as_drfs(sent, read_first):
    request = RequestFactory().generic("POST", "/x/", *sent.values())
    getattr(request, read_first)
    assert Fingerprinter(request).fingerprint().raw == fingerprint_of(**sent)


def test_djangos_request_is_refused_with_djangos_errors():
    cut = RequestFactory().post("/", "a=10", FORM, **{"wsgi.input": BytesIO(b"a=1")})
    with pytest.raises(BadRequest, match="shorter than it announced"):
        Fingerprinter(cut).fingerprint()
    drained = RequestFactory().generic("POST", "/", *upload().values())
    drained.read()
    with pytest.raises(ImproperlyConfigured, match=r"Read request\.body instead"):
        Fingerprinter(drained).fingerprint()
