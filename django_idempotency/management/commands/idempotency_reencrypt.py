import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections, transaction
from django.db.models import Value
from django.db.models.functions import Length

from ... import _settings
from ..._encryption import CannotDecrypt, Seal, key_id, keyring
from ..._engine.transactions import with_retries
from ...models import QueuedCall, Reconciliation, Record

_MAX_BATCH_SIZE = 10_000
_MAX_BATCH_BYTES = 16 * 1024 * 1024
_SECONDS_BETWEEN_REPORTS = 5


class Command(BaseCommand):
    help = "Encrypts all that is stored with the first key. Safe to stop, and to run again."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--batch-size", type=int, default=1000, metavar="N", help="Rows per transaction."
        )
        parser.add_argument("--database", metavar="ALIAS", help="Only this database.")

    def handle(self, *args: Any, database: str | None, batch_size: int, **options: Any) -> None:
        try:
            aliases, first_id = _settings.chosen_databases(database), keyring().first_id
        except (ImproperlyConfigured, ValueError) as error:
            raise CommandError(error) from error
        if not first_id:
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

        self.stdout.write(f"Encrypted {rewritten} of {read} row(s) with the key {first_id}.")
        if unopened:
            reasons = "".join(f"\n{count}: {why}" for why, count in unopened.items())
            raise CommandError(f"Skipped {unopened.total()} row(s) that no key opens.{reasons}")


class Tally(NamedTuple):
    read: int
    rewritten: int
    # For each row that no key opens, why not.
    unopened: list[str]


class _Stored(NamedTuple):
    pk: UUID
    digest: UUID
    command_id: UUID
    fingerprint: str
    response_headers: str
    response_body: bytes | None


def reseal(alias: str, batch_size: int) -> Iterator[Tally]:
    """One tally for each batch, once that has committed."""
    records = Record.objects.using(alias)
    entries = Reconciliation.objects.using(alias).annotate(fingerprint=Value(""))
    for table in (records, entries):
        yield from map(_reseal, _batches(table, batch_size, "response_body"))
    calls = QueuedCall.objects.using(alias)
    yield from map(_reseal_calls, _batches(calls, batch_size, "arguments"))


def _batches(table: Any, size: int, largest_column: str) -> Iterator[Any]:
    rest = table
    while heads := list(rest.order_by("pk").values_list("pk", Length(largest_column))[:size]):
        totals = accumulate(length or 0 for _, length in heads)
        fitting = max(1, sum(total <= _MAX_BATCH_BYTES for total in totals))
        last = heads[fitting - 1][0]
        yield rest.filter(pk__lte=last)
        rest = table.filter(pk__gt=last)


def _reseal(batch: Any) -> Tally:
    rewritten = 0
    while True:
        rows = [*map(_Stored._make, batch.order_by("pk").values_list(*_Stored._fields))]
        changes, unopened = [], []
        for row in rows:
            try:
                if fresh := _under_first_key(row):
                    changes.append((row, fresh))
            except CannotDecrypt as error:
                unopened.append(str(error))
        written = with_retries(batch.db, partial(_rewrite, batch, changes)) if changes else 0
        rewritten += written
        # Else one changed meanwhile. If its response was erased, its fingerprint is still to do.
        if written == len(changes):
            return Tally(len(rows), rewritten, unopened)


def _reseal_calls(batch: Any) -> Tally:
    """A call's arguments never change, so there is nothing to compare."""
    calls, changed, unopened = list(batch.only("digest", "arguments")), [], []
    for call in calls:
        seal = Seal(call.digest, call.pk)
        try:
            plain = seal.open_arguments(call.arguments)
        except CannotDecrypt as error:
            unopened.append(str(error))
        else:
            if key_id(call.arguments) != keyring().first_id:
                call.arguments = seal.arguments(plain)
                changed.append(call)
    with_retries(batch.db, partial(batch.bulk_update, changed, ["arguments"], batch_size=100))
    return Tally(len(calls), len(changed), unopened)


def _under_first_key(row: _Stored) -> _Stored | None:
    """None if it is so already. It is opened all the same, so that a run checks every row."""
    seal = Seal.of(row)
    fingerprint = seal.open_fingerprint(row.fingerprint)
    response = seal.open_response(row.response_headers, row.response_body)
    sealed_with = {key_id(row.fingerprint)} if fingerprint else set()
    if row.response_body is not None:
        sealed_with.add(key_id(row.response_headers))
    if sealed_with <= {keyring().first_id}:
        return None
    return _Stored(*row[:3], seal.fingerprint(fingerprint), *seal.response(*response))


def _rewrite(batch: Any, changes: list[tuple[_Stored, _Stored]]) -> int:
    """Write each row only if it still holds what was read. The ORM would build a statement each.

    A body is not sent back to be compared: it changes only with its headers, or to NULL.
    """
    connection, meta = connections[batch.db], batch.model._meta
    texts = ["response_headers", *(["fingerprint"] if batch.model is Record else [])]
    equal = [f"{name} = %s" for name in texts]
    sql = (
        f"UPDATE {meta.db_table} SET {', '.join(equal)}, response_body = %s "
        f"WHERE {' AND '.join(equal)} AND {meta.pk.column} = %s AND command_id = %s "
        "AND (response_body IS NULL) = %s"
    )
    as_id = partial(meta.pk.get_db_prep_value, connection=connection)
    rows = [
        [getattr(new, name) for name in (*texts, "response_body")]
        + [getattr(old, name) for name in texts]
        + [as_id(old.pk), as_id(old.command_id), old.response_body is None]
        for old, new in changes
    ]
    with transaction.atomic(batch.db), connection.cursor() as cursor:
        cursor.executemany(sql, rows)
        return cursor.rowcount
