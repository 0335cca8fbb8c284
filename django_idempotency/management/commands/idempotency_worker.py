from contextlib import suppress
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from ... import _settings
from ..._calls.sweeping import Sweep
from ..._worker.stopping import on_stop_signal, restore_handlers
from ..._worker.supervisor import Supervisor

_PROCESSES = 8


class Command(BaseCommand):
    help = "Runs the calls that later() and after() queued, or hands them to IDEMPOTENCY_QUEUE."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--processes",
            type=int,
            metavar="N",
            help=f"How many calls run at a time: {_PROCESSES} by default, and 1 on SQLite.",
        )
        parser.add_argument(
            "--queue",
            action="append",
            default=[],
            metavar="NAME",
            help="Serve only this queue. It may be repeated. Calls without one are in 'default'.",
        )
        parser.add_argument(
            "--once", action="store_true", help="Serve what is due, in this process, and exit."
        )

    def handle(
        self, *args: Any, processes: int | None, queue: list[str], once: bool, **options: Any
    ) -> None:
        if processes is not None and processes < 1:
            raise CommandError("--processes takes 1 or more.")
        queues = [queue] if isinstance(queue, str) else queue  # From call_command().
        if once:
            self._serve_once(queues)
            return
        supervisor = Supervisor(processes or _default_processes(), queues, self._say)
        with on_stop_signal(supervisor.stop):
            supervisor.run()

    def _serve_once(self, queues: list[str]) -> None:
        self._is_stopping = False
        with on_stop_signal(self._stop_after_this_call):
            sweep = Sweep(
                queues=queues, is_stopping=lambda: self._is_stopping, closes_connections=True
            )
            sweep.serve_all()

    def _stop_after_this_call(self) -> None:
        self._is_stopping = True
        restore_handlers()
        self._say("Stopping after the call in hand. A second signal ends it.")

    def _say(self, news: str) -> None:
        with suppress(OSError):  # A closed pipe must not cost the calls in hand.
            self.stderr.write(news)
            self.stderr.flush()


def _default_processes() -> int:
    """SQLite has one writer."""
    has_sqlite = any(connections[alias].vendor == "sqlite" for alias in _settings.databases())
    return 1 if has_sqlite else _PROCESSES
