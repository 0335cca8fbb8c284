import re

import pytest
from django.core import checks
from django.db import connections, transaction
from django.http import HttpResponse
from django.utils.decorators import method_decorator
from django.views import View as PlainView
from knox.auth import TokenAuthentication as KnoxAuthentication

from django_idempotency import IdempotentMixin, idempotent, presets, scopes
from tests.adapters.test_placements import (
    HANDLER_ONLY,
    WHOLE,
    generic_create,
    through_method_decorator,
)
from tests.support.api import Entries, create
from tests.support.servers import ROOT

pytestmark = pytest.mark.any_database


def found():
    messages = checks.run_checks(tags=["django_idempotency"])
    assert all(message.hint for message in messages)
    return sorted(message.id.removeprefix("django_idempotency.") for message in messages)


def entries(*bases, **attributes):
    return type("View", (*bases, Entries), attributes)


def test_the_example_project_is_clean(settings):
    settings.ROOT_URLCONF = "example_project.urls"
    assert checks.run_checks() == []


@pytest.mark.parametrize(
    ("name", "value", "code"),
    [
        ("POLICY", "django_idempotency.presets.MISSING", "E001"),
        ("POLICY", "django_idempotency.scopes.per_user", "E001"),
        ("SCOPE", "nowhere.scope", "E002"),
        ("SCOPE", None, "E002"),
        ("DATABASES", "default", "E003"),
        ("DATABASES", [], "E003"),
        ("DATABASES", ["default", "missing"], "E003"),
        ("REQUEST_ID_HEADER", "X Request", "E004"),
        ("MAX_RESPONSE_BYTES", "10MB", "E005"),
        ("RECONCILER", "nowhere.reconcile", "E006"),
    ],
)
def test_a_bad_setting(settings, name, value, code):
    setattr(settings, f"IDEMPOTENCY_{name}", value)
    assert found() == [code]


def plain_class_view():
    class View(PlainView):
        @idempotent
        def post(self, request):
            return HttpResponse()

    return View


def unprotected_override():
    class View(through_method_decorator(presets.RECEIPT)):
        def create(self, request):
            return super().create(request)

    return View


def atomic_above_a_decorated_method():
    return entries(create=transaction.atomic(idempotent(Entries.create)))


KNOX = {"authentication_classes": [type("Own", (KnoxAuthentication,), {})]}
BANK = scopes.shared("bank")


@pytest.mark.parametrize(
    ("make_view", "codes"),
    [
        (lambda: idempotent(lambda request: HttpResponse()), []),
        (plain_class_view, []),
        (lambda: method_decorator(idempotent, "dispatch")(entries()), ["E007"]),
        (lambda: entries(idempotency_policy=presets.RECEIPT), ["E008"]),
        (lambda: entries(IdempotentMixin, idempotency_policy="receipt"), ["E009"]),
        (lambda: idempotent(presets.WEBHOOK)(entries()), ["E010", "E027"]),
        (lambda: idempotent(presets.WEBHOOK, key_from=str)(entries()), ["E027"]),
        (lambda: idempotent(presets.WEBHOOK, key_from=str, scope=BANK)(entries()), []),
        (lambda: idempotent(entries(**KNOX)), []),
        (lambda: idempotent(presets.MUCANDA)(entries()), ["E011"]),
        (lambda: idempotent(using="other")(entries()), ["E013"]),
        (lambda: idempotent(presets.RECEIPT, using="other")(entries()), ["E013", "E014"]),
        (lambda: transaction.atomic(idempotent(entries()).as_view({"post": "create"})), ["E016"]),
        (lambda: method_decorator(transaction.atomic, "dispatch")(idempotent(entries())), ["E016"]),
        (lambda: idempotent(method_decorator(transaction.atomic, "dispatch")(entries())), ["E016"]),
        (atomic_above_a_decorated_method, ["E016"]),
        (lambda: entries(create=idempotent(transaction.atomic(Entries.create))), []),
        (unprotected_override, ["E025"]),
        (lambda: type("View", (generic_create(presets.RECEIPT),), {"post": create}), []),
        (lambda: entries(destroy=idempotent(presets.STRIPE)(Entries.destroy)), ["E026"]),
        (lambda: entries(update=idempotent(presets.IETF)(Entries.update)), []),
    ],
)
def test_a_view(mount, make_view, codes):
    mount(make_view())
    assert found() == codes


@pytest.mark.parametrize("form", HANDLER_ONLY + WHOLE)
def test_no_placement_minds_atomic_requests(mode, atomic_requests, policy, mount, form):
    mount(form(policy))
    assert found() == []


def test_a_project_scope_satisfies_mucanda(mount, settings):
    settings.IDEMPOTENCY_SCOPE = "example_project.ledger.views.company_of"
    mount(idempotent(presets.MUCANDA)(entries()))
    assert found() == []


def test_a_router_that_parts_a_model_from_its_receipt(mount, settings):
    class Router:
        def db_for_write(self, model, **hints):
            return "other" if model._meta.app_label == "app" else None

    settings.DATABASE_ROUTERS = [Router()]
    mount(generic_create(presets.RECEIPT))
    assert found() == ["E014"]


def test_autocommit_off(mount, monkeypatch):
    mount(idempotent(entries()))
    monkeypatch.setitem(connections.settings["default"], "AUTOCOMMIT", False)
    assert set(found()) == {"E017"}


def test_every_check_is_documented():
    source = "".join(path.read_text() for path in ROOT.glob("django_idempotency/**/*.py"))
    manual = (ROOT / "docs/settings.md").read_text()
    assert set(re.findall(r'"([EW]0\d\d)"', source)) == set(re.findall(r"[EW]0\d\d", manual))
