"""A resumable function whose body a test can replace, and ways to stall it."""

import threading
from contextlib import contextmanager
from datetime import timedelta

from django_idempotency import current, once
from django_idempotency.models import Reservation
from tests.app.models import Entry

from .concurrency import PATIENCE, in_thread


def resumable(body, **options):
    """Attempts at one operation. Each runs `body`, or the one that it is given."""

    @once("checkout", key=lambda _: "k", fingerprint=lambda _: None, mode="resumable", **options)
    def checkout(run):
        return run(current())

    return lambda instead=None: checkout(instead or body)


def write(owner=""):
    return Entry.objects.create(owner=owner).pk


def fail():
    raise TimeoutError


def operation():
    return Reservation.objects.get(operation_id=None)


def step(name):
    return Reservation.objects.get(step_name=name)


A_WHILE = timedelta(seconds=PATIENCE)


@contextmanager
def stalled(start):
    """Runs `start(stall)` in a thread, and keeps it inside `stall()` during the block."""
    entered, released = threading.Event(), threading.Event()

    def stall():
        entered.set()
        assert released.wait(PATIENCE)

    future = in_thread(start, stall)
    future.add_done_callback(lambda future: entered.set())
    assert entered.wait(PATIENCE)
    assert not future.done(), future.result()
    try:
        yield future
    finally:
        released.set()
        future.exception(PATIENCE)
