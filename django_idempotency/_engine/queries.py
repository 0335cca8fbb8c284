"""The queries on records that the stores, the purge and an operator's decisions share."""

from datetime import timedelta
from typing import Any, TypeAlias
from uuid import UUID

from django.db.models import Case, Q, QuerySet, When

from .._clock import UtcNow
from .._encryption import CannotDecrypt, Seal
from .._phases import FINISHED, OWN_PHASE, UNRESOLVED, Mode, Phase, State, in_phase
from ..models import Record, RecordQuerySet
from .rows import Result, Row

Records: TypeAlias = RecordQuerySet[Record]


def by_key(alias: str | None, digest: UUID | str, condition: Q) -> Records:
    """The key's record, if the condition holds. A write must add none on an indexed column.

    MariaDB would write through that index, and above READ COMMITTED lock the gap in it where new
    records belong. Behind a CASE, a condition leaves it only the primary key.
    """
    record = Record.objects.db_manager(alias).filter(digest=digest)
    if not condition:
        return record
    return record.filter(Case(When(condition, then=True), default=False))


def as_rows(records: Records) -> list[Row]:
    columns = records.values_list(OWN_PHASE, *Row._fields[1:])
    return [Row._make(values) for values in columns]


def opened(row: Row, digest: str) -> Row:
    """With what was sealed in the clear. Raises `CannotDecrypt`."""
    seal = Seal(digest, row.command_id)
    headers, body = seal.open_response(row.response_headers, row.response_body)
    try:
        fingerprint = seal.open_fingerprint(row.fingerprint)
    except CannotDecrypt:
        if body is not None or row.is_unresolved:
            raise
        fingerprint = ""  # There is no result to give, whichever request this is.
    return row._replace(fingerprint=fingerprint, response_headers=headers, response_body=body)


def sealed(seal: Seal, result: Result) -> Result:
    headers, body = seal.response(result.headers, result.body)
    return Result(result.status, headers, body)


def completion(result: Result, retention: timedelta | None, *, hidden: bool) -> dict[str, Any]:
    """The columns of a record that is completed now."""
    return {
        "state": State.COMPLETED,
        "object_hidden": hidden,
        "retention": retention,
        "completed_at": UtcNow(),
        "expires_at": from_now(retention),
        "response_status": result.status,
        "response_headers": result.headers,
        "response_body": result.body,
    }


def from_now(length: timedelta | None) -> Any:
    return None if length is None else UtcNow() + length


def delete_rows(queryset: QuerySet[Any]) -> int:
    """One DELETE with the queryset's conditions.

    If anything listens to the deletion signals, `delete()` selects first and then deletes by
    primary key, which would take a record that had changed in between.
    """
    return queryset._raw_delete(queryset.db)


def finished_steps(operations: QuerySet[Any]) -> Records:
    with_steps = operations.filter(step_names__isnull=False)
    command_ids = list(with_steps.values_list("command_id", flat=True))
    steps = Record.objects.using(operations.db).filter(operation_id__in=command_ids)
    return steps.filter(state__in=FINISHED)


def drop_results_of_steps(operations: Records) -> None:
    finished_steps(operations).update(response_headers="", response_body=None)


def close_steps(alias: str | None, operation_id: UUID | str) -> None:
    """Their operation has ended, so no attempt will finish its resumable steps."""
    steps = Record.objects.using(alias).filter(operation_id=operation_id, mode=Mode.RESUMABLE)
    for digest in steps.filter(state__in=UNRESOLVED).values_list("digest", flat=True):
        unfinished = by_key(alias, digest, Q(state__in=UNRESOLVED))
        unfinished.update(state=State.DISCARDED, completed_at=UtcNow())


def expire_if_orphaned(steps: Records, operation_id: UUID | str) -> None:
    """A step is purged with its operation, so one that finishes after that needs its own expiry."""
    operation = Record.objects.using(steps.db).filter(command_id=operation_id)
    # An expired operation counts as gone, since a purge may be deleting it just now.
    if not operation.exclude(in_phase(Phase.EXPIRED)).exists():
        steps.filter(state__in=FINISHED).update(expires_at=UtcNow())
