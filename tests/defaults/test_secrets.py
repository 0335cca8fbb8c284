"""A reader of the tables learns no secret from them."""

from urllib.parse import urlencode

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart
from django.utils.decorators import method_decorator
from django.utils.module_loading import import_string
from django.views import View
from django.views.decorators.debug import sensitive_post_parameters
from rest_framework.response import Response
from rest_framework.views import APIView

from django_idempotency import current, exceptions, idempotent, once, reconciliation
from django_idempotency.models import Record
from tests import urls
from tests.support.api import Caller, refusal, replayed
from tests.support.checkout import fail, operation
from tests.support.encryption import NEW_KEY, OLD_KEY, SECRET, stored

FORM = "application/x-www-form-urlencoded"


def tell_downstream_key(request):
    return Response([request.idempotency.downstream_key("bank")])


def traces(send):
    """What a reader could test a guess against: the fingerprint and the downstream key."""
    send()
    record = Record.objects.get()
    found = record.fingerprint, record.downstream_key("bank")
    Record.objects.all().delete()
    return found


def is_hidden(send):
    """Whether they are the same for two values, which a retry still tells apart."""
    same = traces(lambda: send("123456")) == traces(lambda: send("654321"))
    send("123456")
    assert (replayed(send("123456")), refusal(send("654321"))) == (True, (409, "conflict"))
    Record.objects.all().delete()
    return same


def test_a_pin_leaves_no_trace(adapter, mode, serve, alice):
    serve(tell_downstream_key)
    assert is_hidden(lambda value: alice.post({"amount": 10, "pin": value}))
    assert alice.post({"pin": 1}).json() == [Record.objects.get().downstream_key("bank")]


@pytest.mark.parametrize("mode", ["resumable"])
def test_a_pin_leaves_no_trace_in_a_step_that_it_is_passed_to(mode, serve, alice):
    def verify(request, pin=None):
        current().step("verify", lambda digits: None, pin or request.data["pin"], mode="receipt")
        fail()

    handler, hashes = serve(verify), set()
    for pin in ("123456", "654321"):
        Record.objects.all().delete()
        alice.post({"pin": pin})
        hashes.add(Record.objects.get(step_name="verify").fingerprint)
    assert len(hashes) == 1
    assert isinstance(alice.post({"pin": pin}).exc_info[1], TimeoutError)
    handler.act = lambda request: verify(request, "000000")
    assert refusal(alice.post({"pin": pin})) == (503, "indeterminate")


@pytest.mark.any_database
def test_which_names_are_secret(serve, alice):
    serve()
    secret = "password new_password1 PIN cardCVV cvc2 novasenha otp-code clientsecret newpin totp"
    other = "amount shipping passenger spin secretary hotpot pinned"
    names = [*secret.split(), *other.split()]
    hidden = [name for name in names if is_hidden(lambda value, n=name: alice.post({n: value}))]
    assert hidden == secret.split()


@pytest.mark.any_database
@pytest.mark.parametrize(
    "shape",
    [
        lambda pin: {"body": {"items": [{"card": {"cvv": int(pin)}}]}},
        lambda pin: {"body": {"secret": {"digits": ["]", pin]}}},
        lambda pin: {"body": f'{{"p\\u0069n": 1, "pin": {pin}.0}}'},
        lambda pin: {"body": urlencode({"card[cvv]": pin}), "content_type": FORM},
        lambda pin: {
            "body": encode_multipart(BOUNDARY, {"pin": pin}),
            "content_type": MULTIPART_CONTENT,
        },
        lambda pin: {"path": f"/x/?otp={pin}"},
    ],
    ids=["nested", "object", "repeated", "form", "multipart", "query"],
)
def test_wherever_the_field_is(serve, alice, shape):
    serve()
    assert is_hidden(lambda value: alice.post(**shape(value)))


@pytest.mark.any_database
def test_what_follows_a_secret_still_counts(serve, alice):
    serve()
    assert not is_hidden(lambda value: alice.post({"pin": {"a": '"}'}, "total": value}))
    assert not is_hidden(lambda value: alice.post({"note": f'"pin":{value}'}))


@pytest.mark.any_database
def test_a_fingerprint_of_the_projects_own(serve, alice):
    serve(fingerprint=lambda request: request.data)
    assert is_hidden(lambda value: alice.post({"pin": value}))


def page(*args):
    return HttpResponse()


def class_view(base, name):
    def make(sensitive):
        cls = type("V", (base,), {"post": page, "permission_classes": []})
        return idempotent(method_decorator(sensitive, name)(cls))

    return make


@pytest.mark.any_database
@pytest.mark.parametrize("names", [["code"], []], ids=["named", "all"])
@pytest.mark.parametrize(
    "make",
    [
        lambda sensitive: sensitive(idempotent(page)),
        lambda sensitive: idempotent(sensitive(page)),
        class_view(View, "dispatch"),
        class_view(View, "post"),
        class_view(APIView, "dispatch"),
    ],
)
def test_sensitive_post_parameters(mount, make, names):
    mount(make(sensitive_post_parameters(*names)))
    assert is_hidden(lambda value: Caller().post(f"code={value}", content_type=FORM))


def test_a_functions_argument(mode):
    @once("unlock", key=lambda card, pin: card, mode=mode)
    def unlock(card, pin):
        return current().downstream_key("bank")

    assert traces(lambda: unlock(1, "1234")) == traces(lambda: unlock(1, "4321"))
    assert unlock(1, "1234") == unlock(1, pin="1234")
    with pytest.raises(exceptions.Conflict):
        unlock(1, "4321")


@pytest.mark.any_database
def test_secrets_are_compared_for_as_long_as_the_secret_key_is_known(serve, alice, settings):
    serve()
    alice.post({"pin": 1})
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "new", [settings.SECRET_KEY]
    assert (replayed(alice.post({"pin": 1})), alice.post({"pin": 2}).status_code) == (True, 409)
    settings.SECRET_KEY_FALLBACKS = []
    assert replayed(alice.post({"pin": 1}))
    assert alice.post({"pin": 1, "amount": 2}).status_code == 409


def test_a_fingerprint_is_encrypted_from_the_claim_on(mode, serve, alice, settings):
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [OLD_KEY]
    serve(lambda request: Response([Record.objects.get().fingerprint[:7]]))
    assert alice.post().json() == ["sealed:"]


@pytest.mark.any_database
@pytest.mark.parametrize("value", [[], (), "", None])
def test_an_empty_list_of_encryption_keys_is_an_error(serve, alice, settings, value):
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = value
    handler = serve()
    assert isinstance(alice.post().exc_info[1], ImproperlyConfigured)
    assert [each.id[-4:] for each in checks.run_checks(tags=["django_idempotency"])] == ["E023"]
    assert handler.runs == 0


@pytest.mark.any_database
@pytest.mark.parametrize(
    "name",
    [
        "rest_framework.authtoken.views.ObtainAuthToken",
        "knox.views.LoginView",
        "rest_framework_simplejwt.views.TokenObtainPairView",
        "rest_framework_simplejwt.views.TokenRefreshView",
        "oauth2_provider.views.TokenView",
    ],
)
def test_a_login_whose_response_would_be_stored_fails_a_check(mount, name):
    def errors(**fields):
        urls.urlpatterns.clear()
        mount(idempotent(**fields)(type("Login", (import_string(name),), {})))
        return [each.id[-4:] for each in checks.run_checks(tags=["django_idempotency"])]

    assert (errors(), errors(store_response=False)) == (["E031"], [])


def test_a_user_erases_herself(mode, atomic_requests, serve, alice):
    def leave(request):
        if mode == "resumable":
            request.idempotency.step("export", lambda: SECRET, mode="receipt")
        result = reconciliation.erase_user(request.user, note="Asked.")
        return Response({"token": SECRET, "unresolved": result.unresolved})

    serve(leave)
    assert alice.post().json()["unresolved"] == 0
    assert [each for each in ("alice", SECRET, "user:") if each in stored()] == []
    assert refusal(alice.post()) == (410, "response_gone")


def test_a_deleted_user_is_erased_by_primary_key(serve, alice):
    serve()
    alice.post()
    pk = alice.user.pk
    alice.user.delete()
    with pytest.raises(ValueError, match="primary key"):
        reconciliation.erase_user(alice.user, note="Asked.")
    assert reconciliation.erase_user(str(pk), note="Asked.").erased == 1
    assert "alice" not in stored()


@pytest.mark.parametrize("how", ["retry", "resume", "complete"])
@pytest.mark.parametrize("mode", ["resumable"])
def test_a_response_that_is_not_stored_stays_out_of_the_steps_too(mode, serve, alice, how):
    def issue(request):
        token = request.idempotency.step("issue", lambda: SECRET, mode="receipt")
        return fail() if handler.runs == 1 else Response([token])

    handler = serve(issue, store_response=False)
    alice.post()
    if how == "retry":
        assert alice.post().json() == [SECRET]
    elif how == "resume":
        reconciliation.resume(
            operation(), lambda results: results, reached=["issue"], status=201, note="Done."
        )
    else:
        reconciliation.complete(operation(), status=201, body=["by hand"], note="Done.")
    assert SECRET not in stored()


@pytest.mark.parametrize("whole_user", [False, True])
def test_a_record_that_is_erased_without_its_key_is_gone(mode, serve, alice, settings, whole_user):
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [OLD_KEY]
    serve()
    alice.post()
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [NEW_KEY]
    if whole_user:
        reconciliation.erase_user(alice.user, note="Asked.")
    else:
        reconciliation.erase_response(Record.objects.get(), note="Asked.")
    assert refusal(alice.post()) == (410, "response_gone")
