import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db.models import F

from ... import _settings
from ..._accounting import default_operator
from ..._backlog import not_told_to_wait
from ..._clock import UtcNow
from ..._engine.transactions import reconnect_if_lost
from ..._phases import REPLAYABLE, Phase
from ..._text import dotted_name
from ...exceptions import InProgress
from ...models import RecordQuerySet, Reservation
from ...reconciliation import StateChanged, WorkerMayBeRunning

_OUTCOMES = ("released", "completed", "left", "skipped", "failed")


class _Waiting(NamedTuple):
    reservation: Reservation
    is_interrupted: bool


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

        reconciler = _settings.reconciler()
        if reconciler is None:
            raise CommandError("Set IDEMPOTENCY_RECONCILER to a callable(reservation).")
        totals: Counter[str] = Counter()
        for reservation, _is_interrupted in reservations:
            outcome = self._reconcile(reconciler, reservation)
            self._report(reservation, outcome)
            totals[outcome] += 1
        self.stdout.write(", ".join(f"{totals[outcome]} {outcome}" for outcome in _OUTCOMES) + ".")
        if totals["failed"]:
            raise CommandError(f"The reconciler raised for {totals['failed']} reservation(s).")

    def _list(self, reservations: Iterator[_Waiting]) -> None:
        indeterminate = 0
        interrupted = 0
        for reservation, is_interrupted in reservations:
            if is_interrupted:
                interrupted += 1
                self._report(reservation, reservation.failure or Phase.INTERRUPTED)
            else:
                indeterminate += 1
                self._report(reservation, reservation.failure or Phase.ABANDONED)
        self.stdout.write(f"{indeterminate} indeterminate reservation(s).")
        if interrupted:
            self.stdout.write(f"{interrupted} interrupted operation(s).")

    def _reconcile(
        self, reconciler: Callable[[Reservation], object], reservation: Reservation
    ) -> str:
        alias = str(reservation._state.db)
        token = default_operator.set("reconcile_reservations")
        try:
            reconciler(reservation)
        except (StateChanged, WorkerMayBeRunning, InProgress):
            return "skipped"
        except Exception as error:
            # The error's message is left out, because it can quote a credential or a body.
            frames = "".join(traceback.format_tb(error.__traceback__))
            self.stderr.write(f"{frames}{dotted_name(error)} for {reservation.command_id}")
            reconnect_if_lost(alias)
            return "failed"
        finally:
            default_operator.reset(token)
        return _outcome_of(reservation)

    def _report(self, reservation: Reservation, outcome: str) -> None:
        endpoint = f"{reservation.method} {reservation.path}".strip() or reservation.view_name
        self.stdout.write(f"{reservation.command_id}  {endpoint}  {outcome}")


def _outcome_of(before: Reservation) -> str:
    """What the reconciler did, judged by reading the record again."""
    stored = Reservation.objects.using(before._state.db).filter(command_id=before.command_id)
    after = stored.with_phase().only("resume_until").first()
    if after is None:
        return "released"
    if after.phase in (*REPLAYABLE, Phase.EXPIRED):
        return "completed"
    # Releasing a resumable operation keeps its record, and gives it more time to resume.
    if after.resume_until != before.resume_until:
        return "released"
    return "left"


def _waiting(aliases: Sequence[str]) -> Iterator[_Waiting]:
    for alias in aliases:
        records = Reservation.objects.using(alias)
        for reservation in _one_by_one(records.indeterminate()):
            yield _Waiting(reservation, is_interrupted=False)
        # The client's own retry gets the first chance at an interrupted operation.
        interrupted = not_told_to_wait(records).interrupted()
        not_retried = interrupted.filter(abandon_at__lte=UtcNow() - F("abandon_after"))
        for reservation in _one_by_one(not_retried):
            yield _Waiting(reservation, is_interrupted=True)


def _one_by_one(records: RecordQuerySet[Reservation]) -> Iterator[Reservation]:
    """Each is read when its turn comes, since an operator may have settled it by then."""
    digests = list(records.order_by("created_at").values_list("digest", flat=True))
    for digest in digests:
        yield from records.filter(digest=digest)
