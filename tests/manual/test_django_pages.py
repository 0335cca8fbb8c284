"""The examples for Django's own views and for forms do what their pages say."""

import pytest
from django.template import engines
from django.test import Client

from example_project.ledger.models import Account
from tests.adapters.test_forms import Visitor
from tests.manual.test_docs import example
from tests.support.api import KEY
from tests.support.manual import examples

pytestmark = pytest.mark.any_database


@pytest.fixture
def browser(alice):
    client = Client(headers={"Idempotency-Key": KEY})
    client.force_login(alice.user)
    return client


def test_the_function(mount, browser):
    mount(example("docs/django-views.md", "def open_account(")["open_account"])
    first, second = (browser.post("/x/", {"name": "Savings"}) for _ in range(2))
    assert (first.status_code, second.content) == (201, first.content)
    assert first.json()["id"] == Account.objects.get().pk


def test_the_form(mount, alice):
    page = examples("docs/forms.md", "html")[0]
    view = example("docs/forms.md", "OpenAccount")["OpenAccount"]
    view.get_template_names = lambda self: engines["django"].from_string(page)
    mount(view)
    visitor = Visitor(alice.user)
    assert [visitor.post(name="Savings")["Location"] for _ in range(2)] == ["/accounts/"] * 2
    assert Account.objects.get().owner == alice.user
    assert "no-store" in visitor.client.get("/x/")["Cache-Control"]
