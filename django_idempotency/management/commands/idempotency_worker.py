import signal
import threading
import time
from contextlib import ExitStack
from typing import Any

from django.core.management.base import BaseCommand, CommandParser
from django.db import close_old_connections, connections

from ..._calls import registry, worker
from ..._text import dotted_name

_IDLE_SECONDS = 1


class Command(BaseCommand):
    help = "Runs the calls that later() and after() queued, or hands them to IDEMPOTENCY_QUEUE."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--once", action="store_true", help="Serve what is due, and exit.")

    def handle(self, *args: Any, once: bool, **options: Any) -> None:
        self._is_stopping = False
        with ExitStack() as handlers:
            for number in (signal.SIGTERM, signal.SIGINT) if _is_main_thread() else ():
                handlers.callback(signal.signal, number, signal.signal(number, self._stop))
            if once:
                worker.serve_all(lambda: self._is_stopping)
                return
            registry.import_functions()
            while not self._is_stopping:
                if not self._serve_round():
                    time.sleep(_IDLE_SECONDS)

    def _stop(self, number: int, frame: object) -> None:
        """The call in hand is finished first."""
        self._is_stopping = True

    def _serve_round(self) -> bool:
        close_old_connections()
        sweep = worker.Sweep(lambda: self._is_stopping)
        was_busy = sweep.serve_round()
        for (alias, schema), error in sweep.outages.items():
            place = f"{alias}.{schema}" if schema else alias
            self.stderr.write(f"The database {place!r} raised {dotted_name(error)}. Trying again.")
            connections[alias].close()  # After a failover it may still work, but only to read.
        return was_busy


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
