"""Functions that do what their second argument says. They and the tests meet in a folder."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path

from django.db import connections
from django.utils import timezone, translation

from django_idempotency import current, once
from tests.app.models import Entry
from tests.support.servers import wait_until

tenant = ContextVar("tenant", default=None)


def folder():
    return Path(os.environ["MEETING_PLACE"])


def log(name, line):
    with open(folder() / name, "a") as file:
        file.write(f"{line}\n")


def lines(name):
    path = folder() / name
    return path.read_text().splitlines() if path.exists() else []


def started():
    """The key of each run so far."""
    return [line.split()[0] for line in lines("starts")]


def process_of(key):
    return {line.split()[0]: int(line.split()[1]) for line in lines("starts")}[key]


def open_gate():
    (folder() / "gate").touch()


def wait_at_gate():
    wait_until((folder() / "gate").exists, "the gate to open")


def hang_with_a_child():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    log("children", child.pid)
    wait_at_gate()


def raise_(error):
    raise error


def soil():
    log("seen", [translation.get_language(), timezone.get_current_timezone_name(), tenant.get()])
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    tenant.set("acme")


def use_multiprocessing():
    with multiprocessing.Pool(2) as pool:  # Leaving the block sends its processes SIGTERM.
        pool.apply_async(signal.pause)
        return pool.apply(abs, [-1])


def note_connection():
    log("connected", connections["other"].connection is not None)
    connections["other"].ensure_connection()


ACTS = {
    "nothing": lambda: None,
    "write": lambda: Entry.objects.create().pk,
    "wait": wait_at_gate,
    "wait in a step": lambda: current().step("pay", wait_at_gate, mode="reservation"),
    "hang with a child": hang_with_a_child,
    "raise": lambda: raise_(ValueError("No such PaymentMethod")),
    "exit": lambda: sys.exit(3),
    "be cancelled": lambda: raise_(asyncio.CancelledError()),
    "exit hard": lambda: os._exit(3),
    "be killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "soil": soil,
    "begin": lambda: connections["default"].cursor().execute("BEGIN") and None,
    "use multiprocessing": use_multiprocessing,
    "note connection": note_connection,
    "leave a thread": lambda: threading.Thread(target=wait_at_gate).start(),
}


def _act(key, act="nothing", database="default"):
    assert threading.current_thread() is threading.main_thread()
    log("starts", f"{key} {os.getpid()}")
    return ACTS[act]()


def _function(name, mode, **options):
    return once(f"supervised {name}", key=lambda key, *args: key, mode=mode, **options)(_act)


MODES = ("receipt", "reservation", "resumable")
BY_MODE = {mode: _function(mode, mode) for mode in MODES}
WITH_SHORT_LEASE = {
    mode: _function(f"{mode} with a short lease", mode, abandon_after=timedelta(seconds=1))
    for mode in MODES
}
receipt, reservation, resumable = BY_MODE.values()
limited = _function("limited", "reservation", time_limit=timedelta(seconds=1))
impatient = _function("impatient", "receipt", give_up_after=timedelta(minutes=10))
sharded = _function("sharded", "reservation", using=lambda key, act, database: database)
ordered = _function("ordered", "reservation", serial_by=lambda key, *args: key[0])
other = _function("other", "reservation")
