"""`protect` over code that is not ours: djoser's routes, beside an unprotected copy of them."""

import pytest
from django.contrib.auth.models import User
from django.core import checks, mail
from django.urls import include, path
from rest_framework.authtoken.models import Token

from django_idempotency import presets, protect
from django_idempotency.models import Record
from tests.support.api import Caller, replayed

pytestmark = pytest.mark.any_database

ANN = {"username": "ann", "password": "first-of-two"}


@pytest.fixture(autouse=True)
def djoser(route, settings, policy):
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "djoser"]
    settings.DJOSER = {"PASSWORD_RESET_CONFIRM_URL": "reset/{uid}/{token}"}
    patterns = [path("", include(f"djoser.urls{part}")) for part in ("", ".authtoken", ".jwt")]

    def install(policy=policy, exclude=("login", "jwt-*")):
        protected = protect(patterns, policy, exclude=exclude)
        route([path("plain/", include(patterns)), path("protected/", include(protected))])

    install()
    return install


def a_life(prefix):
    """What a client without keys sees, from signing up to deleting its account."""
    seen, caller = [], Caller()

    def send(method, url, **body):
        response = caller.send(method, f"/{prefix}/{url}", body, key=None)
        data = dict(response.data or {})
        headers = {k: v for k, v in response.items() if k not in ("X-Request-Id", "Content-Length")}
        steady = {
            k: v for k, v in data.items() if k not in ("id", "auth_token", "access", "refresh")
        }
        seen.append((response.status_code, headers, list(data), steady, len(mail.outbox)))
        return data

    def log_in(**credentials):
        caller.headers = {}
        token = send("POST", "token/login/", **credentials)["auth_token"]
        caller.headers = {"Authorization": f"Token {token}"}

    mail.outbox.clear()
    send("POST", "users/", **ANN, email="ann@example.com")
    send("POST", "users/", **ANN)
    send("POST", "token/login/", username="ann", password="wrong")
    send("POST", "jwt/refresh/", refresh=send("POST", "jwt/create/", **ANN)["refresh"])
    send("POST", "users/reset_password/", email="ann@example.com")
    send("PATCH", "users/me/", email="a@example.com")
    log_in(**ANN)
    send("GET", "users/me/")
    send("OPTIONS", "users/")
    send("PATCH", "users/me/", email="a@example.com")
    send("PUT", "users/me/", email="not an address")
    send("POST", "users/me/")
    send("PATCH", "users/0/", email="b@example.com")
    send("POST", "users/set_password/", current_password="wrong", new_password="second")
    send("POST", "users/set_password/", current_password=ANN["password"], new_password="second")
    send("POST", "token/logout/")
    send("POST", "token/logout/")
    log_in(username="ann", password="second")
    send("DELETE", "users/me/", current_password="second")
    assert not User.objects.exists()
    return seen


def test_nothing_changes_for_a_client_without_keys(mode, atomic_requests):
    plain = a_life("plain")
    assert a_life("protected") == plain
    assert {status for status, *_ in plain} == {200, 201, 204, 400, 401, 404, 405}
    assert not Record.objects.exists()
    assert checks.run_checks(tags=["django_idempotency"]) == []


@pytest.mark.parametrize("url", ["/protected/token/login/", "/protected/jwt/create/"])
def test_excluded_logins_are_left_alone_even_if_keys_are_required(url, djoser):
    djoser(presets.RECEIPT)
    User.objects.create_user(**ANN)
    first = Caller().post(ANN, path=url)
    Token.objects.all().delete()
    second = Caller().post(ANN, path=url)
    keyless = Caller().post(ANN, path=url, key=None)
    assert {first.status_code, second.status_code, keyless.status_code} == {200}
    assert first.json() != second.json()
    assert not Record.objects.exists()


def test_logins_that_are_not_excluded_fail_the_checks(djoser):
    djoser(exclude=())
    errors = checks.run_checks(tags=["django_idempotency"])
    assert {error.obj.rpartition(".")[2] for error in errors if error.id.endswith("E031")} == {
        *("TokenCreateView", "TokenObtainPairView", "TokenRefreshView", "TokenVerifyView")
    }


def test_a_guests_key_is_refused():
    response = Caller().post(ANN, path="/protected/users/")
    assert "Exclude the route" in str(response.exc_info[1])
    assert not User.objects.exists()


def test_a_retried_change_of_password_succeeds_again(mode):
    caller = Caller(f"Token {Token.objects.create(user=User.objects.create_user(**ANN)).key}")
    body = {"current_password": ANN["password"], "new_password": "second"}
    first, retry = (caller.post(body, path="/protected/users/set_password/") for _ in range(2))
    assert (first.status_code, retry.status_code, replayed(retry)) == (204, 204, True)
    assert caller.post(body, path="/plain/users/set_password/").status_code == 400
