"""A function's commit hook may call another function, which may be refused."""

import pytest
from django.db import transaction

from django_idempotency import exceptions, once
from tests.app.models import Entry
from tests.support.checkout import write


@once("notify", key=lambda text: "k", mode="reservation")
def notify(text):
    pass


@once("pay", key=lambda: "k", mode="receipt")
def pay():
    transaction.on_commit(lambda: notify("paid"))
    return write()


def test_its_refusal_does_not_pass_for_that_of_the_function_which_committed():
    notify("ordered")
    with pytest.raises(RuntimeError, match="inside this one") as caught:
        pay()
    assert isinstance(caught.value.__cause__, exceptions.Conflict)
    assert pay() == Entry.objects.get().pk
