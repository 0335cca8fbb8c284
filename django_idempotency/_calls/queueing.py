"""Queueing a call of a `once` function."""

from __future__ import annotations

import json
import zlib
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
from .._engine.transactions import when_committed
from .._text import dotted_name
from ..models import Record
from . import registry
from .effects import count_as_effect, require_same_transaction
from .handing_over import hand_over_early
from .inserting import Times, insert
from .schedule import pause_after

_MAX_ARGUMENT_BYTES = 1024 * 1024


def queue(function: Function, delay: timedelta, args: tuple, kwargs: dict[str, Any]) -> None:
    _require_importable(function)
    function.require_fit(args, kwargs)
    arguments = _encoded(function, args, kwargs)
    operation = calling.operation_of(function, args, kwargs)
    require_same_transaction(operation.alias, function.name)
    _require_not_running(operation)
    is_handed_over_early = _settings.queue() is not None and not delay
    call_id = _new_id(operation.alias)
    columns = _columns(call_id, function, operation, arguments)
    columns["line"] = _line_of(function, args, kwargs)
    columns["handovers"] = "1" if is_handed_over_early else "0"
    hand_over_in = pause_after(1) if is_handed_over_early else delay
    insert(operation.alias, columns, Times(delay, hand_over_in, _retention_began(operation)))
    count_as_effect(operation.alias, call_id, is_insert=True)
    if is_handed_over_early:
        when_committed(operation.alias, partial(hand_over_early, call_id, function.queue))


def _encoded(function: Function, args: tuple, kwargs: dict[str, Any]) -> str:
    encoded = values.encode_arguments(function.body, args, kwargs)
    if len(encoded) > _MAX_ARGUMENT_BYTES:
        raise ValueError(
            f"The arguments of a queued call may take {_MAX_ARGUMENT_BYTES} bytes, and these take "
            f"{len(encoded)}. Save the data, and pass its primary key."
        )
    return encoded.decode()


def _new_id(alias: str) -> str:
    mark = place_mark(alias, tenants.current_schema())
    return _ids.new_ordered_id()[: -len(mark)] + mark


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


def _line_of(function: Function, args: tuple, kwargs: dict[str, Any]) -> str | None:
    parts = function.line_parts(args, kwargs)
    return _ids.line_digest(function.name, tenants.current_schema(), parts) if parts else None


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
    namesakes = registry.namesakes_of(function)
    if namesakes:
        raise ImproperlyConfigured(
            f"{dotted_name(function.body)} cannot be queued, since "
            f"{dotted_name(namesakes[0].body)} has the same name, {function.name!r}, and so the "
            "same keys. Give each its own."
        )


def require_valid_delay(function: Function, delay: timedelta) -> None:
    if function.serial_by:
        raise ImproperlyConfigured(
            f"{function.name} has serial_by, so its calls run in the order of their queueing, and "
            "none can have a delay. Use later(), or queue another function that calls that."
        )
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
