"""For a project's own tests: a client that sends keys, and proof against retries and crashes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from django.db import connections

from ._adapters.clients import adding_keys
from ._trial import Trial

if TYPE_CHECKING:
    from django.test import AsyncClient, Client

__all__ = ["assert_idempotent", "with_keys"]

_Client = TypeVar("_Client", bound="Client | AsyncClient")


def with_keys(client: _Client) -> _Client:
    """The same test client, now adding a fresh key to each write that has none."""
    vars(client)["generic"] = adding_keys(client)
    return client


def assert_idempotent(send: Callable[[str], Any], effects: Callable[[], int]) -> None:
    """Check the replay, then crash the operation at every statement and commit, and retry it.

    `send(key)` makes the request with a test client and returns the response, or calls the `once`
    function and returns its result. It is called with many keys, and each must be able to succeed.
    `effects()` counts what should happen once for each key.
    """
    __tracebackhide__ = True
    if any(connection.in_atomic_block for connection in connections.all(initialized_only=True)):
        raise AssertionError(
            "assert_idempotent needs real commits, but was called inside a transaction. Use "
            "TransactionTestCase, or @pytest.mark.django_db(transaction=True)."
        )
    Trial(send, effects).run()
