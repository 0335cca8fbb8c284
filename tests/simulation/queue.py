"""The package's own worker, with each of its attempts shown to the model."""

from functools import partial
from unittest import mock

from django.db import connection

from django_idempotency._calls import running

from .model import Call


def watching_the_worker(keys):
    return mock.patch.object(running, "run", partial(_attempt, running.run, keys))


def _attempt(run, keys, queued, **options):
    world, key = connection.world, keys[queued.key]
    call = Call(world, key)
    key.first_tried = key.first_tried or world.now
    world.record("operations: queued calls", f"{key.name}, call {call.id}")
    with call.in_flight():
        is_done = run(queued, **options)
    world.record("queued calls done" if is_done else "queued calls kept", key.name)
    key.was_troubled |= not is_done
    if is_done and call.has_run:
        call.succeeded(call.result)
    return is_done
