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
from .models import PastCall, QueuedCall, Reconciliation, Record

if TYPE_CHECKING:
    from django.test import AsyncClient, Client

__all__ = ["advance", "assert_idempotent", "with_keys"]

_Client = TypeVar("_Client", bound="Client | AsyncClient")


def with_keys(client: _Client) -> _Client:
    """Make a test client add a fresh UUID key to each write that has none.

    The key goes in the policy's header, or in a form's field. For a `key_from` of your own, the
    test has to send the key itself.

    Args:
        client: Django's `Client` or `AsyncClient`, or DRF's `APIClient`.

    Returns:
        The same client, changed in place.
    """
    vars(client)["generic"] = adding_keys(client)
    return client


def advance(time: timedelta) -> None:
    """Make time pass for every record, queued call and audit entry.

    Patching Python's clock does not move the database's, so this moves the stored times back.

    Args:
        time: How much time is to pass.

    Raises:
        ValueError: `time` is negative.
    """
    if time < timedelta(0):
        raise ValueError("advance() takes a timedelta that is not negative.")
    for alias, schema in tenants.places(_settings.databases()):
        with tenants.in_place(alias, schema):
            for model in (Record, Reconciliation, QueuedCall, PastCall):
                _move_back(model, alias, time)


def _move_back(
    model: type[Record | Reconciliation | QueuedCall | PastCall], alias: str, time: timedelta
) -> None:
    columns = [field.name for field in model._meta.fields if isinstance(field, UtcDateTimeField)]
    model.objects.using(alias).update(**{column: F(column) - time for column in columns})


def assert_idempotent(
    send: Callable[[str], Any], effects: Callable[[], int], *, expect: int = 1
) -> None:
    """Check the replay, then crash the operation at every statement and commit, and retry it.

    The calls that the operation queues are run and crashed too. It needs real commits, so use
    `TransactionTestCase` or `django_db(transaction=True)`.

    Args:
        send: A `callable(key)` that makes the request with a test client and returns the response,
            or calls the `once` function and returns its result. It gets dozens of keys, and must
            be able to succeed with each.
        effects: A callable that counts the effects so far, such as `Transfer.objects.count`.
        expect: How many effects one operation has.

    Raises:
        AssertionError: An effect was repeated or lost, a retry was not replayed, or the test is
            inside a transaction. The message names the point of any crash, and the likely fix.
    """
    __tracebackhide__ = True
    if any(connection.in_atomic_block for connection in connections.all(initialized_only=True)):
        raise AssertionError(
            "assert_idempotent needs real commits, but was called inside a transaction. Use "
            "TransactionTestCase, or @pytest.mark.django_db(transaction=True)."
        )
    with override_settings(IDEMPOTENCY_QUEUE=None):
        Trial(send, effects, expect).run()
