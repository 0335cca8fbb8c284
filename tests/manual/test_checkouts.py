"""The page on checkouts: its listings are the example project's, and its tables are true."""

import ast
from contextlib import suppress
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.urls import path

from django_idempotency import current, exceptions, reconciliation
from django_idempotency.models import Record
from django_idempotency.testing import advance, assert_idempotent
from tests import urls
from tests.app.models import Entry
from tests.support.api import replayed
from tests.support.checkout import fail, operation, resumable, write
from tests.support.manual import examples
from tests.support.servers import ROOT

pytestmark = pytest.mark.any_database

*EXCERPTS, VIEW = examples("docs/checkouts.md")


def definitions(source):
    """By name, without what the page leaves out: types, docstrings and schemas."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.returns, node.body = None, node.body[bool(ast.get_docstring(node)) :]
            kept = (each for each in node.decorator_list if "schema" not in ast.unparse(each))
            node.decorator_list = list(kept)
    return {node.name: node for node in tree.body if hasattr(node, "name")}


@pytest.mark.parametrize(
    ("excerpts", "files"),
    [
        (EXCERPTS, ["ledger/checkout"]),
        (examples("docs/billing.md"), ["billing/renewals", "billing/payouts", "billing/webhooks"]),
    ],
    ids=["checkouts", "billing"],
)
def test_the_listings_are_the_examples_code(excerpts, files):
    real = definitions("".join((ROOT / f"example_project/{file}.py").read_text() for file in files))
    shown = definitions("".join(excerpts))
    assert len(shown) > 5
    for name, node in shown.items():
        # How a viewset lists its rows is no part of the story.
        real[name].body = [each for each in real[name].body if "queryset" not in ast.unparse(each)]
        assert ast.unparse(node) == ast.unparse(real[name])


def take(*steps, then=lambda: "done"):
    """An operation's body. Each step is a name, or a name and its arguments."""

    def body(op):
        for name, *arguments in steps:
            op.step(name, lambda *_, name=name: write(name), *arguments, mode="receipt")
        return then()

    return body


def written():
    return "".join(Entry.objects.order_by("pk").values_list("owner", flat=True))


@pytest.mark.parametrize(
    ("begun", "deployed", "effects"),
    [
        (["a", "b"], ["a", "b", "c"], "abc"),
        (["a"], [("a", 1), "b"], "ab"),
        (["a", "b"], ["b", "a"], "ab"),
        ([("a", 1)], [("a", 2)], None),
        ([("a", 1, 2)], [("a", 2, 1)], None),
        (["a"], ["b", "a"], None),
        (["a", "b"], ["a"], None),
        (["a"], ["z"], None),
    ],
)
def test_a_deploy_goes_on_or_stops(begun, deployed, effects):
    attempt = resumable(take(*begun, then=fail))
    with suppress(TimeoutError):
        attempt()
    before = written()
    with suppress(exceptions.Indeterminate):
        attempt(take(*deployed))
    expected = ("completed", effects) if effects else ("indeterminate", before)
    assert (operation().state, written()) == expected


@pytest.mark.parametrize(("first", "state"), [(int, "completed"), (fail, "indeterminate")])
def test_a_deploy_changes_a_resumable_steps_mode(first, state):
    attempt = resumable(lambda op: (op.step("a", first, mode="resumable"), fail()))
    with suppress(TimeoutError):
        attempt()
    with suppress(exceptions.Indeterminate):
        attempt(take("a"))
    assert (operation().state, written()) == (state, "")


def test_waiving_a_renamed_step_does_its_work_again():
    attempt = resumable(take("a", then=fail))
    for body in (None, take("z")):
        with suppress(TimeoutError, exceptions.Indeterminate):
            attempt(body)
    reconciliation.release(operation(), reached=["a"], note="Renamed.")
    assert (attempt(take("z")), written()) == ("done", "az")


@pytest.fixture
def view(mount, settings):
    """The page's view. Its provider declines a total of 13, and can lose its next answer."""

    def charge_or_none(total):
        charge = charges.setdefault(current().downstream_key(), None if total == 13 else "ch_1")
        return fail() if names.pop("loses_an_answer", False) else charge

    charges = {}
    names = {
        "charges": charges,
        "place_order": lambda user_id, data: {"id": write("order "), "total": data["amount"]},
        "charge_or_none": charge_or_none,
        "close_order": lambda order_id, charge: write("close"),
    }
    exec(VIEW, names)
    urls.urlpatterns.insert(0, path("x/", names["Checkout"].as_view(), name="checkout"))
    settings.IDEMPOTENCY_RECONCILER = names["reconcile"]
    return names


@pytest.mark.parametrize("by_cron", [False, True])
@pytest.mark.parametrize(("amount", "status"), [(10, 201), (13, 402)])
def test_a_retry_or_the_reconciler_finishes_the_view(view, alice, by_cron, amount, status):
    view["loses_an_answer"] = True
    assert alice.post({"amount": amount}).status_code == 500
    if by_cron:
        advance(timedelta(minutes=2))
        call_command("reconcile_reservations")
    retry = alice.post({"amount": amount})
    assert (retry.status_code, replayed(retry)) == (status, by_cron)
    assert (written(), len(view["charges"])) == ("order close", 1)


def test_the_reconciler_skips_a_view_with_no_finished_step(view, alice, capsys):
    view["place_order"] = lambda user_id, data: fail()
    alice.post()
    advance(timedelta(minutes=2))
    call_command("reconcile_reservations")
    assert "1 skipped, 0 failed" in capsys.readouterr().out
    assert Record.objects.interrupted().exists()


@pytest.mark.slow
def test_the_view_survives_a_crash_anywhere(view, alice):
    def effects():
        return Entry.objects.count() + len(view["charges"])

    assert_idempotent(lambda key: alice.post(key=key), effects, expect=3)
