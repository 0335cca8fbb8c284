"""A small project that each release and today's code can run, so it uses public names only.

The stored rows hash its paths, bodies, callers and arguments, so those may not change.
"""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID, uuid4

from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.http import HttpResponseRedirect
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client, override_settings
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart
from django.urls import path
from rest_framework.authtoken.models import Token
from rest_framework.decorators import api_view, permission_classes
from rest_framework.permissions import AllowAny
from rest_framework.response import Response

import django_idempotency
from django_idempotency import idempotent, maintenance, models, presets, scopes, signals
from django_idempotency.models import CommandReceipt, Reservation

TOKEN = "a11ce" * 8
ENCRYPTION_KEY = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="
STEPS = {"order": "receipt", "charge": "resumable", "mail": "reservation"}
MONTH = timedelta(days=30)
LEASE = timedelta(minutes=5)  # Outlasts the tests, so that a running operation stays so.
PAGE = '<!doctype html>\r\n<p>{{ id }}: {{ payee }}</p><script nonce="{{ nonce }}"></script>\n'
HAS_QUEUE = hasattr(models, "QueuedCall")  # Since 2.0.

# What a typed function gets after its key: each type that JSON lacks, and a secret.
ARGUMENTS = {
    "amount": Decimal("10.00"),
    "account": UUID("5d2c1f0e-7b3a-4c69-8e41-0a9b8c7d6e5f"),
    "due": datetime(2030, 1, 2, 9, 30, tzinfo=timezone(timedelta(hours=-3))),
    "instalments": (1, date(2030, 2, 2)),
    "details": {"payee": "João", "$type": "gift"},
    "pin": "1234",
}
# How the arguments of each call differ from those.
CALLS = {
    "plain": {},
    "other_secret": {"pin": "4321"},
    "respelt": {"amount": Decimal("10"), "due": datetime(2030, 1, 2, 12, 30, tzinfo=UTC)},
}


@dataclass
class Attempt:
    """One request or call: what it is to do, and what became of it."""

    fault_in: str = "handler"  # Or a step's name.
    fault: object = None
    outcome: str = "error"  # Or "ran", "replayed", or a refusal such as "in_progress".
    answer: dict | None = None
    downstream_key: str | None = None  # None if the handler did not run.
    steps_run: list = field(default_factory=list)
    step_results: dict = field(default_factory=dict)
    step_keys: dict = field(default_factory=dict)  # What `downstream_key()` gave each typed step.
    step_changes: dict = field(default_factory=dict)  # How typed steps' arguments are to differ.
    arguments: dict | None = None  # What a typed function got.

    def reach(self, place):
        if self.fault and place == self.fault_in:
            self.fault(self)


_attempts = [Attempt()]  # The first is for steps that are taken outside `send`.
_queued_attempts = defaultdict(Attempt)  # By key, since one `run_due` runs many calls.


def result_of(step):
    return {"step": step, "payee": "João", "total": Decimal("10.50")}


def take_step(name, *, typed=False):
    """A typed step has arguments, and takes a downstream key without naming it."""
    context = django_idempotency.current()

    def run():
        _attempts[-1].steps_run.append(name)
        _attempts[-1].reach(name)
        return result_of(name)

    def run_typed(amount, account, due, instalments, details, pin):
        _attempts[-1].step_keys[name] = django_idempotency.current().downstream_key()
        return run()

    if not typed:
        return context.step(name, run, mode=STEPS[name])
    arguments = ARGUMENTS | _attempts[-1].step_changes
    return context.step(name, run_typed, *arguments.values(), mode=STEPS[name])


def work(context, *, in_steps=False, typed=False):
    attempt = _attempts[-1]
    attempt.outcome, attempt.downstream_key = "ran", context.downstream_key("provider")
    context.note(reference="pay_77")
    for name in STEPS if in_steps else ():
        attempt.step_results[name] = take_step(name, typed=typed)
    attempt.reach("handler")
    return {"id": uuid4().hex[:6], "payee": "João"}


def view(policy, *, for_guests=False, typed=False):
    def pay(request):
        payment = work(request.idempotency, in_steps=policy.mode == "resumable", typed=typed)
        return Response(payment, 201, headers={"Location": f"/{payment['id']}/"})

    handler = permission_classes([AllowAny])(pay) if for_guests else pay
    return idempotent(policy)(api_view(["POST"])(handler))


def form(request):
    return HttpResponseRedirect(f"/{work(request.idempotency)['id']}/")


def page(request):
    request.csp_nonce = request.headers.get("X-Nonce")  # As django-csp's middleware sets it.
    policy = presets.RECEIPT.replace(scope=scopes.shared("shop"))
    return idempotent(policy)(render_page)(request)


def render_page(request):
    context = work(request.idempotency) | {"nonce": request.csp_nonce}
    return TemplateResponse(request, engines["django"].from_string(PAGE), context, status=201)


def queueing_view(target):
    def order(request):
        FUNCTIONS[target].later(request.idempotency.key, **ARGUMENTS)
        return Response({"payee": "João"}, 202)

    return idempotent(presets.RECEIPT)(api_view(["POST"])(order))


def function(mode):
    @django_idempotency.once(f"pay.{mode}", key=lambda key, *_: key, mode=mode, retention=MONTH)
    def pay(key, amount, due):
        payment = work(django_idempotency.current(), in_steps=mode == "resumable")
        return {**payment, "amount": amount, "due": due}

    return pay


def remit(key, **arguments):
    """The typed functions. It is at the top level, as a queued function must be."""
    return _remit(key, arguments, in_steps=False)


def remit_in_steps(key, **arguments):
    return _remit(key, arguments, in_steps=True)


def _remit(key, arguments, in_steps):
    is_direct = len(_attempts) > 1
    attempt = _attempts[-1] if is_direct else _queued_attempts[key]
    attempt.arguments = arguments
    _attempts.append(attempt)
    try:
        payment = work(django_idempotency.current(), in_steps=in_steps, typed=True)
    finally:
        _attempts.pop()
    return {**payment, "account": arguments["account"], "due": arguments["due"]}


def typed_function(name, mode, **options):
    decorate = django_idempotency.once(
        f"remit.{name}", key=lambda key, **_: key, mode=mode, retention=MONTH, **options
    )
    return decorate(remit_in_steps if mode == "resumable" else remit)


def as_written(key, **arguments):
    """A worker gets the tuple as a list, so it could not work this fingerprint out again."""
    return [str(arguments["amount"]), type(arguments["instalments"]).__name__]


def event_and_amount(request):
    return request.headers["X-Event-Id"], request.data["amount"]


COMPANY = scopes.per_header("X-Company")
WEBHOOK = presets.WEBHOOK.replace(key_from=lambda request: request.headers["X-Event-Id"])
if hasattr(scopes, "per_endpoint"):  # Before 2.0, the preset had this scope by itself.
    WEBHOOK = WEBHOOK.replace(scope=scopes.per_endpoint)

VIEWS = {
    "reservation": view(presets.RESERVATION),
    "receipt": view(presets.RECEIPT),
    "liqi": view(presets.LIQI),
    "ietf": view(presets.IETF),
    "stripe": view(presets.STRIPE),
    "mucanda": view(presets.MUCANDA.replace(scope=COMPANY)),
    "webhook": view(WEBHOOK),
    "guest": view(presets.RECEIPT, for_guests=True),
    "per-user": view(presets.RESERVATION.replace(scope=scopes.per_user)),
    "shared": view(presets.RECEIPT.replace(scope=scopes.shared("partners"))),
    "combined": view(presets.RECEIPT.replace(scope=scopes.combine(scopes.per_credential, COMPANY))),
    "own-scope": view(presets.RECEIPT.replace(scope=lambda r: f"eu/{scopes.per_credential(r)}")),
    "own-fingerprint": view(presets.RECEIPT.replace(fingerprint=lambda r: r.data["amount"])),
}
FUNCTIONS = {}
if hasattr(django_idempotency, "once"):  # Since 1.1.
    FUNCTIONS = {f"once-{mode}": function(mode) for mode in STEPS.values()}
    VIEWS |= {
        "resumable": view(presets.RESUMABLE.replace(retention=MONTH, abandon_after=LEASE)),
        "not-stored": view(presets.RECEIPT.replace(store_response=False)),
        "form": idempotent(presets.FORM)(form),
    }
if HAS_QUEUE:
    for mode in STEPS.values():
        FUNCTIONS[f"once-typed-{mode}"] = typed_function(mode, mode)
        VIEWS[f"queue-once-typed-{mode}"] = queueing_view(f"once-typed-{mode}")
    FUNCTIONS["once-typed-own-fingerprint"] = typed_function(
        "own-fingerprint", "receipt", fingerprint=as_written
    )
    VIEWS |= {
        "typed-resumable": view(presets.RESUMABLE.replace(abandon_after=LEASE), typed=True),
        "webhook-tuple": view(WEBHOOK.replace(key_from=event_and_amount)),
        "page": page,
    }
urlpatterns = [path(f"{name}/", each, name=name) for name, each in VIEWS.items()]

_FORM = "application/x-www-form-urlencoded"
_UPLOAD = encode_multipart(BOUNDARY, {"amount": 10, "proof": SimpleUploadedFile("a.pdf", b"%PDF")})
# How each differs from a plain request.
REQUESTS = {
    "plain": {},
    "json": {"body": '{"b": [1.50, 1e3, null], "a": "João"}'},
    "query": {"query": "?b=2&a=%C3%A3&b=1", "type": "application/json; charset=utf-8"},
    "form": {"body": "b=2&a=Jo%C3%A3o&b=1", "type": _FORM},
    "upload": {"body": _UPLOAD, "type": MULTIPART_CONTENT},
    "bytes": {"body": b"\x00\xff", "type": "application/octet-stream"},
    "no_body": {"body": b""},
    "secret": {"body": '{"amount": 10, "card": {"cvv": "123"}}'},
    "other_secret": {"body": '{"amount": 10, "card": {"cvv": "321"}}'},
    "upper_case_key": {"key": str.upper},
    "quoted_key": {"key": '"{}"'.format},
    "repeated_key": {"key": "{0}, {0}".format},
    "repeated_scope": {"headers": {"X-Company": "acme, acme"}},
    "stripe_account": {"headers": {"Stripe-Account": "acct_1"}},
    "other_stripe_account": {"headers": {"Stripe-Account": "acct_2"}},
    "nonce": {"headers": {"X-Nonce": "first-nonce"}},
    "other_nonce": {"headers": {"X-Nonce": "second-nonce"}},
}


def create_alice():
    alice = User.objects.create(pk=7, username="alice")
    Token.objects.create(user=alice, key=TOKEN)
    return alice


def record_of(command_id):
    found = (model.objects.filter(command_id=command_id) for model in (Reservation, CommandReceipt))
    return next(record for records in found for record in records)


def keys_for(case):
    if not case.encrypted:
        return nullcontext()
    return override_settings(IDEMPOTENCY_ENCRYPTION_KEYS=[ENCRYPTION_KEY])


def send(case, attempt=None, *, altered=False):
    """Make the case's request or call. An altered one has its key, but asks for something else."""
    attempt = attempt or Attempt()

    def listen(signal, event, **kwargs):
        if attempt.outcome != "ran":  # Or it is about a step.
            is_replay = signal is signals.replayed
            attempt.outcome = "replayed" if is_replay else event.reason.removeprefix("idempotency_")

    signals.replayed.connect(listen)
    signals.refused.connect(listen)
    _attempts.append(attempt)
    try:
        attempt.answer = (_call if case.target in FUNCTIONS else _post)(case, altered)
    finally:
        _attempts.pop()
        signals.replayed.disconnect(listen)
        signals.refused.disconnect(listen)
    return attempt


def run_due(planned=()):
    """Run the due calls. Gives the attempts by key: those planned, and any others that ran."""
    _queued_attempts.clear()
    _queued_attempts.update(planned)
    maintenance.run_due()
    return dict(_queued_attempts)


def _call(case, altered):
    amount = Decimal("11.00" if altered else "10.00")
    try:
        if "typed" in case.target:
            arguments = ARGUMENTS | {"amount": amount} | CALLS[case.request]
            result = FUNCTIONS[case.target](case.key, **arguments)
        else:
            result = FUNCTIONS[case.target](case.key, amount, datetime(2030, 1, 2, tzinfo=UTC))
    except django_idempotency.exceptions.Refused as refusal:
        _attempts[-1].outcome = refusal.code.removeprefix("idempotency_")
        return None
    return {"result": repr(sorted(result.items()))}


def _post(case, altered):
    request = {"body": '{"amount": 10}', "type": "application/json", **REQUESTS[case.request]}
    if altered:
        request |= {"body": '{"amount": 11}', "type": "application/json"}
    key = request.get("key", str)(case.key)
    headers = dict.fromkeys(("Idempotency-Key", "X-Idempotency-Key", "X-Event-Id"), key)
    headers |= {"X-Company": "acme", **request.get("headers", {})}
    client = Client()
    if case.target == "form":
        client.cookies["csrftoken"] = "c" * 32
        request = {"body": f"idempotency_key={key}&amount={10 + altered}", "type": _FORM}
    elif case.target != "guest":
        headers["Authorization"] = f"Token {TOKEN}"
    address = f"/{case.target}/{request.get('query', '')}"
    response = client.generic("POST", address, request["body"], request["type"], headers=headers)
    kept = [name for name in ("Content-Type", "Location", "Command-Id") if name in response]
    return {
        "status": response.status_code,
        **{name: response[name] for name in kept},
        "body": response.content.decode(),
    }
