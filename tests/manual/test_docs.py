"""The manual's examples run, and do what it says."""

import json
import re
import shlex
from importlib import import_module
from inspect import signature
from io import StringIO
from pkgutil import iter_modules
from unittest import mock

import pytest
from django.core.management import call_command, get_commands
from django.http import HttpResponse
from django.urls import path
from model_bakery import baker
from rest_framework.test import APIClient

import django_idempotency
from django_idempotency import presets
from django_idempotency.testing import assert_idempotent
from example_project.ledger import contracts, provider, serializers
from example_project.ledger.models import Account, Transfer
from tests.app.models import Entry
from tests.support.api import EntrySerializer, replayed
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
    # These have tests of their own: a project's files, excerpts, and code that connects receivers.
    if page.name not in ("tutorial.md", "checkouts.md", "billing.md", "runbook.md"):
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


def test_the_manual_can_be_read_in_an_evening():
    pages = list((ROOT / "docs").rglob("*.md"))
    assert 0 < len(pages) <= 22
    assert sum(len(page.read_text().split()) for page in pages) <= 26_000


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [module.name for module in iter_modules(django_idempotency.__path__)]
    # Django finds these by their names, and nobody imports them.
    djangos = {"apps", "management", "migrations", "templatetags"}
    public = {name for name in names if name[0] != "_"} - djangos
    modules = [django_idempotency, *(import_module(f"django_idempotency.{n}") for n in public)]
    assert [name for module in modules for name in module.__all__ if name not in manual] == []


def test_every_option_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    source = "".join(path.read_text() for path in ROOT.glob("django_idempotency/**/*.py"))
    makers = (django_idempotency.Policy, django_idempotency.Dialect, django_idempotency.once)
    names = {name for maker in makers for name in signature(maker).parameters if name[0] != "_"}
    names.update(re.findall(r"IDEMPOTENCY_[A-Z_]+(?=\")", source))
    assert {name for name in names if f"`{name}`" not in manual} == set()


def test_the_runbooks_commands():
    page, out = (ROOT / "docs/runbook.md").read_text(), StringIO()
    (alert,) = examples("docs/runbook.md", "sh")
    call_command(*shlex.split(alert.removeprefix("python manage.py ")), stdout=out)
    assert [count for count in json.loads(out.getvalue()) if f"`{count}`" not in page] == []
    assert set(re.findall(r"`manage.py (\w+)", page)) <= set(get_commands())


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
    for name, value in example("docs/rollout.md", "CORS_").items():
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


def test_a_replay_needs_the_access_that_the_serializer_checked(mount, alice, new_caller):
    source, target = baker.make(Account, owner=alice.user, balance=100, _quantity=2)
    mount(example("docs/views.md", "def authorize_replay")["CreateTransfer"])
    body = {"source": source.pk, "target": target.pk, "amount": 1}
    with mock.patch.object(serializers.TransferSerializer, "save"):
        assert [replayed(alice.post(body)) for _ in range(2)] == [False, True]
    Account.objects.update(owner=new_caller("bob").user)
    assert alice.post(body).status_code == 403


@pytest.mark.slow
def test_the_readmes_transfer_is_settled_once_whatever_crashes(mount, alice):
    paid, mailed, names = set(), [], example("README.md", "TransferViewSet")
    names["pay_out"] = lambda transfer_id: paid.add(django_idempotency.current().downstream_key())
    names["send_confirmation"] = lambda transfer_id, reference: mailed.append(transfer_id)
    view = names["TransferViewSet"]
    view.queryset, view.serializer_class = Entry.objects.all(), EntrySerializer
    mount(view)

    def effects():
        return Entry.objects.count() + len(paid) + len(mailed)

    assert_idempotent(lambda key: alice.post(key=key), effects, expect=3)


def test_the_test(alice):
    test = example("docs/views.md", "assert_idempotent")["test_a_transfer_happens_once"]
    client = APIClient(headers=alice.headers)
    test(client, *baker.make(Account, owner=alice.user, balance=100, _quantity=2))
    assert Transfer.objects.count() > 10
