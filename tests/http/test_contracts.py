"""Every cell of the table in docs/contracts.md."""

import re
from dataclasses import dataclass, field
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from rest_framework.response import Response

from django_idempotency import Dialect, presets, reconciliation, scopes
from django_idempotency._engine import duplicates
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import KEY, OTHER_KEY, Caller, create, let_time_pass, write_then
from tests.support.concurrency import held_in_handler

JSON, PROBLEM = "application/json", "application/problem+json"
TEXT = type("AnyText", (), {"__eq__": lambda self, other: isinstance(other, str) and other})()


def ligga_body(status, code):
    original = {"original_request_id": "first"} if code == "indeterminate" else {}
    return {"detail": TEXT, "code": f"idempotency_{code}", "request_id": TEXT, **original}


def liqi_body(status, code):
    phrases = {400: "Bad Request", 409: "Conflict", 410: "Gone", 503: "Service Unavailable"}
    return {"statusCode": status, "message": TEXT, "error": phrases[status]}


def mucanda_body(status, code):
    codes = {"conflict": "IDEMPOTENCIA_CONFLITO", "key_invalid": "IDEMPOTENCIA_CHAVE_INVALIDA"}
    codigo = codes.get(code, TEXT)
    return {"title": TEXT, "status": status, "detail": TEXT, "codigo": codigo, "traceId": TEXT}


def ietf_body(status, code):
    code = f"idempotency_{code}"
    return {"type": "about:blank", "title": TEXT, "detail": TEXT, "status": status, "code": code}


def stripe_body(status, code):
    kind, code = {
        "conflict": ("idempotency_error", TEXT),
        "in_progress": ("invalid_request_error", "idempotency_key_in_use"),
        "indeterminate": ("api_error", TEXT),
    }.get(code, ("invalid_request_error", TEXT))
    return {"error": {"type": kind, "code": code, "message": TEXT}}


@dataclass
class Contract:
    preset: str
    mode: str = "reservation"
    key_header: str = "Idempotency-Key"
    methods: str = "POST PUT PATCH DELETE"
    required: bool = False
    good_keys: tuple = ("k", "~ !" + "k" * 252)
    bad_keys: tuple = ("", "k" * 256, "é")
    hours: int | None = 24
    replay_header: str = "Idempotent-Replay"
    body: object = ligga_body
    content_type: str = JSON
    statuses: dict = field(default_factory=dict)

    def assert_refusal(self, response, code, usual_status):
        status = self.statuses.get(code, usual_status)
        assert (response.status_code, response["Content-Type"]) == (status, self.content_type)
        assert response.json() == self.body(status, code)
        assert response.get("Retry-After") == ("2" if code == "in_progress" else None)
        if self.preset == "STRIPE":
            assert response["Stripe-Should-Retry"] == ("true" if code == "in_progress" else "false")


CONTRACTS = [
    Contract("RESERVATION"),
    Contract(
        "RECEIPT",
        mode="receipt",
        required=True,
        good_keys=(KEY.upper(), "01a12f69-98f8-7688-85b9-8d829c101c8b", "0" * 8 + OTHER_KEY[8:]),
        bad_keys=("", "order-1", KEY.replace("-", ""), KEY + "0"),
        hours=None,
    ),
    Contract(
        "LIQI",
        key_header="X-Idempotency-Key",
        methods="POST PUT PATCH",
        good_keys=("batch-2026-02-20-001", "order-BTC/BRL-buy-0.5:1_a", "k" * 64),
        bad_keys=("", "k" * 65, "a b"),
        replay_header="X-Idempotent-Replayed",
        body=liqi_body,
    ),
    Contract(
        "MUCANDA",
        mode="receipt",
        methods="POST PATCH",
        good_keys=("k", "A_b-9", "k" * 100),
        bad_keys=("", "k" * 101, "a.b"),
        hours=72,
        replay_header="Idempotency-Replayed",
        body=mucanda_body,
        content_type=PROBLEM,
    ),
    Contract(
        "IETF",
        methods="POST PATCH",
        good_keys=("bare", '"quoted"', '"' + "k" * 255 + '"'),
        bad_keys=("", '""', '"open', '"a" "b"', r'"bad\escape"'),
        replay_header="Idempotent-Replayed",
        body=ietf_body,
        content_type=PROBLEM,
        statuses={"conflict": 422, "in_progress": 409},
    ),
    Contract(
        "STRIPE",
        methods="POST",
        replay_header="Idempotent-Replayed",
        body=stripe_body,
        statuses={"conflict": 400, "in_progress": 409, "indeterminate": 500},
    ),
]


@pytest.fixture(params=CONTRACTS, ids=lambda contract: contract.preset)
def contract(request):
    return request.param


@pytest.fixture
def policy(contract, settings):
    if contract.preset == "MUCANDA":
        settings.IDEMPOTENCY_SCOPE = scopes.shared("one company")
    return getattr(presets, contract.preset)


@pytest.fixture
def client(contract, new_caller):
    return new_caller("alice", key_header=contract.key_header)


def test_mode_and_replay(contract, serve, client):
    serve()
    first, second = client.post(), client.post()
    assert (first.get(contract.replay_header), second[contract.replay_header]) == (None, "true")
    assert second.content == first.content
    record = Record.objects.get()
    assert record.mode == contract.mode
    meta = {"meta": {"command_id": str(record.command_id)}} if contract.preset == "RECEIPT" else {}
    assert first.json() == {"id": Entry.objects.get().pk, **meta}
    assert second.get("Command-Id") == (
        str(record.command_id) if record.mode == "receipt" else None
    )


def test_methods(contract, serve, client):
    serve()
    for number, method in enumerate(("GET", "POST", "PUT", "PATCH", "DELETE")):
        client.send(method, "/x/", key=f"{KEY[:-1]}{number}")
    assert set(Record.objects.values_list("method", flat=True)) == set(contract.methods.split())


def test_a_missing_key(contract, serve, client):
    serve()
    assert client.post(key=None).status_code == (400 if contract.required else 201)
    serve(required=True)
    contract.assert_refusal(client.post(key=None), "key_required", 400)


def test_key_format(contract, serve, client):
    serve()
    for key in contract.good_keys:
        assert client.post(key=key).status_code == 201
    for key in contract.bad_keys:
        contract.assert_refusal(client.post(key=key), "key_invalid", 400)
    assert Record.objects.count() == Entry.objects.count() == len(contract.good_keys)


def test_scope(contract, serve, client, new_caller):
    serve()
    client.post()
    colleague = new_caller("bob", key_header=contract.key_header)
    assert (contract.replay_header in colleague.post()) == (contract.preset == "MUCANDA")


def test_retention(contract, serve, client):
    handler = serve()
    client.post()
    let_time_pass(hours=contract.hours or 100_000, minutes=-1)
    assert contract.replay_header in client.post()
    let_time_pass(minutes=2)
    client.post()
    assert handler.runs == (2 if contract.hours else 1)


@pytest.mark.parametrize("status", [422, 502])
def test_a_handlers_error(contract, serve, client, status):
    act = write_then(lambda request: Response({"own": 1}, status=status))
    choice = {"commit_client_errors": False} if contract.preset == "RECEIPT" else {}
    handler = serve(act, **choice)
    first = client.post(headers={"X-Request-Id": "first"})
    assert (first.status_code, first.json()) == (status, {"own": 1})
    handler.act = create
    retry = client.post()
    if contract.mode == "receipt":
        assert (retry.status_code, Entry.objects.count()) == (201, 1)
    elif status < 500:
        assert (retry.status_code, retry[contract.replay_header]) == (status, "true")
    else:
        contract.assert_refusal(retry, "indeterminate", 503)


def test_a_simultaneous_duplicate(contract, policy, serve, client, monkeypatch, request):
    if contract.mode == "receipt":
        request.getfixturevalue("row_locks")
    waits = []
    monkeypatch.setattr(duplicates.time, "sleep", waits.append)
    assert policy.wait == timedelta(seconds=30 if contract.preset == "MUCANDA" else 0)
    with held_in_handler(serve(wait=min(policy.wait, timedelta(seconds=0.2))), client.post):
        contract.assert_refusal(client.post(), "in_progress", 503)
    assert contract.preset == "MUCANDA" or not waits


def test_another_request_and_a_gone_response(contract, serve, client):
    serve()
    client.post()
    contract.assert_refusal(client.post({"amount": 99}), "conflict", 409)
    reconciliation.erase_response(Record.objects.get(), note="asked")
    contract.assert_refusal(client.post(), "response_gone", 410)


def test_only_the_default_dialect_goes_through_the_exception_handler(contract, serve, client):
    serve(view={"get_exception_handler": lambda self: lambda *args: Response(status=418)})
    assert client.post(key="").status_code == (418 if contract.body is ligga_body else 400)


def only(preset):
    chosen = [contract for contract in CONTRACTS if contract.preset == preset]
    return pytest.mark.parametrize("contract", chosen, indirect=True, ids=[preset])


@only("IETF")
def test_a_quoted_key_is_the_bare_key(serve, client):
    serve()
    client.post(key=r'say "hi" \o/')
    assert "Idempotent-Replayed" in client.post(key=r'"say \"hi\" \\o/"')


@only("STRIPE")
def test_stripes_request_ids(serve, client):
    serve()
    first, second = client.post(), client.post()
    assert first["Request-Id"] == first["Original-Request"] == second["Original-Request"]
    assert second["Request-Id"] != first["Request-Id"]
    assert client.post(key=None)["Request-Id"]


@only("MUCANDA")
@pytest.mark.parametrize(
    ("incoming", "echoed"),
    [
        ("00-11ee5d18dce4b8aff91edd67d70cbeb9-57c4c9774844f370-01", True),
        ("00-00000000000000000000000000000000-57c4c9774844f370-01", False),
        ("<script>", False),
        ("", False),
    ],
)
def test_mucandas_trace_id(serve, client, incoming, echoed):
    serve()
    trace = client.post(key="", headers={"traceparent": incoming}).json()["traceId"]
    assert re.fullmatch("00-[0-9a-f]{32}-[0-9a-f]{16}-0[01]", trace)
    assert (trace == incoming) == echoed


@only("MUCANDA")
@pytest.mark.parametrize("use_i18n", [True, False])
def test_mucanda_always_speaks_portuguese(serve, client, settings, use_i18n):
    settings.USE_I18N = use_i18n
    serve()
    detail = client.post(key="", headers={"Accept-Language": "en"}).json()["detail"]
    assert detail.startswith("A chave de idempotência deve ser um texto de 1 a 100 letras")


@only("MUCANDA")
def test_mucanda_has_no_scope_of_its_own(serve, new_caller, settings):
    del settings.IDEMPOTENCY_SCOPE
    serve()
    with pytest.raises(ImproperlyConfigured, match="IDEMPOTENCY_SCOPE"):
        new_caller("bob", raise_request_exception=True).post()


@only("RECEIPT")
def test_webhooks(serve):
    webhook = presets.WEBHOOK.replace(key_from=lambda request: request.data.get("id"))
    assert (webhook.mode, webhook.methods) == ("receipt", {"POST"})
    assert (webhook.retention, webhook.wait) == (timedelta(days=30), timedelta(seconds=10))
    handler = serve(policy=webhook, view={"permission_classes": []}, scope=scopes.per_endpoint)
    sender = Caller()
    first = sender.post({"id": "evt_1", "attempt": 1}, key=None)
    again = sender.post({"id": "evt_1", "attempt": 2}, key=None, path="/x/?attempt=2")
    assert first.json() == again.json() == {"id": Entry.objects.get().pk}
    assert sender.post({"attempt": 1}).status_code == 400
    sender.post({"id": "evt_1"}, path="/x/another-sender")
    sender.post({"id": "evt_1"}, headers={"Host": "localhost"})
    assert handler.runs == 3


@only("STRIPE")
def test_stripe_echoes_the_key_as_it_was_sent(serve, client):
    serve()
    key = KEY.upper()
    responses = [client.post(key=key), client.post(key=key), client.post({"amount": 9}, key=key)]
    assert [each["Idempotency-Key"] for each in responses] == [key] * 3
    assert client.post(key=KEY)["Idempotency-Key"] == KEY
    assert not any("Idempotency-Key" in client.post(key=key) for key in (None, "k" * 256))


@only("STRIPE")
def test_connected_accounts_have_their_own_keys(serve, client):
    serve()
    accounts = [{}, {"Stripe-Account": "acct_1"}, {"Stripe-Account": "acct_2"}] * 2
    replays = ["Idempotent-Replayed" in client.post(headers=account) for account in accounts]
    assert replays == [False] * 3 + [True] * 3


def test_only_stripe_echoes_the_key(contract, serve, client):
    serve()
    assert (contract.key_header in client.post()) == (contract.preset == "STRIPE")


@only("RECEIPT")
@pytest.mark.parametrize("loss", ["erased", "too large"])
@pytest.mark.parametrize(
    "fields",
    [
        {"key_from": lambda request: KEY},
        {"dialect": Dialect(key_header="Idempotency-Key")},
        {"key_from": lambda request: KEY, "mode": "reservation"},
    ],
)
def test_a_webhook_is_acknowledged_though_its_response_is_gone(
    serve, client, settings, loss, fields
):
    if loss == "too large":
        settings.IDEMPOTENCY_MAX_RESPONSE_BYTES = 1
    handler = serve(policy=presets.WEBHOOK.replace(scope=scopes.shared("bank")), **fields)
    first = client.post()
    if loss == "erased":
        reconciliation.erase_response(Record.objects.get(), note="asked")
    again = client.post()
    assert (again.status_code, again.content, again["Idempotent-Replay"]) == (201, b"", "true")
    assert (again.get("Content-Type"), again.get("Command-Id")) == (None, first.get("Command-Id"))
    assert handler.runs == 1
