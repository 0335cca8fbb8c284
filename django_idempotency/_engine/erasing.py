"""Erases what is personal from the records and from the audit trail."""

from collections.abc import Collection, Iterator
from copy import copy
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from django.db import transaction
from django.db.models import Q, QuerySet

from .._ids import step_digests
from .._phases import FINISHED, UNRESOLVED
from ..models import IS_ERASED, IS_STEP, Reconciliation, Record
from . import format_1
from .context import callers
from .queries import Records, finished_steps
from .tenants import of_this_tenant
from .trail import ERASED_ENTRY, ERASED_RECORD, NO_CALLER, NO_RESPONSE, Subject, lock
from .transactions import with_retries

_BATCH_SIZE = 2000


class Counts(NamedTuple):
    erased: int
    unresolved: int


def erase_responses(finished: Records, subject: Subject) -> int:
    """Those of the record in `finished`, if any, of its steps and of its key's audit entries."""
    lock(finished)
    step_names = finished.values_list("step_names", flat=True).first() or ()
    steps = finished_steps(finished)
    # A released step has left only its name, and a long list of names lacks its middle.
    digests = [str(subject.digest), *step_digests(subject.command_id, step_names)]
    digests += map(str, steps.values_list("digest", flat=True))
    entries = Reconciliation.objects.using(finished.db).filter(digest__in=digests)
    erased = 0
    for rows in (finished, steps, entries):
        lock(rows)
        erased += rows.exclude(**NO_RESPONSE).update(**NO_RESPONSE)
    return erased


def as_it_stands(finished: Records, subject: Subject) -> Subject:
    """The record, or else the entry, read again: its caller may have been erased meanwhile."""
    entry = Reconciliation.objects.using(finished.db).filter(pk=subject.pk)
    # On InnoDB, only a locking read sees past the transaction's snapshot.
    row = finished.select_for_update().first() or entry.select_for_update().first()
    if row:
        return row
    nameless = copy(subject)  # A purge may have taken the marks of an erasure.
    vars(nameless).update(NO_CALLER)
    return nameless


def erase_caller(alias: str, caller_id: str, names: Collection[str]) -> Counts:
    own_ids = _erase_running_requests(alias, caller_id)
    records = Record.objects.using(alias).exclude(
        Q(command_id__in=own_ids) | Q(operation_id__in=own_ids)
    )
    erased = len(own_ids)
    unresolved: set[UUID] = set()
    for command_ids in _of_caller(records, caller_id, names):
        erased += with_retries(alias, partial(_erase_records, alias, command_ids))
        unresolved |= _unresolved(records, command_ids)
    # The entries come second, since a record that is released meanwhile leaves one.
    for command_ids in _of_caller(Reconciliation.objects.using(alias), caller_id, names):
        with_retries(alias, partial(_erase_entries, alias, command_ids))
        # A late success may have put a released record back since the records were read.
        unresolved |= _unresolved(records, command_ids)
    return Counts(erased, len(unresolved))


def _erase_running_requests(alias: str, caller_id: str) -> list[str]:
    """The caller's own request may have led here. Its record is erased as it completes."""
    command_ids = []
    for attempt in callers():
        operation = attempt.operation
        if operation.is_step or operation.alias != alias or operation.caller_id != caller_id:
            continue
        has_completed = attempt.result or attempt.ending.is_stored  # It has, in a commit hook.
        if not has_completed:
            erase = partial(_erase_records, alias, [UUID(attempt.command_id)])
            attempt.work.run_after_completion(erase)
            command_ids.append(attempt.command_id)
    return command_ids


def _unresolved(records: Records, command_ids: list[UUID]) -> set[UUID]:
    found = records.filter(command_id__in=command_ids, state__in=UNRESOLVED)
    return set(found.values_list("command_id", flat=True))


def _of_caller(rows: QuerySet[Any], caller_id: str, names: Collection[str]) -> Iterator[list[UUID]]:
    """Command ids, in batches. Each names the same operation whatever becomes of its key."""

    def is_callers(stored_id: str | None, actor: str) -> bool:
        if stored_id is None:
            return format_1.is_named(actor, names)
        return stored_id == caller_id

    likely = Q(caller_id=caller_id) | format_1.may_be_named(names)
    for batch in _in_ranges(rows, _BATCH_SIZE):
        candidates = batch.filter(likely, of_this_tenant(rows.db))
        # They are compared again here, because a database may ignore case and accents.
        command_ids = [
            command_id
            for command_id, stored_id, actor in candidates.values_list(
                "command_id", "caller_id", "actor"
            )
            if is_callers(stored_id, actor)
        ]
        if command_ids:
            yield command_ids


def _erase_records(alias: str, command_ids: list[UUID]) -> int:
    records = Record.objects.using(alias)
    found = records.filter(command_id__in=command_ids)
    with transaction.atomic(alias):
        lock(found)
        # An unresolved operation still needs its finished steps.
        owner_ids: set[Any] = set(found.filter(IS_STEP).values_list("operation_id", flat=True))
        unresolved_owners = records.filter(command_id__in=owner_ids, state__in=UNRESOLVED)
        still_needed = list(unresolved_owners.values_list("command_id", flat=True))
        finished = found.filter(state__in=FINISHED).exclude(operation_id__in=still_needed)
        erased = 0
        for rows in (finished, finished_steps(finished)):
            erased += rows.exclude(IS_ERASED).update(**ERASED_RECORD)
        _erase_entries(alias, command_ids)  # An old entry may not name its caller.
        return erased


def _erase_entries(alias: str, command_ids: list[UUID]) -> None:
    entries = Reconciliation.objects.using(alias).filter(command_id__in=command_ids)
    with transaction.atomic(alias):
        lock(entries)
        entries.update(**ERASED_ENTRY)


def _in_ranges(rows: QuerySet[Any], size: int) -> Iterator[QuerySet[Any]]:
    """Querysets of about `size` rows, which together hold them all."""
    rest = rows
    while True:
        last_of_batch = list(rest.order_by("pk").values_list("pk", flat=True)[size - 1 : size])
        if not last_of_batch:
            yield rest
            return
        yield rest.filter(pk__lte=last_of_batch[0])
        rest = rows.filter(pk__gt=last_of_batch[0])
