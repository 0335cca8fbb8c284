"""Real clients, each retrying by its own logic after the first response is dropped."""

import json
import subprocess

import pytest
import requests
import stripe
from requests.adapters import HTTPAdapter
from rest_framework.authentication import TokenAuthentication
from urllib3 import Retry

from django_idempotency import presets
from tests.app.models import Entry
from tests.support.api import KEY, write_then
from tests.support.live import live_server

pytestmark = pytest.mark.any_database


@pytest.fixture
def attempts():
    return []


@pytest.fixture
def url(attempts):
    def dropping_the_first_response(application):
        def serve(environ, start_response):
            attempts.append(environ.get("HTTP_IDEMPOTENCY_KEY"))
            if len(attempts) > 1:
                return application(environ, start_response)
            application(environ, lambda *args: None).close()
            raise ConnectionAbortedError

        return serve

    with live_server(dropping_the_first_response) as address:
        yield address


@pytest.fixture
def stripe_post(url, alice, monkeypatch):
    monkeypatch.setattr(stripe, "enable_telemetry", False)
    # Any address left out would be Stripe's own.
    addresses = dict.fromkeys(("api", "connect", "files", "meter_events"), url)
    client = stripe.StripeClient(alice.token.key, base_addresses=addresses, max_network_retries=2)
    return lambda **params: client.raw_request("post", "/x/v1/charges", **params)


BEARER = {"authentication_classes": [type("Bearer", (TokenAuthentication,), {"keyword": "Bearer"})]}


def test_stripe_python(serve, stripe_post, attempts):
    serve(policy=presets.STRIPE, view=BEARER)
    response = stripe_post(amount=10, metadata={"order": "7"})
    assert response.data == {"id": Entry.objects.get().pk}
    assert response.headers["Idempotent-Replayed"] == "true"
    assert attempts == [attempts[0]] * 2
    with pytest.raises(stripe.IdempotencyError):
        stripe_post(amount=99, idempotency_key=attempts[0])
    assert len(attempts) == 3


def test_stripe_python_stops_at_an_indeterminate_key(serve, stripe_post, attempts):
    handler = serve(write_then(TimeoutError()), presets.STRIPE, view=BEARER)
    with pytest.raises(stripe.APIError, match="outcome is unknown"):
        stripe_post(amount=10)
    assert (len(attempts), handler.runs) == (2, 1)


def test_requests_with_urllib3_retry(mode, serve, url, alice, attempts):
    serve()
    with requests.Session() as session:
        session.mount(url, HTTPAdapter(max_retries=Retry(total=3, allowed_methods={"POST"})))
        headers = {**alice.headers, "Idempotency-Key": KEY}
        response = session.post(f"{url}/x/", json={"amount": 10}, headers=headers, timeout=30)
    assert response.json()["id"] == Entry.objects.get().pk
    assert (response.headers["Idempotent-Replay"], attempts) == ("true", [KEY, KEY])


@pytest.fixture
def curl(program, url, alice):
    def post(data):
        command = [program("curl"), "-sS", "--fail-with-body", "--retry", "3", "--retry-all-errors"]
        for name, value in {**alice.headers, "Idempotency-Key": KEY}.items():
            command += ["-H", f"{name}: {value}"]
        command += ["-H", "Content-Type: application/json", "--data-binary", data, f"{url}/x/"]
        return json.loads(subprocess.check_output(command, timeout=60))

    return post


@pytest.mark.slow
def test_curl_retry(serve, curl, attempts):
    serve(policy=presets.RECEIPT)
    assert curl('{"amount": 10}')["id"] == Entry.objects.get().pk
    assert attempts == [KEY, KEY]


@pytest.mark.slow
def test_python_javascript_and_a_file_write_one_request(serve, curl, program, tmp_path):
    body = {"name": "João / 🧾", "amount": 10.5, "lines": [{"sku": 7, "note": None}]}
    literal = "{lines: [{note: null, sku: 7}], amount: 10.50, name: 'João / 🧾'}"
    script = f"console.log(JSON.stringify({literal}))"
    indented = json.dumps(body, indent=2, ensure_ascii=False, sort_keys=True) + "\n"
    (tmp_path / "body.json").write_text(indented, encoding="utf-8", newline="\r\n")
    from_javascript = subprocess.check_output([program("node"), "-e", script], encoding="utf-8")
    handler = serve(policy=presets.RECEIPT)
    answers = [curl(data) for data in (json.dumps(body), from_javascript, f"@{tmp_path}/body.json")]
    assert (answers, handler.runs) == ([answers[0]] * 3, 1)
