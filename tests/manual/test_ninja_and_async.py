"""The examples on the pages about ninja and async views do what those pages say."""

from types import SimpleNamespace

import pytest
from django.test import Client

from django_idempotency.models import Record
from example_project.ledger.models import Account
from tests.manual.test_docs import example
from tests.support.api import KEY, Caller, replayed
from tests.support.ninja import new_api, view_of

pytestmark = pytest.mark.any_database


def post_twice_as(user):
    client = Client(headers={"Idempotency-Key": KEY})
    client.force_login(user)
    first, second = (client.post("/x/", {"name": "Rent"}, "application/json") for _ in range(2))
    assert (first.status_code, replayed(second), second.content) == (201, True, first.content)
    return first.json()


def test_a_ninja_operation(mount, alice):
    mount(view_of(example("docs/ninja.md", "open_account")["api"]))
    assert post_twice_as(alice.user)["id"] == Account.objects.get(name="Rent").pk


def test_a_caller_that_is_no_user(mount):
    names, api = example("docs/ninja.md", "PartnerKey"), new_api()
    names["find_partner"] = lambda key: SimpleNamespace(pk=len(key))
    api.add_router("", names["router"])
    mount(view_of(api))
    responses = [Caller().post(headers={"X-Api-Key": key}) for key in ("a", "bb", "a")]
    seen = [(response.json()["partner"], replayed(response)) for response in responses]
    assert seen == [(1, False), (2, False), (1, True)]


def test_an_async_view(mount, alice):
    mount(example("docs/async.md", "open_accounts")["open_accounts"])
    assert post_twice_as(alice.user)["ids"] == sorted(Account.objects.values_list("pk", flat=True))


def test_an_async_note(mount, alice):
    mount(example("docs/async.md", "anote")["pay"])
    assert post_twice_as(alice.user)["reference"]
    assert list(Record.objects.get().notes) == ["provider_key"]
