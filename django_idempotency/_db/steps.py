"""The records of steps, and their operation's record as the fence around them."""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q

from .. import _ids
from ..models import Mode, Record, State, UtcNow
from .rows import Claim, Result, Row, Sealed
from .store import UNCOMMITTED, Store, as_rows
from .writes import completion, expire_if_orphaned


class Lease:
    """An attempt's hold on a resumable operation. Once that is taken over, nothing renews it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.step_names: list[str] = []
        self.is_lost = False

    def read_back(self) -> tuple[dict[str, Row], list[str], dict[str, Any]]:
        """After a takeover: the earlier attempts' steps, the waived names, and the notes."""
        own = self.store.running().values_list("step_names", "waived_steps", "notes").first()
        self.is_lost = own is None
        names, waived, notes = own or (None, None, {})
        self.step_names = names or []
        digests = _ids.step_digests(self.store.claim.command_id, self.step_names)
        records = Record.objects.using(self.store.alias).filter(digest__in=digests)
        found = {
            name: Row._make(row).opened(digest)
            for *row, name, digest in as_rows(records, "step_name", "digest")
        }
        return {name: found[name] for name in self.step_names if name in found}, waived or [], notes

    def confirm(self, length: timedelta) -> bool:
        """Whether it still holds. Renewing costs a commit, so a fresh lease is left as it is."""
        is_fresh = Q(abandon_at__gt=UtcNow() + length * 0.9)
        if self.store.running().filter(is_fresh).exists():
            return True
        return self.renew(length)

    def renew(self, length: timedelta, beginning: str | None = None) -> bool:
        """It locks the operation's record, so no takeover can pass the rest of the transaction."""
        if beginning and beginning not in self.step_names:
            self.step_names.append(beginning)
        names = {"step_names": self.step_names} if beginning else {}
        self.is_lost = not self.store.running().update(abandon_at=UtcNow() + length, **names)
        return not self.is_lost

    def expire_orphans(self) -> None:
        """Once it is lost: a reservation step may have finished after its operation had gone."""
        command_id = self.store.claim.command_id
        digests = _ids.step_digests(command_id, self.step_names)
        steps = Record.objects.using(self.store.alias).filter(digest__in=digests)
        expire_if_orphaned(steps, command_id)


class StepStore(Store):
    """A step begins, and but for a reservation completes, only while the lease holds."""

    def __init__(
        self, lease: Lease, name: str, claim: Claim, length: timedelta, *, may_exist: bool
    ) -> None:
        super().__init__(lease.store.alias, claim)
        self._lease, self._name, self._may_exist = lease, name, may_exist
        self.lease_length = length

    def take_key(self) -> Row | None:
        if self.claim.mode == Mode.RECEIPT:
            # Nothing is written before it ends, so a stalled step holds no lock against a takeover.
            return self.find() if self._may_exist else None
        with transaction.atomic(self.alias):
            if not self._lease.renew(self.lease_length, beginning=self._name):
                return UNCOMMITTED
            if self._may_exist and (row := self.find()):
                return None if self.claim.attempt and self.take_over(row) else row
            self._create(self._new_columns())
            return None

    def _complete(self, result: Sealed, notes: dict[str, Any], *, hidden: bool) -> bool:
        lease = self._lease
        if self.claim.mode == Mode.RECEIPT:
            if holds := lease.renew(self.lease_length, beginning=self._name):
                finished = completion(self.claim, result, hidden=hidden)
                self._create({**self._new_columns(), **finished, "notes": notes})
            return holds
        if self.claim.mode == Mode.RESERVATION:
            return super()._complete(result, notes, hidden=hidden)
        with transaction.atomic(self.alias):
            return lease.renew(self.lease_length) and super()._complete(
                result, notes, hidden=hidden
            )

    def audit_late_result(self, result: Result | None, failure: str, notes: dict[str, Any]) -> bool:
        # A resumable step may run twice at once. Its operation's entry tells of that.
        return not self.claim.attempt and super().audit_late_result(result, failure, notes)

    def _operation_digest(self) -> str:
        return self._lease.store.claim.digest

    def _takeable(self) -> Any:
        # The lease is the operation's: its holder need not wait for a stale attempt's step.
        return self._with_key().filter(state=State.RUNNING, resume_until__gt=UtcNow())

    def _new_columns(self) -> dict[str, Any]:
        operation = self._lease.store
        columns = {"operation_id": operation.claim.command_id, "step_name": self._name}
        if self.claim.attempt:
            deadline = operation.running().values_list("resume_until", flat=True)
            columns["resume_until"] = deadline.get()
        return {**super()._new_columns(), **columns}
