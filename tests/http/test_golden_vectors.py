"""Users have these values in their databases. If one changes, old keys stop replaying.

Each is pinned twice: as a literal, and as the hash of the text that docs/contributing.md describes.
"""

import hashlib
from types import SimpleNamespace
from uuid import UUID

import pytest
from django.contrib.auth.models import User
from oauth2_provider.models import AccessToken
from rest_framework.authtoken.models import Token
from rest_framework.parsers import DataAndFiles, MultiPartParser
from rest_framework.permissions import AllowAny
from rest_framework.request import Request
from rest_framework.test import APIRequestFactory

from django_idempotency import _ids, presets, scopes
from django_idempotency._engine import format_1
from django_idempotency._http.readings import Reader
from django_idempotency.models import Record
from tests.http.test_fingerprint import FORM, fingerprint_of, upload
from tests.support.api import KEY, Caller, fingerprint


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def as_uuid(text):
    return UUID(sha256(text)[:32], version=4)


ENDPOINT = '["POST","testserver","/x/"]'


@pytest.mark.parametrize(
    ("request_parts", "text", "expected"),
    [
        (
            {"body": '{"b": [1.10, null], "a": "é"}', "path": "/x/?z=1&y=2&z=0"},
            '[{"y":["2"],"z":["1","0"]},"application/json",null]json:{"a":"\\u00e9","b":[1.10,null]}',
            "85566a21136661185c031a58eec43872772317d0c4b0c3c5d0a70ef2c4944ceb",
        ),
        (
            {"body": "b=2&a=%C3%A9", "content_type": FORM},
            f'[{{}},"{FORM}",null]form:[{{"a":["\\u00c3\\u00a9"],"b":["2"]}},{{}}]',
            "7d127bd8cbfb525fa344475a5d41adeb2c24a61abb1f90661c73aeb2a573df26",
        ),
        (
            upload(),
            '[{},"multipart/form-data",null]form:[{"note":["hello"]},'
            f'{{"file":[["a.pdf","{sha256("pdf bytes")}"]]}}]',
            "272021a323710ef45b27f6c78441572cc3c6fb5d4060cc00a9e4d9b5e01fdd35",
        ),
        (
            {
                "body": "1,2",
                "content_type": "text/csv",
                "HTTP_CONTENT_DISPOSITION": "a; filename=f",
            },
            f'[{{}},"text/csv","f"]bytes:{sha256("1,2")}',
            "e6078e4cf196df8d0118ac20c2a6425c91f24b208b6d474586ed89d7b960402c",
        ),
        (
            {"custom": lambda request: {"n": 1, "raw": b""}},
            f'custom:{{"n":1,"raw":#{sha256("")}}}',
            "ef21e9a82afd2cec3c7345ef00d91748ad46e69dbfb2ae90dc58bc88a6aa18ab",
        ),
        (
            {"custom": presets.WEBHOOK.fingerprint},
            f"custom:#{sha256('')}",
            "8d51c897df69dbb7c10a9e56a817456ae7380e93b799100ac1027c579abc42b7",
        ),
    ],
    ids=["json", "form", "multipart", "bytes", "custom", "webhook"],
)
def test_fingerprints(request_parts, text, expected):
    assert fingerprint_of(**request_parts) == f"v1:{sha256(ENDPOINT + text)}" == f"v1:{expected}"


def test_the_fingerprint_of_a_reshaped_upload():
    class Flat(MultiPartParser):
        def parse(self, *args):
            form = super().parse(*args)
            return DataAndFiles(form.data.dict(), form.files.dict())

    sent = APIRequestFactory().generic("POST", "/x/", *upload().values())
    request = Request(sent, parsers=[Flat()])
    assert request.data["note"] == "hello"
    text = (
        '[{},"multipart/form-data",null]json:[{"note":"hello"},'
        f'{{"file":["a.pdf","{sha256("pdf bytes")}"]}}]'
    )
    expected = "b922f7d122385163caec83ef1e45827c43cd79309880d412fd67ddc61257c125"
    assert fingerprint(request, None) == f"v1:{sha256(ENDPOINT + text)}" == f"v1:{expected}"


def caller(user=None, auth=None):
    request = APIRequestFactory().post(
        "/hooks/", headers={"X-Api-Key": "k1", "Host": "localhost:81"}
    )
    request.user, request.auth = user, auth
    request.idempotency = SimpleNamespace(key=KEY)
    request.parser_context = {"view": SimpleNamespace(get_permissions=lambda: [AllowAny()])}
    return request


@pytest.mark.parametrize(
    ("scope", "identity", "expected"),
    [
        (scopes.per_user, (User(pk=7),), "user:7"),
        (scopes.per_user, (), "anonymous"),
        (scopes.per_credential, (User(pk=7), {"jti": "rotates"}), "user:7"),
        (scopes.per_credential, (User(pk=7), Token(key="t")), "user:7"),
        (scopes.per_credential, (User(pk=7), AccessToken(application_id=3)), "oauth:3:user:7"),
        (scopes.per_credential, (None, AccessToken(application_id=3)), "oauth:3:"),
        (scopes.per_header("X-Api-Key"), (), "header:x-api-key:k1"),
        (scopes.shared("all"), (), "shared:all"),
        (scopes.combine(scopes.per_user, lambda request: 5), (User(pk=7),), '["user:7", "5"]'),
        (scopes.per_endpoint, (), "endpoint:localhost/hooks/"),
    ],
)
def test_scopes(scope, identity, expected):
    assert scope(caller(*identity)) == expected


def digests_of(request, policy):
    reader = Reader(request, policy, lambda spelling: "k", auth_names_caller=False)
    todays = reader.digest()
    return [todays, *format_1.former_digests(reader.digest_if_valid, todays)]


def test_a_key_is_also_sought_where_it_was_before_its_scope_named_the_schema(monkeypatch):
    monkeypatch.setattr(scopes, "connection", SimpleNamespace(schema_name="a"))
    policy = presets.RECEIPT.replace(scope=scopes.combine(lambda _: "a", scopes.per_credential))
    digests = digests_of(caller(User(pk=7), Token(key="t")), policy)
    token = "credential:authtoken.token:t:user:7"
    texts = ('["a", "user:7"]', f'["a", "{token}"]', token)
    assert digests == [_ids.digest(text, "k") for text in texts]


def test_a_login_tokens_key_is_also_sought_under_the_token():
    digests = digests_of(caller(User(pk=7), Token(key="t")), presets.RECEIPT)
    texts = ("user:7", "credential:authtoken.token:t:user:7")
    assert digests == [_ids.digest(text, "k") for text in texts]


def test_digest_and_downstream_key(serve, settings):
    settings.SECRET_KEY = "none of this depends on it"
    serve(scope=scopes.shared("all"), view={"permission_classes": []})
    Caller().post(key=KEY.upper())
    record = Record.objects.get()
    assert (
        record.digest
        == as_uuid(f'["key", "shared:all", "{KEY}"]')
        == UUID("d35d98cf-aacb-4d5a-b82c-6ed0f419c866")
    )
    text = f'["downstream", "{record.digest}", "{record.fingerprint}", "payout"]'
    assert (
        record.downstream_key("payout")
        == str(as_uuid(text))
        == "ec3c7674-c2c6-422d-b951-8388217a3e03"
    )
