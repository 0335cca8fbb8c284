from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser

from ...maintenance import purge_expired


class Command(BaseCommand):
    help = "Deletes the completed idempotency records that are past their retention."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--dry-run", action="store_true", help="Count, but delete nothing.")
        parser.add_argument(
            "--batch-size", type=int, default=1000, metavar="N", help="Records per transaction."
        )
        parser.add_argument("--database", metavar="ALIAS", help="Only this database.")

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            result = purge_expired(
                database=options["database"],
                batch_size=options["batch_size"],
                dry_run=options["dry_run"],
                progress=self._show_progress if self.stdout.isatty() else None,
            )
        except (ImproperlyConfigured, ValueError) as error:
            raise CommandError(error) from error
        verb = "Would delete" if options["dry_run"] else "Deleted"
        self.stdout.write(f"{verb} {result.deleted} expired record(s).")
        if result.audit_entries:
            self.stdout.write(f"{verb} {result.audit_entries} old audit entry(ies).")
        self.stdout.write(
            f"{result.indeterminate} indeterminate reservation(s) wait to be reconciled."
        )

    def _show_progress(self, deleted: int) -> None:
        self.stdout.write(f"Deleted {deleted}...", ending="\r")
        self.stdout.flush()
