"""Handling SIGTERM and SIGINT, without passing the handler on to what a call forks.

`multiprocessing` ends its processes with SIGTERM, and would wait for ever for one that survived it.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# The handlers that ours has replaced.
_replaced: dict[signal.Signals, Any] = {}


@contextmanager
def on_stop_signal(callback: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is threading.main_thread():
        for number in _STOP_SIGNALS:
            _replaced[number] = signal.signal(number, lambda *args: callback())
    try:
        yield
    finally:
        restore_handlers()


def restore_handlers() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _hold_signals_back() -> None:
    """Python would drop one that reached the new process before its handlers were restored."""
    if _replaced:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


def _let_signals_in() -> None:
    if _replaced:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def _start_without_our_handlers() -> None:
    if _replaced:
        restore_handlers()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_signals_back,
        after_in_parent=_let_signals_in,
        after_in_child=_start_without_our_handlers,
    )
