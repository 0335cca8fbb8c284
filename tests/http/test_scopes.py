from random import Random
from uuid import UUID

import pytest
from django.core.exceptions import ImproperlyConfigured
from rest_framework.authentication import BaseAuthentication
from rest_framework.authtoken.models import Token
from rest_framework.permissions import AllowAny, BasePermission

from django_idempotency import scopes
from django_idempotency._http.keys import is_placeholder
from django_idempotency.models import Record
from tests.app.models import Entry, PartnerKey
from tests.support.api import Caller, refusal, replayed


class Everyone(BasePermission):
    pass


@pytest.mark.parametrize("scope", [scopes.per_credential, scopes.per_user])
def test_a_new_login_token_is_the_same_caller(serve, alice, scope):
    serve(scope=scope)
    alice.post()
    alice.token.delete()
    token = type(alice.token).objects.create(user=alice.user)
    assert replayed(Caller(f"Token {token.key}").post())


def test_no_secret_is_stored(serve, alice):
    serve(scope=scopes.combine(scopes.per_credential, scopes.per_header("X-Api-Key")))
    alice.post(
        {"card": "4242-secret"}, path="/x/?token=query-secret", headers={"X-Api-Key": "secret"}
    )
    stored = str(Record.objects.values().get())
    assert alice.token.key not in stored
    assert "secret" not in stored
    assert Record.objects.get().actor == "alice"


def test_deleting_a_user_deletes_no_record(serve, alice):
    serve()
    alice.post()
    alice.user.delete()
    assert Record.objects.get().actor == "alice"


def test_a_header_scope(serve, alice, new_caller):
    handler = serve(scope=scopes.per_header("X-Tenant"))
    assert not replayed(alice.post(headers={"X-Tenant": "a"}))
    assert replayed(new_caller("bob").post(headers={"X-Tenant": "a"}))
    assert not replayed(alice.post(headers={"X-Tenant": "b"}))
    missing = alice.post()
    assert (refusal(missing), handler.runs) == ((400, "key_invalid"), 2)
    assert "X-Tenant" in missing.json()["detail"]
    assert alice.post(key=None).status_code == 201


def test_combined_scopes_cannot_run_into_each_other(serve, alice):
    serve(scope=scopes.combine(*(lambda request, n=n: request.headers[n] for n in "AB")))
    alice.post(headers={"A": "1:2", "B": "3"})
    assert not replayed(alice.post(headers={"A": "1", "B": "2:3"}))


def test_the_projects_scope_is_the_default(serve, alice, new_caller, settings):
    settings.IDEMPOTENCY_SCOPE = "tests.http.test_scopes.one_company"
    serve()
    alice.post()
    assert replayed(new_caller("bob").post())


one_company = scopes.shared("company")

NEEDING_A_USER = [
    scopes.per_credential,
    scopes.per_user,
    scopes.combine(scopes.shared("eu"), scopes.per_user),
    lambda request: f"eu/{scopes.per_user(request)}",
]


@pytest.mark.parametrize("scope", NEEDING_A_USER)
def test_anonymous_callers_need_a_uuid(serve, scope):
    serve(scope=scope, view={"permission_classes": [AllowAny]})
    guessable = Caller().post(key="order-1")
    assert refusal(guessable) == (400, "key_invalid")
    assert "Anonymous callers share" in guessable.json()["detail"]
    assert [replayed(Caller().post()) for _ in range(2)] == [False, True]


@pytest.mark.parametrize("scope", NEEDING_A_USER)
def test_anonymous_callers_behind_a_permission_are_a_configuration_error(serve, scope):
    handler = serve(scope=scope, view={"permission_classes": [Everyone]})
    with pytest.raises(ImproperlyConfigured, match=r"per_header.*shared"):
        Caller(raise_request_exception=True).post()
    assert handler.runs == 0


@pytest.mark.parametrize("value", [None, "", False, object()])
@pytest.mark.parametrize("combined", [False, True])
def test_an_empty_scope_is_never_a_shared_one(serve, new_caller, value, combined):
    def scope(request):
        return value

    handler = serve(scope=scopes.combine(scopes.per_user, scope) if combined else scope)
    with pytest.raises(ImproperlyConfigured, match="whose key this is"):
        new_caller("bob", raise_request_exception=True).post()
    assert handler.runs == 0


def authenticating_as(*users, credential=None):
    queue = list(users)

    class Authentication(BaseAuthentication):
        def authenticate(self, request):
            return queue.pop(0), credential

    return {"authentication_classes": [Authentication]}


def test_principals_of_different_kinds_with_one_id_are_apart(serve, alice):
    device = type("Device", (), {"pk": alice.user.pk, "is_authenticated": True})()
    serve(view=authenticating_as(alice.user, device, device))
    assert [replayed(Caller().post()) for _ in range(3)] == [False, False, True]


def test_a_principal_without_an_id_is_a_configuration_error(serve):
    serve(view=authenticating_as(type("Partner", (), {"is_authenticated": True})()))
    with pytest.raises(ImproperlyConfigured, match="no pk"):
        Caller(raise_request_exception=True).post()


def test_a_credential_without_a_user_is_not_anonymous(serve):
    view = authenticating_as(None, credential={"client": "a"})
    serve(view={**view, "permission_classes": [AllowAny]})
    with pytest.raises(ImproperlyConfigured, match="per_header"):
        Caller(raise_request_exception=True).post()


@pytest.mark.parametrize(
    ("user", "credential"),
    [(None, Entry()), (None, Token()), (None, PartnerKey()), (PartnerKey(), None)],
    ids=["no pk", "an empty pk", "a random pk", "a user with a random pk"],
)
def test_an_unsaved_row_that_names_nobody_is_a_configuration_error(serve, user, credential):
    view = authenticating_as(user, credential=credential)
    handler = serve(view={**view, "permission_classes": [Everyone]})
    with pytest.raises(ImproperlyConfigured, match="is not a saved row"):
        Caller(raise_request_exception=True).post()
    assert handler.runs == 0


def test_two_keys_of_one_application_are_apart(serve):
    class Authentication(BaseAuthentication):
        def authenticate(self, request):
            return None, PartnerKey.objects.get(pk=request.headers["Authorization"])

    serve(view={"authentication_classes": [Authentication], "permission_classes": [Everyone]})
    test, live = (Caller(str(PartnerKey.objects.create(application_id=1).pk)) for _ in range(2))
    assert [replayed(caller.post()) for caller in (test, live, live)] == [False, False, True]


@pytest.mark.parametrize(
    "key",
    [
        "00000000-0000-0000-0000-000000000000",
        "00000000-0000-4000-8000-000000000001",
        "FFFFFFFF-FFFF-FFFF-FFFF-FFFFFFFFFFFF",
        "11111111-2222-3333-4444-555555555555",
        "3fa85f64-5717-4562-b3fc-2c963f66afa6",
        "3FA85F64-5717-4562-B3FC-2C963F66AFA7",
        "123e4567-e89b-12d3-a456-426614174000",
        "12345678-1234-1234-1234-123456789abc",
    ],
)
def test_a_placeholder_uuid_is_refused_from_a_guest_only(mode, serve, alice, key):
    handler = serve(view={"permission_classes": [AllowAny]})
    response = Caller().post(key=key)
    assert (refusal(response), handler.runs) == ((400, "key_invalid"), 0)
    assert "placeholder" in response.json()["detail"]
    assert alice.post(key=key).status_code == 201


@pytest.mark.any_database
def test_random_uuids_are_no_placeholders():
    dice = Random(1)
    keys = (str(UUID(int=dice.getrandbits(128), version=4)) for _ in range(20_000))
    assert not any(map(is_placeholder, keys))
