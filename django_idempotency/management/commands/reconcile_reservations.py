import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db.models import F

from ... import _settings
from ..._clock import UtcNow
from ..._engine.transactions import reconnect_if_lost
from ..._phases import REPLAYABLE, Phase
from ..._text import dotted_name
from ...exceptions import InProgress
from ...models import Reservation
from ...reconciliation import StateChanged, WorkerMayBeRunning, _default_operator

_OUTCOMES = ("released", "completed", "left", "skipped", "failed")


class Command(BaseCommand):
    help = "Calls IDEMPOTENCY_RECONCILER for each indeterminate or long interrupted record."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--dry-run", action="store_true", help="List them and call nothing.")
        parser.add_argument("--database", metavar="ALIAS", help="Only this database.")

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            reservations = _waiting(_settings.chosen_databases(options["database"]))
        except ValueError as error:
            raise CommandError(error) from error
        if options["dry_run"]:
            self._list(reservations)
            return

        if (reconciler := _settings.reconciler()) is None:
            raise CommandError("Set IDEMPOTENCY_RECONCILER to a callable(reservation).")
        totals: Counter[str] = Counter()
        for _kind, reservation in reservations:
            outcome = self._reconcile(reconciler, reservation)
            self._report(reservation, outcome)
            totals[outcome] += 1
        self.stdout.write(", ".join(f"{totals[outcome]} {outcome}" for outcome in _OUTCOMES) + ".")
        if totals["failed"]:
            raise CommandError(f"The reconciler raised for {totals['failed']} reservation(s).")

    def _list(self, reservations: Iterator[tuple[str, Reservation]]) -> None:
        totals: Counter[str] = Counter()
        for kind, reservation in reservations:
            stopped = kind if kind == "interrupted" else "abandoned"
            self._report(reservation, reservation.failure or stopped)
            totals[kind] += 1
        self.stdout.write(f"{totals['indeterminate']} indeterminate reservation(s).")
        if totals["interrupted"]:
            self.stdout.write(f"{totals['interrupted']} interrupted operation(s).")

    def _reconcile(self, reconciler: Callable[[Any], object], reservation: Reservation) -> str:
        alias = str(reservation._state.db)
        token = _default_operator.set("reconcile_reservations")
        try:
            reconciler(reservation)
        except (StateChanged, WorkerMayBeRunning, InProgress):
            return "skipped"
        except Exception as error:
            # Without its message, which can quote a provider's credential or a body.
            frames = "".join(traceback.format_tb(error.__traceback__))
            self.stderr.write(f"{frames}{dotted_name(error)} for {reservation.command_id}")
            reconnect_if_lost(alias)
            return "failed"
        finally:
            _default_operator.reset(token)
        stored = Reservation.objects.using(alias).filter(command_id=reservation.command_id)
        if (now := stored.with_phase().only("resume_until").first()) is None:
            return "released"
        if now.phase in (*REPLAYABLE, Phase.EXPIRED):
            return "completed"
        return "left" if now.resume_until == reservation.resume_until else "released"

    def _report(self, reservation: Reservation, outcome: str) -> None:
        endpoint = f"{reservation.method} {reservation.path}".strip() or reservation.view_name
        self.stdout.write(f"{reservation.command_id}  {endpoint}  {outcome}")


def _waiting(aliases: Sequence[str]) -> Iterator[tuple[str, Reservation]]:
    for alias in aliases:
        records = Reservation.objects.using(alias)
        # The client's own retry gets the first chance at an interrupted operation.
        forsaken = records.interrupted().filter(abandon_at__lte=UtcNow() - F("abandon_after"))
        for kind, waiting in ("indeterminate", records.indeterminate()), ("interrupted", forsaken):
            # Each is read when its turn comes, since an operator may have settled it by then.
            for digest in list(waiting.order_by("created_at").values_list("digest", flat=True)):
                yield from ((kind, each) for each in waiting.filter(digest=digest))
