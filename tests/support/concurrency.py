"""Real threads and processes, ordered by events and barriers."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import Future
from contextlib import contextmanager

from django.db import connections

from .api import create

# Only ever reached when a test fails.
PATIENCE = 60
fork = multiprocessing.get_context("fork")


def in_thread(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            try:
                result = function(*args, **kwargs)
            finally:
                connections.close_all()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    threading.Thread(target=run, daemon=True).start()
    return future


def at_once(*functions):
    barrier = threading.Barrier(len(functions))

    def run(function):
        barrier.wait(PATIENCE)
        return function()

    futures = [in_thread(run, function) for function in functions]
    return [future.result(PATIENCE) for future in futures]


@contextmanager
def held_in_handler(handler, send, then=create):
    """Keep one request inside its handler for the length of the block. Gives its future."""
    entered, released, usual = threading.Event(), threading.Event(), handler.act

    def hold(request):
        handler.act = usual
        entered.set()
        assert released.wait(PATIENCE)
        return then(request)

    handler.act = hold
    future = in_thread(send)
    future.add_done_callback(lambda future: entered.set())
    assert entered.wait(PATIENCE)
    assert not future.done(), f"The request never reached its handler: {future.result()}"
    try:
        yield future
    finally:
        released.set()
        future.result(PATIENCE)


def start_process(function):
    connections.close_all()  # A child must not share its parent's sockets.
    process = fork.Process(target=function, daemon=True)
    process.start()
    return process


def die(*args):
    os.kill(os.getpid(), signal.SIGKILL)


def killed_in_handler(handler, send, after=create):
    """Send the request from a process that gets SIGKILL once `after` has run in the handler."""

    def run():
        handler.act = lambda request: die(after(request))
        send()

    process = start_process(run)
    process.join(PATIENCE)
    assert process.exitcode == -signal.SIGKILL
