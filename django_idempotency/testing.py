"""For a project's own tests: a client with keys, a clock, and proof against retries and crashes."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from django.db import connections
from django.db.models import F
from django.test import override_settings

from . import _settings
from ._clock import UtcDateTimeField
from ._engine import tenants
from ._testing.keys import adding_keys
from ._testing.trial import Trial
from .models import QueuedCall, Reconciliation, Record

if TYPE_CHECKING:
    from django.test import AsyncClient, Client

__all__ = ["advance", "assert_idempotent", "with_keys"]

_Client = TypeVar("_Client", bound="Client | AsyncClient")


def with_keys(client: _Client) -> _Client:
    """The same test client, now adding a fresh key to each write that has none."""
    vars(client)["generic"] = adding_keys(client)
    return client


def advance(time: timedelta) -> None:
    """Make that much time pass for everything stored. The database's clock cannot be patched."""
    if time < timedelta(0):
        raise ValueError("advance() takes a timedelta that is not negative.")
    for alias, schema in tenants.places(_settings.databases()):
        with tenants.in_place(alias, schema):
            for model in (Record, Reconciliation, QueuedCall):
                times = [each for each in model._meta.fields if isinstance(each, UtcDateTimeField)]
                earlier = {each.name: F(each.name) - time for each in times}
                model.objects.using(alias).update(**earlier)


def assert_idempotent(
    send: Callable[[str], Any], effects: Callable[[], int], *, expect: int = 1
) -> None:
    """Check the replay, then crash the operation at every statement and commit, and retry it.

    `send(key)` makes the request with a test client and returns the response, or calls the `once`
    function and returns its result. It is called with many keys, and each must be able to succeed.
    `effects()` counts what should happen, which is `expect` more for each key. The calls that the
    operation queues are run and crashed too.
    """
    __tracebackhide__ = True
    if any(connection.in_atomic_block for connection in connections.all(initialized_only=True)):
        raise AssertionError(
            "assert_idempotent needs real commits, but was called inside a transaction. Use "
            "TransactionTestCase, or @pytest.mark.django_db(transaction=True)."
        )
    with override_settings(IDEMPOTENCY_QUEUE=None):
        Trial(send, effects, expect).run()
