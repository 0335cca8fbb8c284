"""The package's own worker, with each of its attempts shown to the model."""

from functools import partial
from unittest import mock

from django.db import connection

from django_idempotency._calls import lanes, running

from .model import Call


def settling_ties():
    """Calls that are due together come in their order on disk, which no seed fixes."""
    due_calls = lanes.Lane.due_calls

    def in_a_fixed_order(lane):
        calls = due_calls(lane)
        return calls.order_by(*calls.query.order_by, "id")

    return mock.patch.object(lanes.Lane, "due_calls", in_a_fixed_order)


def watching_the_worker(keys):
    return mock.patch.object(running, "run", partial(_attempt, running.run, keys))


def _attempt(run, keys, queued, function, watcher):
    world = connection.world
    world.record("operations: queued calls", queued.key)
    supervised = world.worker.supervised
    if supervised:
        run = partial(supervised.run, run)
    for other in world.stalled():
        if other.supervised:
            other.supervised.require_not_taken(queued)
    if queued.key not in keys:
        return run(queued, function, watcher)
    key = keys[queued.key]
    call = Call(world, key, is_held=bool(supervised))
    with call.in_flight():
        outcome = run(queued, function, watcher)
    world.record("queued calls done" if outcome.is_done else "queued calls kept", key.name)
    key.was_troubled |= not outcome.is_done
    if outcome.is_done and call.has_run:
        call.succeeded(call.result)
    return outcome
