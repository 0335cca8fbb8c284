"""The package's own worker, with each of its attempts shown to the model."""

from functools import partial
from unittest import mock

from django.db import connection

from django_idempotency._calls import running

from .model import Call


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
