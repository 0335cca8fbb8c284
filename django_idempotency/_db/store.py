"""Claims and completions, on any database. It knows nothing of requests or of DRF."""

from __future__ import annotations

from typing import Any

from django.db import IntegrityError, connections, transaction
from django.db.models import Q

from ..models import Mode, Reconciliation, Record, State, UtcNow
from .rows import Claim, Result, Row
from .writes import audit, completion, delete_rows

# Whoever is in the way but cannot be seen has not committed yet.
_UNCOMMITTED = Row(State.RUNNING, Mode.RECEIPT)


class Store:
    """One attempt's access to its record.

    Every write after the claim names the command id, so an attempt that lost its key can never
    touch the record of the attempt that has it now.
    """

    def __init__(self, alias: str, claim: Claim) -> None:
        self.alias = alias
        self.claim = claim
        self.connection = connections[alias]

    def take_key(self) -> Row | None:
        """None if the key is now ours, else its row. Only an INSERT can make it ours."""
        if self._insert():
            return None
        row = self._find()
        if row is not None:
            if not row.is_expired:
                return row
            self._delete_expired()
        return None if self._insert() else _UNCOMMITTED

    def complete(self, response: Result, notes: dict[str, Any], *, hidden: bool) -> bool:
        columns = completion(response, self.claim.retention, hidden=hidden)
        return bool(self._running().update(mode=self.claim.mode, notes=notes, **columns))

    def mark_indeterminate(self, failure: str, notes: dict[str, Any]) -> bool:
        return bool(self._running().update(state=State.INDETERMINATE, failure=failure, notes=notes))

    def mark_hook_failed(self, failure: str) -> None:
        self._own().update(state=State.HOOK_FAILED, failure=failure)

    def save_notes(self, notes: dict[str, Any]) -> None:
        self._running().update(notes=notes)

    def free_key(self) -> bool:
        return bool(delete_rows(self._running()))

    def left_it_as(self, state: State | None) -> bool:
        """Whether this attempt, and no operator, left its record in that state. None is freed."""
        if self._own().values_list("state", flat=True).first() != state:
            return False
        trail = Reconciliation.objects.using(self.alias).filter(command_id=self.claim.command_id)
        return not trail.exists()

    def audit_late_result(
        self, response: Result | None, failure: str, notes: dict[str, Any]
    ) -> None:
        trail = Reconciliation.objects.using(self.alias)
        erasures = trail.filter(digest=self.claim.digest, action=Reconciliation.Action.ERASED)
        if erasures.exists():
            response, notes = response and Result(response.status, "", None), {}
        audit(
            self.alias,
            self.claim,
            Reconciliation.Action.LATE_RESULT,
            failure=failure,
            notes=notes,
            **(response.columns() if response else {}),
        )

    def outlived_rollback(self) -> bool:
        """Asked after a receipt's rollback: whether its record had committed all the same."""
        return False

    def _mode_while_running(self) -> str:
        return self.claim.mode

    def _with_key(self) -> Any:
        return Record.objects.using(self.alias).filter(digest=self.claim.digest)

    def _own(self) -> Any:
        return self._with_key().filter(command_id=self.claim.command_id)

    def _running(self) -> Any:
        return self._own().filter(state=State.RUNNING)

    def _insert(self) -> bool:
        columns = {**self.claim._asdict(), "mode": self._mode_while_running()}
        abandon_after = columns.pop("abandon_after")
        record = Record(
            state=State.RUNNING,
            created_at=UtcNow(),
            abandon_at=UtcNow() + abandon_after,
            **columns,
        )
        try:
            with transaction.atomic(self.alias):
                Record.objects.using(self.alias).bulk_create([record])
        except IntegrityError:
            return False
        return True

    def _find(self) -> Row | None:
        rows = self._with_key().annotate(
            is_abandoned=Q(abandon_at__lte=UtcNow()), is_expired=Q(expires_at__lte=UtcNow())
        )
        return next(map(Row._make, rows.values_list(*Row._fields)), None)

    def _delete_expired(self) -> None:
        delete_rows(self._with_key().expired())
