"""The manual's examples run, and do what it says."""

import re
import shlex
from importlib import import_module
from io import StringIO
from pkgutil import iter_modules

import pytest
from django.core.management import call_command
from django.http import HttpResponse
from django.urls import path
from model_bakery import baker
from rest_framework.test import APIClient

import django_idempotency
from django_idempotency import presets
from example_project.ledger import contracts, provider, serializers
from example_project.ledger.models import Account, Transfer
from tests.support.api import replayed
from tests.support.live import live_server
from tests.support.manual import PAGES, examples
from tests.support.servers import ROOT

pytestmark = pytest.mark.any_database


def run(code):
    """The examples speak of the example project's own names."""
    names = {
        "__name__": "manual",
        "Account": Account,
        "Transfer": Transfer,
        "TransferSerializer": serializers.TransferSerializer,
        "HasValidSignature": contracts.HasValidSignature,
        "provider": provider,
        "urlpatterns": [path(name, HttpResponse, name=name) for name in ("login", "report-sales")],
    }
    exec(code, names)
    return names


def example(page, name):
    (code,) = [code for code in examples(page) if name in code]
    return run(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run_and_links_lead_somewhere(page):
    # Tests of their own run these: one lists a project's files, and one connects receivers.
    if page.name not in ("tutorial.md", "metrics.md"):
        for code in examples(page):
            run(code)
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ]


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [module.name for module in iter_modules(django_idempotency.__path__)]
    # Django finds these by their names, and nobody imports them.
    djangos = {"apps", "management", "migrations", "templatetags"}
    public = {name for name in names if name[0] != "_"} - djangos
    modules = [django_idempotency, *(import_module(f"django_idempotency.{n}") for n in public)]
    assert [name for module in modules for name in module.__all__ if name not in manual] == []


def test_the_runbooks_commands():
    lines = "".join(examples("docs/runbook.md", "sh")).splitlines()
    assert len(lines) == 4
    for line in lines:
        call_command(*shlex.split(line.removeprefix("python manage.py ")), stdout=StringIO())


def test_open_finance_brasil(serve, new_caller):
    serve(policy=example("docs/contracts.md", "OPEN_FINANCE")["OPEN_FINANCE"])
    bank = new_caller("bank", key_header="x-idempotency-key")
    assert [replayed(bank.post(key="k" * 40)) for _ in range(2)] == [False, True]
    mismatch = bank.post({"amount": 99}, key="k" * 40)
    assert (mismatch.status_code, mismatch.json()["errors"][0]["code"]) == (
        422,
        "idempotency_conflict",
    )
    assert bank.post(key="k" * 41).status_code == bank.post(key=None).status_code == 400


def test_cors(serve, alice, settings):
    for name, value in example("docs/openapi.md", "CORS_").items():
        if name.startswith("CORS_"):
            setattr(settings, name, value)
    origin = {"Origin": "https://shop.example"}
    settings.CORS_ALLOWED_ORIGINS = [origin["Origin"]]
    settings.MIDDLEWARE = ["corsheaders.middleware.CorsMiddleware"]
    serve(policy=presets.RECEIPT)
    preflight = alice.send(
        "OPTIONS", "/x/", headers={**origin, "Access-Control-Request-Method": "POST"}
    )
    assert "idempotency-key" in preflight["Access-Control-Allow-Headers"]
    first = alice.post()
    replay = alice.post(headers=origin)
    ours = set(first.headers) - set(alice.send("GET", "/x/").headers) | {"Idempotent-Replay"}
    assert ours <= set(replay["Access-Control-Expose-Headers"].split(", ")) & set(replay.headers)


def test_the_client(serve, alice):
    serve(policy=presets.RECEIPT)
    post_once = example("docs/clients.md", "post_once")["post_once"]
    with live_server() as url:
        assert post_once(f"{url}/x/", {"amount": 1}, alice.token.key).status_code == 201


def test_the_test(alice):
    test = example("docs/testing.md", "assert_idempotent")["test_a_transfer_happens_once"]
    client = APIClient(headers=alice.headers)
    test(client, *baker.make(Account, owner=alice.user, balance=100, _quantity=2))
    assert Transfer.objects.count() > 10
