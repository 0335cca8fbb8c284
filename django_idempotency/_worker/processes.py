"""A child of the supervisor: starting it, talking to it, and ending it.

A spawned child imports this module before Django is set up, so it may import no model.
"""

import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakSet

import django
from django.apps import apps
from django.db import connections
from django.utils.module_loading import import_string

from .stopping import on_stop_signal

# How long a child gets to exit, and how long an orphan outlives the limit of its work.
GRACE_SECONDS = 5
_SECONDS_TO_START = 300
_READY = "ready"
_HAS_PROCESS_GROUPS = hasattr(os, "setsid")
# A forked child must close these, or its siblings would not notice that the supervisor has gone.
_supervisors_ends: WeakSet[Connection] = WeakSet()
# In a child: when it ends itself.
_own_deadline = math.inf


class Child:
    """The supervisor's view of one."""

    def __init__(self, server: str, *arguments: object) -> None:
        """`server` is the path of a class. The child makes one, and passes it each message."""
        self.pipe, far_end = multiprocessing.Pipe()
        _supervisors_ends.add(self.pipe)
        self._process = multiprocessing.Process(target=_main, args=(far_end, server, arguments))
        with far_end:
            self._process.start()
        self.is_ready = False
        # It is killed at this time, for this reason.
        self._deadline = time.monotonic() + _SECONDS_TO_START
        self._why_overdue = "its process did not start"
        self._why_killed = ""

    @property
    def is_idle(self) -> bool:
        return self.is_ready and not self.pipe.closed

    def send(self, message: object) -> None:
        with suppress(OSError):  # It has died, and `cause_of_death` will tell.
            self.pipe.send(message)

    def receive(self) -> Any:
        """Its next message, or None if there is nothing to act on."""
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.dismiss()
            return None
        if message != _READY:
            return message
        self.is_ready = True
        self.kill_at(math.inf, "")
        return None

    def last_messages(self) -> Iterator[Any]:
        while not self.pipe.closed and self.pipe.poll():
            yield self.receive()

    def dismiss(self) -> None:
        """It exits once it finds its pipe closed."""
        if not self.pipe.closed:
            self.pipe.close()
            self.kill_at(time.monotonic() + GRACE_SECONDS, "its process stopped answering")

    def kill_at(self, deadline: float, why: str) -> None:
        self._deadline = deadline
        self._why_overdue = why

    def kill(self, why: str) -> None:
        """With its own children."""
        self._why_killed = self._why_killed or why
        self._kill_group()
        self._process.kill()

    def cause_of_death(self) -> str:
        """Empty while it lives. Call it often, since it also kills a child that is overdue."""
        code = self._process.exitcode
        if code is None:
            if time.monotonic() >= self._deadline:
                self.kill(self._why_overdue)
            return ""
        self._kill_group()
        if code < 0:
            return self._why_killed or f"its process was killed by {_name_of_signal(-code)}"
        return self._why_killed or f"its process exited with status {code}"

    def close(self) -> None:
        """Once it is dead."""
        self.pipe.close()
        self._process.close()

    def _kill_group(self) -> None:
        if _HAS_PROCESS_GROUPS and self._process.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _name_of_signal(number: int) -> str:
    if number in list(signal.Signals):
        return signal.Signals(number).name
    return f"signal {number}"


# In the child


def _main(pipe: Connection, server: str, arguments: tuple[object, ...]) -> None:
    for inherited in list(_supervisors_ends):
        inherited.close()
    if _HAS_PROCESS_GROUPS:
        os.setsid()
    threading.Thread(target=_watch_own_deadline, daemon=True).start()
    # A service manager may signal every process, and it is for the supervisor to stop this one.
    with on_stop_signal(lambda: None):
        if not apps.ready:
            django.setup()
        serve = import_string(server)(pipe, *arguments)
        tell(pipe, _READY)
        for message in _messages(pipe):
            tell(pipe, serve(message))
            die_after(None)
        die_after(0)  # A thread that a call has left must not keep this process alive.
        connections.close_all()


def _messages(pipe: Connection) -> Iterator[Any]:
    with suppress(EOFError, OSError):
        while True:
            yield pipe.recv()


def tell(pipe: Connection, message: object) -> None:
    with suppress(OSError):  # The supervisor has gone, but the work in hand is still finished.
        pipe.send(message)


def die_after(seconds: float | None) -> None:
    """The supervisor acts first, so this matters only if that has been killed."""
    global _own_deadline
    _own_deadline = math.inf if seconds is None else time.monotonic() + seconds + GRACE_SECONDS


def _watch_own_deadline() -> None:
    while time.monotonic() < _own_deadline:
        time.sleep(1)
    if _HAS_PROCESS_GROUPS:
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def close_connections(alias: str) -> None:
    """With those in its pool."""
    connection = connections[alias]
    connection.close()
    if getattr(connection, "pool", None):
        connection.close_pool()  # type: ignore[attr-defined]
