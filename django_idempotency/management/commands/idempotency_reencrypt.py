import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections, transaction
from django.db.models import Model, QuerySet, Value
from django.db.models.functions import Length

from ... import _settings
from ..._encryption import CannotDecrypt, Seal, key_id, keyring
from ..._engine.transactions import with_retries
from ...models import QueuedCall, Reconciliation, Record

_MAX_BATCH_SIZE = 10_000
_MAX_BATCH_BYTES = 16 * 1024 * 1024
_SECONDS_BETWEEN_REPORTS = 5

_Model = TypeVar("_Model", bound=Model)

# Each writes a row only if it still holds what was read. The body is not sent back to be
# compared, because it changes only together with its headers, or to NULL.
_REWRITE_RECORD = """
    UPDATE {table}
    SET response_headers = %(headers)s, response_body = %(body)s, fingerprint = %(fingerprint)s
    WHERE {pk} = %(pk)s
        AND command_id = %(command_id)s
        AND response_headers = %(old_headers)s
        AND (response_body IS NULL) = %(had_no_body)s
        AND fingerprint = %(old_fingerprint)s
"""
_REWRITE_AUDIT_ENTRY = """
    UPDATE {table}
    SET response_headers = %(headers)s, response_body = %(body)s
    WHERE {pk} = %(pk)s
        AND command_id = %(command_id)s
        AND response_headers = %(old_headers)s
        AND (response_body IS NULL) = %(had_no_body)s
"""


class Command(BaseCommand):
    help = "Encrypts all that is stored with the first key. Safe to stop, and to run again."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--batch-size", type=int, default=1000, metavar="N", help="Rows per transaction."
        )
        parser.add_argument("--database", metavar="ALIAS", help="Only this database.")

    def handle(self, *args: Any, database: str | None, batch_size: int, **options: Any) -> None:
        try:
            aliases = _settings.chosen_databases(database)
            first_id = keyring().first_id
        except (ImproperlyConfigured, ValueError) as error:
            raise CommandError(error) from error
        if not first_id:
            raise CommandError("IDEMPOTENCY_ENCRYPTION_KEYS has no key to encrypt with.")
        if not 1 <= batch_size <= _MAX_BATCH_SIZE:
            raise CommandError(f"The batch size must be from 1 to {_MAX_BATCH_SIZE}.")

        read = 0
        rewritten = 0
        unopened: Counter[str] = Counter()
        next_report = time.monotonic()
        for alias in aliases:
            for batch in reseal(alias, batch_size):
                read += batch.read
                rewritten += batch.rewritten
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
    """The encrypted columns of a record or an audit entry, and those that identify it."""

    pk: UUID
    digest: UUID
    command_id: UUID
    fingerprint: str
    response_headers: str
    response_body: bytes | None


class _Change(NamedTuple):
    old: _Stored
    new: _Stored


def reseal(alias: str, batch_size: int) -> Iterator[Tally]:
    """Encrypt one database's rows with the first key. Yields a tally as each batch commits."""
    for records in _batches(Record.objects.using(alias), batch_size, "response_body"):
        yield _reseal_responses(records)
    for entries in _batches(Reconciliation.objects.using(alias), batch_size, "response_body"):
        # An audit entry has no fingerprint. An empty one lets it be read like a record.
        yield _reseal_responses(entries.annotate(fingerprint=Value("")))
    for calls in _batches(QueuedCall.objects.using(alias), batch_size, "arguments"):
        yield _reseal_calls(calls)


def _batches(table: QuerySet[_Model], size: int, largest_column: str) -> Iterator[QuerySet[_Model]]:
    """Ranges of primary keys, each of at most `size` rows and small enough to hold in memory."""
    rest = table
    while True:
        lengths = list(rest.order_by("pk").values_list("pk", Length(largest_column))[:size])
        if not lengths:
            return
        last_pk = _last_that_fits(lengths)
        yield rest.filter(pk__lte=last_pk)
        rest = table.filter(pk__gt=last_pk)


def _last_that_fits(lengths: list[tuple[UUID, int | None]]) -> UUID:
    """The primary key at which a batch ends. It takes the first row however large that is."""
    last_pk, _length = lengths[0]
    total = 0
    for pk, length in lengths:
        total += length or 0
        if total > _MAX_BATCH_BYTES:
            break
        last_pk = pk
    return last_pk


def _reseal_responses(batch: QuerySet[Record | Reconciliation]) -> Tally:
    rewritten = 0
    while True:
        rows = [_Stored(*columns) for columns in batch.order_by("pk").values_list(*_Stored._fields)]
        changes = []
        unopened = []
        for row in rows:
            try:
                resealed = _under_first_key(row)
            except CannotDecrypt as error:
                unopened.append(str(error))
                continue
            if resealed:
                changes.append(_Change(old=row, new=resealed))
        written = 0
        if changes:
            written = with_retries(batch.db, partial(_rewrite, batch, changes))
        rewritten += written
        if written == len(changes):
            return Tally(len(rows), rewritten, unopened)
        # A row changed after it was read, so the batch is read again. If its response was erased,
        # its fingerprint still has to be encrypted.


def _reseal_calls(batch: QuerySet[QueuedCall]) -> Tally:
    """A call's arguments never change, so there is nothing to compare."""
    calls = list(batch.only("digest", "arguments", "failure_details"))
    changed = []
    unopened = []
    for call in calls:
        seal = Seal(call.digest, call.pk)
        try:
            plain = seal.open_arguments(call.arguments)
            _reseal_failure_details(batch, call, seal)
        except CannotDecrypt as error:
            unopened.append(str(error))
            continue
        if key_id(call.arguments) != keyring().first_id:
            call.arguments = seal.arguments(plain)
            changed.append(call)
    with_retries(batch.db, partial(batch.bulk_update, changed, ["arguments"], batch_size=100))
    return Tally(len(calls), len(changed), unopened)


def _reseal_failure_details(batch: QuerySet[QueuedCall], call: QueuedCall, seal: Seal) -> None:
    """Unless a newer failure has replaced them meanwhile."""
    stored = call.failure_details
    if stored and key_id(stored) != keyring().first_id:
        resealed = seal.failure_details(seal.open_failure_details(stored))
        as_read = batch.filter(pk=call.pk, failure_details=stored)
        with_retries(batch.db, partial(as_read.update, failure_details=resealed))


def _under_first_key(row: _Stored) -> _Stored | None:
    """The row encrypted with the first key, or None if it already is."""
    seal = Seal.of(row)
    # It is decrypted even if it needs no change, so that a run checks every row.
    fingerprint = seal.open_fingerprint(row.fingerprint)
    headers, body = seal.open_response(row.response_headers, row.response_body)
    key_ids = []
    if fingerprint:
        key_ids.append(key_id(row.fingerprint))
    if row.response_body is not None:
        key_ids.append(key_id(row.response_headers))
    if all(each == keyring().first_id for each in key_ids):
        return None
    sealed_headers, sealed_body = seal.response(headers, body)
    return row._replace(
        fingerprint=seal.fingerprint(fingerprint),
        response_headers=sealed_headers,
        response_body=sealed_body,
    )


def _rewrite(batch: QuerySet[Record | Reconciliation], changes: list[_Change]) -> int:
    """Write the changes, and count those written. The ORM would build a statement for each."""
    connection = connections[batch.db]
    meta = batch.model._meta
    template = _REWRITE_RECORD if batch.model is Record else _REWRITE_AUDIT_ENTRY
    sql = template.format(table=meta.db_table, pk=meta.pk.column).strip()
    parameters = [
        {
            "pk": meta.pk.get_db_prep_value(old.pk, connection),
            "command_id": meta.pk.get_db_prep_value(old.command_id, connection),
            "old_headers": old.response_headers,
            "old_fingerprint": old.fingerprint,
            "had_no_body": old.response_body is None,
            "headers": new.response_headers,
            "fingerprint": new.fingerprint,
            "body": new.response_body,
        }
        for old, new in changes
    ]
    with transaction.atomic(batch.db), connection.cursor() as cursor:
        cursor.executemany(sql, parameters)
        return cursor.rowcount
