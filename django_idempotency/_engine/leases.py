"""A resumable attempt's lease, and the store of a step, whose every write that lease fences."""

from collections.abc import Collection
from datetime import timedelta
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import Q

from .._clock import UtcNow
from .._phases import UNRESOLVED, State
from ..models import Record
from . import transactions
from .attempt import Attempt
from .backends import store_for
from .doubts import Doubt
from .queries import Records
from .rows import Result, Row
from .store import UNCOMMITTED, Progress, Store

# Each step rewrites its operation's list of names, so a whole list would take quadratic space.
_MAX_LISTED = 50
_MAX_DOUBLINGS = 12
_LONGEST_DOUBLED = timedelta(days=1)


class Lease:
    """An attempt's hold on a resumable operation. Once that is taken over, nothing renews it."""

    def __init__(
        self, store: Store, doubt: Doubt, step_names: Collection[str] = (), stalls: int = 0
    ) -> None:
        self.store = store
        self.doubt = doubt
        # The steps that any attempt has begun, in order.
        self.step_names = list(step_names)
        self.is_lost = False
        # The lease doubles after each expiry, so that a slow step can finish.
        self._factor: int = 2 ** min(stalls, _MAX_DOUBLINGS)

    def confirm(self, length: timedelta) -> bool:
        """Whether it still holds. Renewing costs a commit, so a fresh lease is left as it is."""
        is_fresh = self.store.is_held_for(self._lengthened(length) * 0.9)
        return is_fresh or self.renew(length, {})

    def renew(self, length: timedelta, progress: Progress) -> bool:
        """The UPDATE locks the operation's row, so a takeover waits for this transaction's end."""
        self.is_lost = not self.store.renew(self._lengthened(length), progress)
        return not self.is_lost

    def add_step(
        self, step: Store, length: timedelta, result: Result | None, progress: Progress
    ) -> bool:
        """Renew it and create the step's record: both, or neither."""
        self.is_lost = not step.create_step(self.store, result, self._lengthened(length), progress)
        return not self.is_lost

    def begin_step(self, name: str) -> Progress:
        """What to store as this step begins. A long list of names keeps its start and its end."""
        if name not in self.step_names:
            self.step_names.append(name)
        *earlier, last = self.step_names
        return {"step_names": [*earlier[: _MAX_LISTED - 1], last], **self.doubt.at_step()}

    def steps(self) -> Records:
        operation_id = self.store.attempt.command_id
        return Record.objects.using(self.store.alias).filter(operation_id=operation_id)

    def _lengthened(self, length: timedelta) -> timedelta:
        return max(length, min(length * self._factor, _LONGEST_DOUBLED))


class StepStore(Store):
    """A step needs the lease to begin and, unless it is a reservation, to complete."""

    def __init__(self, step: Attempt, name: str, lease: Lease) -> None:
        super().__init__(step)
        self._name = name
        self._lease = lease
        # It has the statements for this kind of database.
        self._backend = store_for(step)
        self._was_begun_before = name in lease.step_names
        self._has_lost_transaction = False
        self.lease_length = lease.store.operation.rules.abandon_after
        # A reservation has a deadline of its own. Any other step is covered by the operation's.
        if step.operation.rules.mode != "reservation":
            self.lease_length = max(self.lease_length, step.operation.rules.abandon_after)

    def claim(self) -> Row | None:
        if self.operation.is_receipt:
            # It is inserted last: a stalled worker's uncommitted row would block the takeover.
            return self.find() if self._was_begun_before else None
        if not self._was_begun_before:
            return None if self._add(None, {}) else UNCOMMITTED
        with transaction.atomic(self.alias):
            return self._claim_again()

    def _claim_again(self) -> Row | None:
        if not self._lease.renew(self.lease_length, self._lease.begin_step(self._name)):
            return UNCOMMITTED
        row = self.find()
        if row is None:  # It was released.
            self._add(None, {})
            return None
        if self.operation.rules.mode == "resumable" and self.take_over(row):
            notes = self.running().values_list("notes", flat=True).get()
            self.attempt.work.inherit_notes(notes)
            return None
        return row

    def _open_to_takeover(self) -> Q:
        # Whoever holds the operation's lease need not wait for a stale attempt's step to expire.
        return Q(state=State.RUNNING, resume_until__gt=UtcNow())

    def _add(self, result: Result | None, progress: Progress) -> bool:
        progress = progress | self._lease.begin_step(self._name)
        return self._lease.add_step(self._backend, self.lease_length, result, progress)

    def _complete(self, result: Result, *, hidden: bool) -> bool:
        progress = self._progress()
        match self.operation.rules.mode:
            case "receipt":
                return self._add(result, progress)
            case "reservation":
                # Its effect has happened, so it is stored even if the lease is lost.
                if progress:
                    self._lease.store.running().update(**progress)
                return self._backend._complete(result, hidden=False)
            case "resumable":
                with transaction.atomic(self.alias):
                    if not self._lease.renew(self.lease_length, progress):
                        return False
                    return self._backend._complete(result, hidden=False)

    def _progress(self) -> Progress:
        """What the operation's record learns from a finished step."""
        owner = self._lease.store.attempt
        progress: Progress = {}
        # A retry must not be turned away because this step put the view's object out of reach.
        if owner.origin.is_object_hidden():
            progress["object_hidden"] = True
        if owner.hold.took_over:
            progress["stalls"] = 0
        return progress

    def check_transaction(self, savepoint: transactions.Savepoint, error: Exception) -> None:
        # A receipt step has no record yet that would show a COMMIT by raw SQL.
        self._has_lost_transaction = transactions.has_ended(self.alias, savepoint, error)

    def find_half_committed(self, command_id: UUID | str) -> bool:
        return self._has_lost_transaction and self._add(None, {})

    def block_again(self, **columns: Any) -> bool:
        """Unless its operation has ended, after which no attempt would run the step."""
        owner = self._lease.store
        operation_id = owner.attempt.command_id
        if not owner.with_key(command_id=operation_id, state__in=UNRESOLVED).exists():
            return False
        return super().block_again(operation_id=operation_id, **columns)
