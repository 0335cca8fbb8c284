"""Hands a call's id to the project's own queue.

The table stays the truth, so a message may be lost, late or repeated.
"""

import logging
import time
from functools import partial

from .. import _settings, signals
from .._engine.transactions import aliases_in_transaction, when_committed
from .._text import dotted_name

# For each queue, a time that runs ahead of the clock as this process's requests wait for it.
_overdrawn_until: dict[object, float] = {}
_CREDIT_SECONDS = 1


def hand_over(call_id: str) -> bool:
    hand = _settings.queue()
    assert hand
    try:
        hand(call_id)
    except Exception as error:
        signals._raise_if_time_limit(error)
        message = "the queue did not take the call %s (%s); the worker will hand it over again"
        signals._log(logging.WARNING, message, call_id, dotted_name(error))
        return False
    return True


def hand_over_early(call_id: str) -> None:
    """Requests spend at most half their time on a slow queue, and a tenth on one that fails."""
    open_on = aliases_in_transaction()
    if open_on:  # A queue's failed INSERT would roll that transaction back.
        when_committed(open_on[0], partial(hand_over_early, call_id))
        return
    queue = _settings.queue()
    began = time.monotonic()
    overdrawn_until = _overdrawn_until.get(queue, 0)
    if overdrawn_until >= began + _CREDIT_SECONDS:
        return  # The worker will hand it over.
    weight = 2 if hand_over(call_id) else 10
    cost = weight * (time.monotonic() - began)
    _overdrawn_until[queue] = max(_overdrawn_until.get(queue, 0), began) + cost
