import signal
import threading
import time
from contextlib import ExitStack
from typing import Any

from django.core.management.base import BaseCommand, CommandParser
from django.db import Error, close_old_connections, connections

from ... import _settings
from ..._engine import worker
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
            worker.import_functions()
            while not self._is_stopping:
                if not sum(map(self._serve, _settings.databases())):
                    close_old_connections()
                    time.sleep(_IDLE_SECONDS)

    def _stop(self, number: int, frame: object) -> None:
        """The call in hand is finished first."""
        self._is_stopping = True

    def _serve(self, alias: str) -> int:
        try:
            return worker.serve_round(alias, set(), lambda: self._is_stopping)
        except Error as error:  # It may be restarting, and the other databases must not wait.
            self.stderr.write(f"The database {alias!r} raised {dotted_name(error)}. Trying again.")
            connections[alias].close()
            return 0


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
