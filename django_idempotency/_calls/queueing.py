"""Queueing a call of a `once` function."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from .. import _ids, _settings
from .._clock import UtcNow
from .._encryption import Seal
from .._engine import tenants, values
from .._engine.attempt import Attempt
from .._engine.functions import Function
from .._engine.rules import DURATION
from .._engine.transactions import aliases_in_transaction, in_transaction, when_committed
from .._text import dotted_name
from ..models import QueuedCall, Record
from . import registry
from .handing_over import hand_over_early
from .schedule import due, pause_after

_MAX_ARGUMENT_BYTES = 1024 * 1024


def queue(function: Function, delay: timedelta, args: tuple, kwargs: dict[str, Any]) -> None:
    _require_runnable(function, delay)
    function.require_fit(args, kwargs)
    if len(encoded := values.encode([args, kwargs])) > _MAX_ARGUMENT_BYTES:
        raise ValueError(
            f"The arguments of a queued call may take {_MAX_ARGUMENT_BYTES} bytes, and these take "
            f"{len(encoded)}. Save the data, and pass its primary key."
        )
    attempt, schema = function.attempt(args, kwargs), tenants.current_schema()
    _require_same_transaction(attempt)
    alias, is_handed_over = attempt.alias, _settings.queue() and not delay
    call_id = _ids.new_id()[:-4] + place_mark(alias, schema)
    # With the fingerprint, since a tuple comes back as a list, and `fingerprint=` may read rows.
    stored = f"[{values.encode(attempt.fingerprint).decode()},{encoded.decode()}]"
    columns = due(UtcNow() + delay if delay else UtcNow())
    if is_handed_over:
        columns |= {"hand_over_at": UtcNow() + pause_after(1), "handovers": 1}
    call = QueuedCall(
        id=call_id,
        name=function.name,
        key=str(attempt.key),
        digest=attempt.digest,
        parent_id=attempt.parent_id,
        module=function.body.__module__,
        schema_name=schema,
        arguments=Seal(attempt.digest, call_id).arguments(stored),
        created_at=UtcNow(),
        waiting_since=_retention_began(attempt),
        **columns,
    )
    _insert(call, alias)
    _count_as_effect(attempt, call_id)
    if is_handed_over:
        when_committed(alias, partial(hand_over_early, call_id))


def _insert(call: QueuedCall, alias: str) -> None:
    # Unlike save(), this is one statement, and hands nothing to the project's receivers.
    QueuedCall.objects.using(alias).bulk_create([call])


def _retention_began(call: Attempt) -> Any:
    """A duplicate of a run that is remembered now must not outlast that run's record."""
    if retention := call.rules.retention:
        live = Record.objects.using(call.alias).filter(digest=call.digest, expires_at__gt=UtcNow())
        if expiry := live.values_list("expires_at", flat=True).first():
            return expiry - retention
    return UtcNow()


def place_mark(alias: str, schema: str) -> str:
    """How an id ends. It spares a task the search of every shard and tenant."""
    return f"{zlib.crc32(f'{alias}:{schema}'.encode()) % 2**16:04x}"


def _require_runnable(function: Function, delay: timedelta) -> None:
    if not registry.is_top_level(function):
        raise ImproperlyConfigured(
            f"{dotted_name(function.body)} cannot be queued, since a worker could not import it. "
            "Define it at the top level of a module."
        )
    if namesake := registry.namesake_of(function):
        raise ImproperlyConfigured(
            f"{dotted_name(function.body)} cannot be queued, since {namesake} has the same name, "
            f"{function.name!r}, and a worker would run that. Give each its own."
        )
    if not isinstance(delay, timedelta):
        raise TypeError(f"after() takes a timedelta first, not a {type(delay).__name__}.")
    is_duration, expected = DURATION
    if delay and not is_duration(delay):
        raise ValueError(f"The delay must be zero or {expected}, not {delay!r}.")
    if (retention := function.rules.retention) and delay >= retention:
        raise ValueError(
            f"The delay must be shorter than the retention of {function.name}, {retention}: by "
            "then an earlier run with this key would be forgotten."
        )


def _require_same_transaction(call: Attempt) -> None:
    open_on = aliases_in_transaction()
    callers = call.outer.with_outer() if call.outer else ()
    receipts = [each.alias for each in callers if each.rules.mode == "receipt"]
    elsewhere = [each for each in open_on if each != call.alias]
    if apart := [each for each in elsewhere if each in receipts or call.alias not in open_on]:
        raise ImproperlyConfigured(
            f"A call of {call.view_name} is stored in {call.alias!r}, so it cannot commit with the "
            f"transaction on {apart[0]!r}. Give the function using={apart[0]!r}."
        )


def _count_as_effect(call: Attempt, call_id: str) -> None:
    """A receipt's calls roll back with it. Any other operation must keep its key."""
    callers = call.outer.with_outer() if call.outer else ()
    if keepers := [each for each in callers if each.digest and each.rules.mode != "receipt"]:
        commit = _Commit(call.alias, call_id)
        when_committed(call.alias, partial(setattr, commit, "is_heard", True))
        for each in keepers:
            each.queued.append(commit.has_happened)


@dataclass
class _Commit:
    alias: str
    call_id: str
    is_heard: bool = False

    def has_happened(self) -> bool:
        # The row may have been run and deleted, and a hook is skipped if an earlier one raises.
        row = QueuedCall.objects.using(self.alias).filter(pk=self.call_id)
        return self.is_heard or (not in_transaction(self.alias) and row.exists())
