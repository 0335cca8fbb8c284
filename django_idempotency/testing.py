"""For a project's own tests: a client that sends keys, and proof against retries and crashes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import uuid4

from django.db import connections
from django.dispatch import Signal

from . import signals
from ._adapters.clients import adding_keys
from ._db.crashes import Crash
from .models import Reservation, UtcNow

if TYPE_CHECKING:
    from django.test import AsyncClient, Client

__all__ = ["assert_idempotent", "with_keys"]

_Client = TypeVar("_Client", bound="Client | AsyncClient")


def with_keys(client: _Client) -> _Client:
    """The same test client, now adding a fresh key to each write that has none."""
    vars(client)["generic"] = adding_keys(client)
    return client


def assert_idempotent(send: Callable[[str], Any], effects: Callable[[], int]) -> None:
    """Check the replay, then crash the request at every statement and commit, and retry it.

    `send(key)` makes the request with a test client and returns the response. It is called
    with many keys, and each must be able to succeed. `effects()` counts what should happen
    once for each key.
    """
    __tracebackhide__ = True
    if any(connection.in_atomic_block for connection in connections.all(initialized_only=True)):
        raise AssertionError(
            "assert_idempotent needs real commits, but was called inside a transaction. Use "
            "TransactionTestCase, or @pytest.mark.django_db(transaction=True)."
        )
    record, status = _check_replay(send, effects)
    for moment in count():
        key, before, crash = str(uuid4()), effects(), Crash(at=moment)
        with crash.armed():
            send(key)
        if crash.point is None:
            break
        # The retry comes late, when a mere lease would have run out.
        running = Reservation.objects.using(record.database).running()
        running.filter(key__contains=key).update(abandon_at=UtcNow())
        with _listening(signals.refused) as refusals:
            retry = send(key)
        happened = effects() - before
        is_blocked = record.mode == "reservation" and bool(refusals)
        if happened > 1 or not (is_blocked or (happened == 1 and retry.status_code == status)):
            raise AssertionError(
                f"After a crash {crash.point}, the retry got {retry.status_code} and the request "
                f"had {happened} effect(s). {_likely_fix(record, crash, happened, retry, status)}"
            )
    if moment == 0:
        raise AssertionError(
            "No SQL ran in this thread, so nothing could be crashed. "
            "Make the request with a test client, not through a live server."
        )


def _check_replay(
    send: Callable[[str], Any], effects: Callable[[], int]
) -> tuple[signals.Event, int]:
    __tracebackhide__ = True
    key, before = str(uuid4()), effects()
    with _listening(signals.completed) as completions, _listening(signals.replayed) as replays:
        first = send(key)
        if not hasattr(first, "status_code"):
            raise AssertionError("send(key) must return the response.")
        if (happened := effects() - before) != 1:
            raise AssertionError(
                f"The first request got {first.status_code} and had {happened} effect(s), not 1. "
                "send(key) must succeed, and effects() must count one for each success."
            )
        second = send(key)
    if (happened := effects() - before) != 1 or not completions:
        cause = (
            "Send exactly the same request, as the same caller, for the same key."
            if completions
            else "No key was stored: put @idempotent on the view, and send the key in the "
            "header that its policy reads."
        )
        raise AssertionError(
            f"Sent twice with one key, the request had {happened} effect(s). {cause}"
        )
    if not first.streaming and (not replays or second.content != first.content):
        raise AssertionError(
            f"The retry got {second.status_code}, and not the first response again. "
            "send(key) must make the same request for the same key, and authorize_replay or "
            "get_object must still let the caller in."
        )
    return completions[0], first.status_code


def _likely_fix(record: signals.Event, crash: Crash, happened: int, retry: Any, status: int) -> str:
    others = sorted(crash.databases_written - {record.database})
    if happened > 1 and record.mode == "reservation":
        return "The effect comes before the key is claimed. Move it into the handler."
    if happened > 1 and others:
        return (
            f"The view writes to the database {others[0]!r}, but its receipt covers only "
            f"{record.database!r}. Write to one database, or use a reservation."
        )
    if happened > 1:
        return (
            "The effect is outside the receipt's transaction, as an e-mail or an HTTP call is. "
            "Write it to an outbox table for a worker to send, or use a reservation."
        )
    if retry.status_code != status:
        return f"send(key) must be able to get {status} for every new key: give it enough data."
    return (
        "A success was reported for an effect that was lost, as on_commit hooks are in a crash. "
        "Write it to an outbox table in the same transaction, for a worker to send."
    )


@contextmanager
def _listening(signal: Signal) -> Iterator[list[signals.Event]]:
    events: list[signals.Event] = []

    def receive(event: signals.Event, **kwargs: Any) -> None:
        events.append(event)

    signal.connect(receive)
    try:
        yield events
    finally:
        signal.disconnect(receive)
