import json
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from ... import _settings
from ..._backlog import _backlog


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
        if minutes is not None and not minutes >= 0:
            raise CommandError("--fail-if-older-than takes zero or more minutes.")
        found = _backlog(_settings.databases(), every_schema=True)
        age = None if found.oldest is None else found.oldest.total_seconds()
        figures = {name: count for name, count in vars(found).items() if name != "oldest"}
        figures["oldest_age_seconds"] = None if age is None else int(age)
        if options["json"]:
            self.stdout.write(json.dumps(figures))
        else:
            for name, figure in figures.items():
                self.stdout.write(f"{name}: {'none' if figure is None else figure}")
        if minutes is not None and age is not None and age > minutes * 60:
            raise CommandError(f"Some work has waited {int(age // 60)} minute(s) to be finished.")
