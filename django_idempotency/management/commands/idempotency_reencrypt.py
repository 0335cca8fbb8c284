import time
from collections import Counter
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from ... import _settings
from ..._db.resealing import reseal
from ..._keyring import keyring

_MAX_BATCH_SIZE = 10_000
_SECONDS_BETWEEN_REPORTS = 5


class Command(BaseCommand):
    help = "Encrypts every stored result with the first key. Safe to stop, and to run again."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--batch-size", type=int, default=1000, metavar="N", help="Rows per transaction."
        )
        parser.add_argument("--database", metavar="ALIAS", help="Only this database.")

    def handle(self, *args: Any, database: str | None, batch_size: int, **options: Any) -> None:
        try:
            aliases, key_id = _settings.chosen_databases(database), keyring().first_id
        except (ImproperlyConfigured, ValueError) as error:
            raise CommandError(error) from error
        if not key_id:
            raise CommandError("IDEMPOTENCY_ENCRYPTION_KEYS has no key to encrypt with.")
        if not 1 <= batch_size <= _MAX_BATCH_SIZE:
            raise CommandError(f"The batch size must be from 1 to {_MAX_BATCH_SIZE}.")

        read = rewritten = 0
        unopened: Counter[str] = Counter()
        next_report = time.monotonic()
        for alias in aliases:
            for batch in reseal(alias, batch_size):
                read, rewritten = read + batch.read, rewritten + batch.rewritten
                unopened.update(batch.unopened)
                if options["verbosity"] and time.monotonic() >= next_report:
                    next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
                    self.stdout.write(f"Read {read} row(s) so far, and rewrote {rewritten}...")
                    self.stdout.flush()

        self.stdout.write(f"Encrypted {rewritten} of {read} row(s) with the key {key_id}.")
        if unopened:
            reasons = "".join(f"\n{count}: {why}" for why, count in unopened.items())
            raise CommandError(f"Skipped {unopened.total()} row(s) that no key opens.{reasons}")
