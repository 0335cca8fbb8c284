"""The functions that the benchmark queues."""

import os
import signal
import time
from datetime import timedelta

from django_idempotency import once

from .jobs import work


@once("benchmark.call", key=lambda key, seconds=0: key, mode="receipt")
def call(key, seconds=0):
    work(seconds)


@once("benchmark.other", key=str, mode="receipt")
def other(key):
    pass


@once("benchmark.notify", key=lambda key, _: key, serial_by=lambda _, line: line, mode="receipt")
def notify(key, merchant):
    if merchant == "down":
        raise ConnectionError
    work(0)


@once(
    "benchmark.mishap",
    key=lambda key, kind: key,
    mode="resumable",
    time_limit=timedelta(seconds=1),
    give_up_after=timedelta(seconds=1),
)
def mishap(key, kind):
    if kind == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "hangs":
        time.sleep(60)
    if kind == "raises":
        raise ValueError(key)
