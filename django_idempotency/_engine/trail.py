"""The audit trail: what people decided about records, and what workers reported too late."""

from functools import partial
from typing import Any, TypeAlias

from django.db import transaction
from django.db.models import F, QuerySet

from .. import signals
from .._clock import UtcNow
from .._encryption import Seal
from .._ids import new_id
from .._phases import FINISHED
from ..models import Reconciliation, Record
from . import queries
from .rows import Result
from .store import Store
from .transactions import when_committed

Subject: TypeAlias = Record | Reconciliation

LATE_SUCCESS = "it succeeded after its key was released"

# What an erasure writes. An erased row keeps its digest, so its key stays used.
NO_RESPONSE: dict[str, Any] = {"response_body": None, "response_headers": "", "notes": {}}
NO_CALLER: dict[str, Any] = {"actor": "", "caller_id": "", "key": "", "path": "", "failure": ""}
ERASED_RECORD = NO_RESPONSE | NO_CALLER | {"fingerprint": "", "keyed_fingerprint": None}
ERASED_ENTRY = NO_RESPONSE | NO_CALLER | {"note": ""}

_Action = Reconciliation.Action
_IDENTITY = (
    "digest",
    "key",
    "command_id",
    "request_id",
    "actor",
    "caller_id",
    "schema_name",
    "view_name",
    "method",
    "path",
)


def identity_of(subject: Subject) -> dict[str, Any]:
    """The columns that say who asked for what."""
    return {name: getattr(subject, name) for name in _IDENTITY}


def audit(alias: str, action: str, result: Result | None, columns: dict[str, Any]) -> None:
    entry = Reconciliation(id=new_id(), action=action, created_at=UtcNow(), **columns)
    if result:
        sealed = queries.sealed(Seal(entry.digest, entry.command_id), result)
        entry.response_status = sealed.status
        entry.response_headers = sealed.headers
        entry.response_body = sealed.body
    # Unlike save(), this hands no response body to the project's post_save receivers.
    Reconciliation.objects.using(alias).bulk_create([entry])


def account_for(
    alias: str,
    subject: Subject,
    action: str,
    note: str,
    operator: str,
    result: Result | None,
    notes: dict[str, Any],
) -> None:
    """Call it inside a decision's transaction. `notes` are those of the operation's own code."""
    columns = identity_of(subject) | {
        "mode": subject.mode,
        "failure": subject.failure,
        "notes": notes,
        "operator": operator,
        "note": note,
    }
    audit(alias, action, result, columns)
    announce = partial(
        signals._send,
        signals.reconciled,
        mode=subject.mode,
        key=subject.key,
        command_id=subject.command_id,
        request_id=subject.request_id,
        view_name=subject.view_name,
        database=alias,
        status=result.status if result else None,
        reason=str(action),
    )
    when_committed(alias, announce)


def audit_late_result(store: Store) -> bool:
    """True if the result has blocked its key again. Nothing that was erased meanwhile is stored."""
    attempt = store.attempt
    result = attempt.result
    failure = "mark_no_effect()" if attempt.ending.had_no_effect else attempt.failure
    is_success = result is not None and not failure and (result.status or 0) < 400
    columns = store.identity() | {
        "mode": store.operation.rules.mode,
        "failure": failure,
        "notes": attempt.work.notes,
    }
    with transaction.atomic(store.alias):
        history = _History(store)
        is_caller_erased = history.is_caller_erased()
        if is_caller_erased:
            columns |= NO_CALLER
        if is_caller_erased or history.is_response_erased():
            columns["notes"] = {}
            result = result.without_body() if result else None
        # Whoever released it took it not to have happened, and a retry may do it again.
        contradicts_release = is_success and history.was_released()
        if contradicts_release or history.was_ended_by_hand():
            columns["needs_attention"] = True
        audit(store.alias, _Action.LATE_RESULT, result, columns)
        if not contradicts_release:
            return False
        kept = ERASED_RECORD if is_caller_erased else {"notes": columns["notes"]}
        return store.block_again(**kept | {"failure": LATE_SUCCESS})


class _History:
    """What became of an attempt's key while its handler ran. Make it inside a transaction."""

    def __init__(self, store: Store) -> None:
        self._attempt = store.attempt
        digest = store.operation.digest
        self._record = Record.objects.using(store.alias).filter(digest=digest)
        self._entries = Reconciliation.objects.using(store.alias)
        self._decisions = self._entries.filter(digest=digest).exclude(action=_Action.LATE_RESULT)
        # The locks come before any read: on InnoDB the first read fixes what the others see.
        lock(self._record)
        lock(self._decisions)

    def is_caller_erased(self) -> bool:
        command_id = self._attempt.command_id
        rows: list[Subject] = [
            *self._record.filter(command_id=command_id).only("key"),
            *self._decisions.filter(command_id=command_id).only("key"),
        ]
        # With no row left, a purge may have taken the marks of an erasure.
        return not rows or any(row.is_erased for row in rows)

    def is_response_erased(self) -> bool:
        if self._record.filter(state__in=FINISHED, **NO_RESPONSE).exists():
            return True
        digests = [self._attempt.operation.digest]
        if self._attempt.operation.is_step and self._attempt.outer:
            digests.append(self._attempt.outer.operation.digest)  # It is erased with its operation.
        return self._entries.filter(digest__in=digests, action=_Action.ERASED).exists()

    def was_ended_by_hand(self) -> bool:
        """Of a resumable operation. A person may have done a step that it has done too."""
        if not self._attempt.hold.lease:
            return False
        own = self._record.filter(command_id=self._attempt.command_id)
        # Its lease had run out when it ended, so no attempt was the one to end it.
        ended = own.filter(state__in=FINISHED, abandon_at__lte=F("completed_at"))
        decisions = self._decisions.filter(action__in=(_Action.COMPLETED, _Action.DISCARDED))
        return ended.exists() and decisions.exists()

    def was_released(self) -> bool:
        own = self._decisions.filter(command_id=self._attempt.command_id)
        return own.filter(action=_Action.RELEASED).exists()


def lock(rows: QuerySet[Any]) -> None:
    """An erasure and a late result take turns, so that the second sees what the first wrote.

    It locks by a write, because SQLite has no other lock.
    """
    rows.update(method=F("method"))
