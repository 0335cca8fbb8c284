"""The examples of ninja and async views do what their page says."""

import pytest
from django.test import Client

from example_project.ledger.models import Account
from tests.manual.test_docs import example
from tests.support.api import KEY, replayed
from tests.support.ninja import view_of

pytestmark = pytest.mark.any_database


def post_twice_as(user):
    client = Client(headers={"Idempotency-Key": KEY})
    client.force_login(user)
    first, second = (client.post("/x/", {"name": "Rent"}, "application/json") for _ in range(2))
    assert (first.status_code, replayed(second), second.content) == (201, True, first.content)
    return first.json()


def test_a_ninja_operation(mount, alice):
    mount(view_of(example("docs/django-views.md", "NinjaAPI")["api"]))
    assert post_twice_as(alice.user) == Account.objects.get(name="Rent").pk


def test_an_async_view(mount, alice):
    mount(example("docs/django-views.md", "open_accounts")["open_accounts"])
    assert post_twice_as(alice.user)["ids"] == sorted(Account.objects.values_list("pk", flat=True))
