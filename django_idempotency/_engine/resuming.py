"""A reconciler's attempt at an interrupted operation, in place of its caller's retry."""

from collections.abc import Callable
from typing import Any

from django.db import transaction
from django.db.models import Q

from .._ids import new_id
from .._phases import Kind
from ..models import Record
from .attempt import Attempt
from .fingerprints import Fingerprint
from .operation import Operation
from .rows import Result, Row
from .rules import Rules
from .store import UNCOMMITTED, Store

# It gets the result and the notes, inside the transaction that completes the record.
OnCompletion = Callable[[Result, dict[str, Any]], None]


class _AnyFingerprint(Fingerprint):
    """A reconciler has no request to compare with the record's."""

    def matches(self, digest: str, stored: str, stored_keyed: str | None) -> bool:
        return True


class _AnyFingerprintWithSecrets(_AnyFingerprint):
    @property
    def has_secrets(self) -> bool:
        return True


class ResumingStore(Store):
    """It only takes over, and only from the attempt that the reconciler has read."""

    def __init__(self, record: Record, *, hidden: bool, on_completion: OnCompletion) -> None:
        super().__init__(Attempt.at(_operation_of(record), new_id()))
        self._lease_as_read = record.lease
        self._hidden = hidden
        self._on_completion = on_completion

    def claim(self) -> Row:
        return self.find() or UNCOMMITTED

    def complete(self, result: Result, *, hidden: bool) -> bool:
        with transaction.atomic(self.alias):
            is_completed = super().complete(result, hidden=self._hidden)
            if is_completed:
                self._on_completion(result, self.attempt.work.notes)
        return is_completed

    def _open_to_takeover(self) -> Q:
        return super()._open_to_takeover() & Q(lease=self._lease_as_read)


def _operation_of(record: Record) -> Operation:
    assert record.abandon_after, "Every resumable record has one."
    rules = Rules(
        mode="resumable",
        retention=record.retention,
        abandon_after=record.abandon_after,
        resume_within=record.resume_within,
        store_response=record.store_response is not False,  # It is NULL in an old record.
    )
    fingerprint = _AnyFingerprintWithSecrets() if record.keyed_fingerprint else _AnyFingerprint()
    return Operation(
        kind=Kind(record.kind),
        rules=rules,
        alias=str(record._state.db),
        schema_name=record.schema_name or "",
        digest=str(record.digest),
        fingerprint=fingerprint,
        key=record.key,
        view_name=record.view_name,
        actor=record.actor,
        caller_id=record.caller_id or "",
        method=record.method,
        path=record.path,
    )
