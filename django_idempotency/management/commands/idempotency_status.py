import json
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from ... import _settings
from ..._backlog import count_everywhere


class Command(BaseCommand):
    help = "Counts the operations and queued calls that may be stuck, for cron and monitors."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print one JSON object.")
        parser.add_argument(
            "--fail-if-older-than",
            type=float,
            metavar="MINUTES",
            help="Exit with status 1 if one of them has been stuck for longer than this.",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        minutes = options["fail_if_older_than"]
        # `minutes < 0` would let NaN through, and then the alert would never fail.
        if minutes is not None and not minutes >= 0:
            raise CommandError("--fail-if-older-than takes zero or more minutes.")
        backlog = count_everywhere(_settings.databases())
        counts = {name: tally.count for name, tally in backlog.tallies.items()}
        if backlog.longest_wait is None:
            self._print(counts, oldest_age_seconds=None, as_json=options["json"])
            return
        seconds = backlog.longest_wait.total_seconds()
        self._print(counts, oldest_age_seconds=int(seconds), as_json=options["json"])
        if minutes is not None and seconds > minutes * 60:
            waited = int(seconds // 60)
            raise CommandError(f"Some work has waited {waited} minute(s) to be finished.")

    def _print(
        self, counts: dict[str, int], *, oldest_age_seconds: int | None, as_json: bool
    ) -> None:
        figures = {**counts, "oldest_age_seconds": oldest_age_seconds}
        if as_json:
            self.stdout.write(json.dumps(figures))
            return
        for name, figure in figures.items():
            shown = "none" if figure is None else figure
            self.stdout.write(f"{name}: {shown}")
