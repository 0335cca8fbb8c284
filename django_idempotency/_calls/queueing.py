"""Queueing a call of a `once` function."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from .. import _ids, _settings
from .._clock import UtcNow
from .._encryption import Seal
from .._engine import calling, tenants, values
from .._engine.context import callers
from .._engine.functions import Function
from .._engine.operation import Operation
from .._engine.rules import DURATION
from .._engine.transactions import aliases_in_transaction, in_transaction, when_committed
from .._text import dotted_name
from ..models import QueuedCall, Record
from . import registry
from .handing_over import hand_over_early
from .inserting import Times, insert
from .schedule import pause_after

_MAX_ARGUMENT_BYTES = 1024 * 1024


def queue(function: Function, delay: timedelta, args: tuple, kwargs: dict[str, Any]) -> None:
    _require_importable(function)
    _require_valid_delay(function, delay)
    function.require_fit(args, kwargs)
    arguments = _encoded(args, kwargs)
    operation = calling.operation_of(function, args, kwargs)
    _require_same_transaction(operation)
    _require_not_running(operation)
    is_handed_over_early = _settings.queue() is not None and not delay
    call_id = _new_id(operation.alias)
    columns = _columns(call_id, function, operation, arguments)
    columns["handovers"] = "1" if is_handed_over_early else "0"
    hand_over_in = pause_after(1) if is_handed_over_early else delay
    insert(operation.alias, columns, Times(delay, hand_over_in, _retention_began(operation)))
    _count_as_effect(operation.alias, call_id)
    if is_handed_over_early:
        when_committed(operation.alias, partial(hand_over_early, call_id, function.queue))


def _encoded(args: tuple, kwargs: dict[str, Any]) -> str:
    encoded = values.encode([args, kwargs])
    if len(encoded) > _MAX_ARGUMENT_BYTES:
        raise ValueError(
            f"The arguments of a queued call may take {_MAX_ARGUMENT_BYTES} bytes, and these take "
            f"{len(encoded)}. Save the data, and pass its primary key."
        )
    return encoded.decode()


def _new_id(alias: str) -> str:
    mark = place_mark(alias, tenants.current_schema())
    return _ids.new_id()[: -len(mark)] + mark


def _columns(
    call_id: str, function: Function, operation: Operation, arguments: str
) -> dict[str, str | None]:
    # The fingerprint is stored too: a tuple comes back as a list, and `fingerprint=` may read rows.
    fingerprint = json.dumps(operation.fingerprint)
    return {
        "id": call_id,
        "name": function.name,
        "queue": function.queue,
        "key": operation.key,
        "digest": operation.digest,
        "parent_id": operation.parent_id,
        "module": function.body.__module__,
        "schema_name": tenants.current_schema(),
        "arguments": Seal(operation.digest, call_id).arguments(f"[{fingerprint},{arguments}]"),
    }


def _retention_began(operation: Operation) -> datetime | None:
    """A duplicate of a run that is remembered now must not outlast that run's record."""
    retention = operation.rules.retention
    if not retention:
        return None
    record = Record.objects.using(operation.alias).filter(digest=operation.digest)
    expiry = record.filter(expires_at__gt=UtcNow()).values_list("expires_at", flat=True).first()
    return expiry - retention if expiry else None


def place_mark(alias: str, schema: str) -> str:
    """How an id ends. It spares a task the search of every shard and tenant."""
    checksum = zlib.crc32(f"{alias}:{schema}".encode())
    return f"{checksum % 2**16:04x}"


def _require_importable(function: Function) -> None:
    if not registry.is_top_level(function):
        raise ImproperlyConfigured(
            f"{dotted_name(function.body)} cannot be queued, since a worker could not import it. "
            "Define it at the top level of a module."
        )
    namesake = registry.namesake_of(function)
    if namesake:
        raise ImproperlyConfigured(
            f"{dotted_name(function.body)} cannot be queued, since {namesake} has the same name, "
            f"{function.name!r}, and a worker would run that. Give each its own."
        )


def _require_valid_delay(function: Function, delay: timedelta) -> None:
    if not isinstance(delay, timedelta):
        raise TypeError(f"after() takes a timedelta first, not a {type(delay).__name__}.")
    is_duration, expected = DURATION
    if delay and not is_duration(delay):
        raise ValueError(f"The delay must be zero or {expected}, not {delay!r}.")
    retention = function.rules.retention
    if retention and delay >= retention:
        raise ValueError(
            f"The delay must be shorter than the retention of {function.name}, {retention}: by "
            "then an earlier run with this key would be forgotten."
        )


def _require_not_running(call: Operation) -> None:
    """This run would complete the key, and the queued call would then be dropped as a duplicate."""
    place = (call.digest, call.alias, call.schema_name)
    for caller in callers():
        running = caller.operation
        if (running.digest, running.alias, running.schema_name) == place:
            raise ImproperlyConfigured(
                f"{call.view_name} cannot queue the key that it is running, since that call would "
                "never run. To be tried again later, raise exceptions.RetryAfter(delay)."
            )


def _require_same_transaction(call: Operation) -> None:
    open_on = aliases_in_transaction()
    apart = [alias for alias in open_on if alias != call.alias]
    if call.alias in open_on:
        # It commits with that one. But a caller's receipt must be able to take it back, too.
        of_receipts = {each.operation.alias for each in callers() if each.operation.is_receipt}
        apart = [alias for alias in apart if alias in of_receipts]
    if apart:
        raise ImproperlyConfigured(
            f"A call of {call.view_name} is stored in {call.alias!r}, so it cannot commit with the "
            f"transaction on {apart[0]!r}. Give the function using={apart[0]!r}."
        )


def _count_as_effect(alias: str, call_id: str) -> None:
    """A receipt's calls roll back with it. Any other operation must keep its key."""
    keepers = [
        caller
        for caller in callers()
        if caller.operation.has_key and not caller.operation.is_receipt
    ]
    if not keepers:
        return
    commit = _Commit(alias, call_id)
    when_committed(alias, commit.hear)
    for keeper in keepers:
        keeper.work.queue_call(commit.has_happened)


@dataclass
class _Commit:
    """Neither the hook nor the row tells of it alone.

    A hook is skipped if an earlier one raises, and the row may have been run and deleted.
    """

    alias: str
    call_id: str
    is_heard: bool = False

    def hear(self) -> None:
        self.is_heard = True

    def has_happened(self) -> bool:
        if self.is_heard:
            return True
        if in_transaction(self.alias):
            return False
        return QueuedCall.objects.using(self.alias).filter(pk=self.call_id).exists()
