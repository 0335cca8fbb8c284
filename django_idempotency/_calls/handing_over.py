"""Hands a call's id to the project's own queue.

The table stays the truth, so a message may be lost, late or repeated.
"""

import inspect
import logging
import time
from collections.abc import Collection
from functools import partial

from .. import _settings, signals
from .._clock import UtcNow
from .._engine.transactions import aliases_in_transaction, when_committed
from .._text import dotted_name
from .lanes import as_stored, calls_in
from .schedule import pause_after

# For each queue, a time that runs ahead of the clock as this process's requests wait for it.
_overdrawn_until: dict[object, float] = {}
_CREDIT_SECONDS = 1
_BATCH_SIZE = 20
_SECONDS_FOR_A_BATCH = 1


def hand_over_due(alias: str, queue_names: Collection[str]) -> int:
    """Hand a batch over, of the calls whose turn it is. Gives their number."""
    due = calls_in(alias).filter(hand_over_at__lte=UtcNow())
    if queue_names:
        due = due.filter(queue__in=as_stored(queue_names))
    batch = due.order_by("hand_over_at").values_list("pk", "queue", "handovers")[:_BATCH_SIZE]
    deadline = time.monotonic() + _SECONDS_FOR_A_BATCH
    served = 0
    for call_id, queue_name, handovers in batch:
        as_read = due.filter(pk=call_id, handovers=handovers)
        next_time = UtcNow() + pause_after(handovers + 1)
        if as_read.update(hand_over_at=next_time, handovers=handovers + 1):
            _hand_over(str(call_id), queue_name)
        served += 1
        if time.monotonic() > deadline:
            break  # The queue is slow, and the worker must not seem to hang.
    return served


def _hand_over(call_id: str, queue_name: str) -> bool:
    hand = _settings.queue()
    assert hand
    if queue_name and "queue" in inspect.signature(hand).parameters:
        hand = partial(hand, queue=queue_name)  # type: ignore[call-arg]
    try:
        hand(call_id)
    except Exception as error:
        signals._raise_if_time_limit(error)
        message = "the queue did not take the call %s (%s); the worker will hand it over again"
        signals._log(logging.WARNING, message, call_id, dotted_name(error))
        return False
    return True


def hand_over_early(call_id: str, queue_name: str) -> None:
    """Requests spend at most half their time on a slow queue, and a tenth on one that fails."""
    open_on = aliases_in_transaction()
    if open_on:  # A queue's failed INSERT would roll that transaction back.
        when_committed(open_on[0], partial(hand_over_early, call_id, queue_name))
        return
    queue = _settings.queue()
    began = time.monotonic()
    overdrawn_until = _overdrawn_until.get(queue, 0)
    if overdrawn_until >= began + _CREDIT_SECONDS:
        return  # The worker will hand it over.
    weight = 2 if _hand_over(call_id, queue_name) else 10
    cost = weight * (time.monotonic() - began)
    _overdrawn_until[queue] = max(_overdrawn_until.get(queue, 0), began) + cost
