"""The writes that attempts, operators and the purge have in common."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from .._columns import SPELLINGS
from .._ids import new_id, step_digests
from .._sealing import Seal
from ..models import FINISHED, Mode, Reconciliation, Record, State, UtcNow
from .rows import Claim, Result, Sealed

_AUDITED = (
    "digest",
    "mode",
    "key",
    "command_id",
    "request_id",
    "actor",
    "caller_id",
    "view_name",
    "method",
    "path",
)


def stored_mode(subject: Claim | Record, mode: str) -> str:
    return mode if subject.method else SPELLINGS[mode]


def completed_state(subject: Claim | Record) -> str:
    is_format_1 = subject.method and subject.mode != Mode.RESUMABLE
    return State.COMPLETED if is_format_1 else SPELLINGS[State.COMPLETED]


def sealed(subject: Claim | Record, result: Result) -> Sealed:
    # The fingerprint only now: version 1.0 derives an unresolved record's downstream keys from it.
    seal = Seal.of(subject)
    response = seal.response(result.headers, result.body)
    return Sealed(result.status, *response, seal.fingerprint(subject.fingerprint))


def completion(subject: Claim | Record, result: Sealed, *, hidden: bool) -> dict[str, Any]:
    return {
        "state": completed_state(subject),
        "object_hidden": hidden,
        "completed_at": UtcNow(),
        "expires_at": subject.retention and UtcNow() + subject.retention,
        **result._asdict(),
    }


def audit(
    alias: str,
    subject: Claim | Record | Reconciliation,
    action: str,
    result: Result | None = None,
    **columns: Any,
) -> None:
    identity = {name: getattr(subject, name) for name in _AUDITED}
    entry = Reconciliation(id=new_id(), action=action, created_at=UtcNow(), **identity, **columns)
    if result:
        entry.response_status = result.status
        response = Seal.of(subject).response(result.headers, result.body)
        entry.response_headers, entry.response_body = response
    # Unlike save(), this hands no response body to the project's post_save receivers.
    Reconciliation.objects.using(alias).bulk_create([entry])


def delete_rows(queryset: Any) -> int:
    """One DELETE with the queryset's conditions.

    If anything listens to the deletion signals, `delete()` selects first and then deletes by
    primary key, which would take a record that had changed in between.
    """
    return queryset._raw_delete(queryset.db)


def expire_if_orphaned(steps: Any, operation_id: object) -> None:
    """A step is purged with its operation, so one that finishes after that needs its own expiry."""
    operation = Record.objects.using(steps.db).filter(command_id=operation_id)
    # An expired operation counts as gone, since a purge may be deleting it just now.
    if not operation.exclude(expires_at__lte=UtcNow()).exists():
        steps.filter(state__in=FINISHED).update(expires_at=UtcNow())


def finished_steps(operations: Any) -> Iterator[Any]:
    """Querysets that together hold the finished steps of these operations."""
    with_steps = operations.filter(step_names__isnull=False).values_list("command_id", "step_names")
    digests = (digest for row in with_steps for digest in step_digests(*row))
    while batch := list(islice(digests, 1000)):
        yield Record.objects.using(operations.db).filter(digest__in=batch, state__in=FINISHED)
