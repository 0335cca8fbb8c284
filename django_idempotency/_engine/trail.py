"""The audit trail, and erasing what is personal from it and from the records.

An erased row keeps its digest, so its key stays used. Its blanks are the marks of the erasure: no
other record or entry has an empty key.
"""

import re
from collections.abc import Collection, Iterator
from copy import copy
from functools import partial
from typing import Any

from django.db import transaction
from django.db.models import F, Q

from .._clock import UtcNow
from .._ids import new_id, step_digests
from .._phases import FINISHED, UNRESOLVED
from ..models import Reconciliation, Record
from .context import running
from .rows import Result
from .store import IDENTITY, Store, finished_steps, sealed
from .tenants import of_this_tenant
from .transactions import with_retries

LATE_SUCCESS = "it succeeded after its key was released"
_Action = Reconciliation.Action
_NO_RESPONSE: dict[str, Any] = {"response_body": None, "response_headers": "", "notes": {}}
_NO_CALLER: dict[str, Any] = dict.fromkeys(("actor", "caller_id", "key", "path"), "")
_ERASED_RECORD = {**_NO_RESPONSE, **_NO_CALLER, "failure": "", "fingerprint": ""}
_ERASED_RECORD["keyed_fingerprint"] = None
_ERASED_ENTRY = {**_NO_RESPONSE, **_NO_CALLER, "failure": "", "note": ""}

# What format 1 puts after a caller's name.
_CREDENTIAL = re.compile(r", (application \S+|\w+ \d+)\Z")
_BATCH_SIZE = 2000


def audit(
    alias: str, subject: Any, action: str, result: Result | None = None, **columns: Any
) -> None:
    """`subject` is an attempt, a record or another entry."""
    identity = {name: getattr(subject, name) for name in IDENTITY}
    entry = Reconciliation(id=new_id(), action=action, created_at=UtcNow(), **identity | columns)
    if result:
        entry.response_status, entry.response_headers, entry.response_body = sealed(subject, result)
    # Unlike save(), this hands no response body to the project's post_save receivers.
    Reconciliation.objects.using(alias).bulk_create([entry])


def audit_late_result(store: Store) -> bool:
    """True if the result has blocked its key again. Nothing that was erased meanwhile is stored."""
    attempt, operation = store.attempt, store.operation
    alias, result = attempt.alias, attempt.result
    failure = "mark_no_effect()" if attempt.no_effect else attempt.failure
    columns: Any = {"mode": attempt.rules.mode, "failure": failure, "notes": attempt.notes}
    record = Record.objects.using(alias).filter(digest=attempt.digest)
    entries = Reconciliation.objects.using(alias)
    trail = entries.filter(digest=attempt.digest).exclude(action=_Action.LATE_RESULT)
    erasures = entries.filter(digest__in=(attempt.digest, operation.digest), action=_Action.ERASED)
    with transaction.atomic(alias):
        # Both before any read: under REPEATABLE READ, InnoDB's first read fixes what the rest see.
        _lock(record)
        _lock(trail)
        keys: list[str] = []
        for rows in (record, trail):
            keys += rows.filter(command_id=attempt.command_id).values_list("key", flat=True)
        # With no trace left, a purge may have taken the marks of an erasure.
        if caller_is_erased := not keys or "" in keys:
            columns |= {**_NO_CALLER, "failure": ""}
        blank = record.filter(state__in=FINISHED, **_NO_RESPONSE)
        if caller_is_erased or blank.exists() or erasures.exists():
            result, columns["notes"] = result and Result(result.status, "", None), {}
        # Whoever released it took it not to have happened, and a retry may do it again.
        is_success = result and not failure and (result.status or 0) < 400
        releases = trail.filter(command_id=attempt.command_id, action=_Action.RELEASED)
        contradicts_release = bool(is_success) and releases.exists()
        columns["needs_attention"] = True if contradicts_release else None
        audit(alias, attempt, _Action.LATE_RESULT, result, **columns)
        kept = _ERASED_RECORD if caller_is_erased else {"notes": columns["notes"]}
        return contradicts_release and store.block_again(**kept | {"failure": LATE_SUCCESS})


def erase_responses(finished: Any, subject: Record | Reconciliation) -> int:
    """Those of the record in `finished`, if any, of its steps and of its key's audit entries."""
    _lock(finished)
    names, steps = finished.values_list("step_names", flat=True).first(), finished_steps(finished)
    digests = [str(subject.digest), *step_digests(subject.command_id, names or ())]
    digests += steps.values_list("digest", flat=True)
    trail = Reconciliation.objects.using(finished.db).filter(digest__in=digests)
    erased = 0
    for rows in (finished, steps, trail):
        _lock(rows)
        erased += rows.exclude(**_NO_RESPONSE).update(**_NO_RESPONSE)
    return erased


def as_it_stands(finished: Any, subject: Record | Reconciliation) -> Record | Reconciliation:
    """The record, or else the entry, read again: its caller may have been erased meanwhile."""
    entry = Reconciliation.objects.using(finished.db).filter(pk=subject.pk)
    # On InnoDB, only a locking read sees past the transaction's snapshot.
    if row := finished.select_for_update().first() or entry.select_for_update().first():
        return row
    nameless = copy(subject)  # A purge may have taken the marks of an erasure.
    vars(nameless).update(_NO_CALLER, failure="")
    return nameless


def erase_caller(alias: str, caller_id: str, names: Collection[str]) -> tuple[int, int]:
    """How many of the caller's records were erased, and how many are unresolved."""
    records = Record.objects.using(alias)
    erased = 0
    unresolved: set[object] = set()
    context = running.get(None)
    for own in context._attempt.with_outer() if context else ():
        has_completed = own.result or own.is_stored  # As it has in a commit hook.
        if (own.alias, own.caller_id) == (alias, caller_id) and not (
            own.step_name or has_completed
        ):
            # This very request is the caller's. Its record is erased as it completes.
            own.after_completion = partial(_erase_records, alias, [own.command_id])
            records = records.exclude(Q(command_id=own.command_id) | Q(operation_id=own.command_id))
            erased += 1
    for command_ids in _of_caller(records, caller_id, names):
        erased += with_retries(alias, partial(_erase_records, alias, command_ids))
        unresolved |= _unresolved(records, command_ids)
    # Second, since a record that is released meanwhile leaves an entry.
    for command_ids in _of_caller(Reconciliation.objects.using(alias), caller_id, names):
        with_retries(alias, partial(_erase_entries, alias, command_ids))
        # A late success may have put a released record back since the records were read.
        unresolved |= _unresolved(records, command_ids)
    return erased, len(unresolved)


def _unresolved(records: Any, command_ids: list[Any]) -> set[object]:
    found = records.filter(command_id__in=command_ids, state__in=UNRESOLVED)
    return set(found.values_list("command_id", flat=True))


def _of_caller(rows: Any, caller_id: str, names: Collection[str]) -> Iterator[list[Any]]:
    """Command ids, in batches. Each names the same operation whatever becomes of its key."""
    likely = Q(caller_id=caller_id)
    for name in names:
        likely |= Q(caller_id=None, actor__startswith=name)
    for batch in _in_ranges(rows, _BATCH_SIZE):
        candidates = batch.filter(likely, of_this_tenant(rows.db)).values_list(
            "command_id", "caller_id", "actor"
        )
        # Compared again here, because a database may ignore case and accents.
        if command_ids := [
            command_id
            for command_id, stored_id, actor in candidates
            if stored_id == caller_id
            or (stored_id is None and (actor in names or _CREDENTIAL.sub("", actor) in names))
        ]:
            yield command_ids


def _erase_records(alias: str, command_ids: list[Any]) -> int:
    records = Record.objects.using(alias)
    found = records.filter(command_id__in=command_ids)
    with transaction.atomic(alias):
        _lock(found)
        # An unresolved operation still needs its finished steps.
        parents: set[Any] = set(
            found.exclude(operation_id=None).values_list("operation_id", flat=True)
        )
        unresolved_parents = records.filter(command_id__in=parents, state__in=UNRESOLVED)
        needed = list(unresolved_parents.values_list("command_id", flat=True))
        finished = found.filter(state__in=FINISHED).exclude(operation_id__in=needed)
        erased = 0
        for rows in (finished, finished_steps(finished)):
            erased += rows.exclude(caller_id="").update(**_ERASED_RECORD)
        _erase_entries(alias, command_ids)  # In format 1 they have no caller id.
        return erased


def _erase_entries(alias: str, command_ids: list[Any]) -> None:
    entries = Reconciliation.objects.using(alias).filter(command_id__in=command_ids)
    with transaction.atomic(alias):
        _lock(entries)
        entries.update(**_ERASED_ENTRY)


def _lock(rows: Any) -> None:
    """So that an erasure and a late result take turns, and the second sees what the first wrote.

    By a write, because SQLite has no other lock.
    """
    rows.update(method=F("method"))


def _in_ranges(rows: Any, size: int) -> Iterator[Any]:
    """Querysets of about `size` rows, which together hold them all."""
    rest = rows
    while last := list(rest.order_by("pk").values_list("pk", flat=True)[size - 1 : size]):
        yield rest.filter(pk__lte=last[0])
        rest = rows.filter(pk__gt=last[0])
    yield rest
