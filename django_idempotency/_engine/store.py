"""An attempt's reads and writes of its record, on any database."""

from __future__ import annotations

import time
from datetime import timedelta
from functools import cached_property
from typing import Any, TypedDict
from uuid import UUID

from django.db import IntegrityError, connections, transaction
from django.db.models import Case, Q, Value, When
from django.db.models.functions import Coalesce

from .._clock import UtcNow
from .._encryption import Seal, keyring
from .._ids import DownstreamKeys, new_id
from .._phases import FINISHED, Mode, Phase, State, in_phase
from ..models import IS_ERASED, Reconciliation, Record
from . import queries
from .attempt import Attempt, Hold
from .queries import Records
from .rows import Result, Row
from .rules import FOR_EVER
from .transactions import Savepoint, savepoint
from .watching import HeldRecord, is_in_queued_call

# Whoever is in the way but cannot be seen has not committed yet.
UNCOMMITTED = Row(Phase.RUNNING, Mode.RECEIPT)


class Progress(TypedDict, total=False):
    """What a resumable operation's record learns when its lease is renewed."""

    step_names: list[str]
    stalls: int
    object_hidden: bool
    keeps_deadline: bool
    is_out_of_doubt: bool


class Store:
    """Only an INSERT makes a new key ours, and an UPDATE completes its record.

    Every write after the claim names the attempt's `Hold`. So an attempt that has lost its key can
    never touch the record of the attempt that has it now.
    """

    def __init__(self, attempt: Attempt) -> None:
        # A malformed encryption key must fail now, and not once the handler has run.
        self._encrypts = bool(keyring().first_id)
        self.attempt = attempt
        self.operation = attempt.operation
        self.alias = attempt.operation.alias
        self.connection = connections[self.alias]
        # Under django-tenants, the one whose schema has the record.
        self.tenant = getattr(self.connection, "tenant", None)

    # Claiming the key

    def claim(self) -> Row | None:
        """None if the key is now ours, or else the row that has it."""
        if self._insert():
            return None
        row = self.find()
        if row and not row.is_expired:
            return row
        if row:
            queries.delete_rows(queries.finished_steps(self.with_key(in_phase(Phase.EXPIRED))))
            self._delete_expired()
        return None if self._insert() else UNCOMMITTED

    def find(self) -> Row | None:
        """Raises `CannotDecrypt`, unless the record has expired and so is of no more use."""
        row = self._find()
        if row is None or row.is_expired:
            return row
        return queries.opened(row, self.operation.digest)

    def take_over(self, row: Row) -> bool:
        """Make an interrupted record ours. Of several attempts that try, one does."""
        lease = self.attempt.hold.lease
        length = self.operation.rules.abandon_after
        interrupted = self.with_key(self._open_to_takeover(), command_id=row.command_id)
        # An attempt whose end nobody has reported has stalled.
        stalls = Coalesce("stalls", 0) + Case(When(failure="", failed_at=None, then=1), default=0)
        is_taken = interrupted.update(
            lease=lease,
            stalls=stalls,  # It must come before `failure`, since MySQL assigns in order.
            failure="",
            failed_at=None,
            settles_within=self.operation.settles_within,
            abandon_after=length,
            abandon_at=UtcNow() + length,
        )
        if is_taken:
            keys = DownstreamKeys.of(
                self.operation.digest,
                row.fingerprint,
                row.schema_name,
                inherited_from=row.former_digest,
            )
            self.attempt.hold = Hold(str(row.command_id), lease, keys, earlier_failure=row.failure)
        return bool(is_taken)

    def forget_takeover(self) -> None:
        """An attempt that waits its turn may find the key expired, and must then begin afresh.

        It gets a new lease too, so that an operator who has read the old one sees a change.
        """
        self.attempt.hold = Hold(new_id(), lease=new_id())

    def _open_to_takeover(self) -> Q:
        return in_phase(Phase.INTERRUPTED)

    # While the handler runs

    def savepoint(self) -> Savepoint | None:
        """None if the store has another way to tell that a receipt's transaction has ended."""
        return savepoint(self.alias)

    def save_notes(self) -> None:
        self.running().update(notes=self.attempt.work.notes)

    # How it ends

    def complete(self, result: Result, *, hidden: bool) -> bool:
        """False if the record is no longer this attempt's."""
        if self._encrypts:
            result = queries.sealed(self.seal, result)
        after_completion = self.attempt.work.after_completion
        drops_steps = self.attempt.hold.lease and not self.operation.rules.store_response
        if not (drops_steps or after_completion):
            return self._complete(result, hidden=hidden)
        with transaction.atomic(self.alias):
            if not self._complete(result, hidden=hidden):
                return False
            if drops_steps:
                queries.drop_results_of_steps(self.with_key())
            if after_completion:
                after_completion()
        return True

    def release(self) -> bool:
        """Free the key, unless earlier attempts or steps may have had an effect under it."""
        if self.attempt.hold.took_over:
            return self.end_lease()
        return bool(queries.delete_rows(self.running().filter(step_names__isnull=True)))

    def end_lease(self, failure: str = "", **columns: Any) -> bool:
        """Without a failure of its own, the attempt puts back the one that it found."""
        return self.abandon(
            failure=failure or self.attempt.hold.earlier_failure,
            waits_until=queries.from_now(self.attempt.ending.delay),
            **columns,
        )

    def abandon(self, **columns: Any) -> bool:
        return bool(self.running().update(abandon_at=UtcNow(), failed_at=UtcNow(), **columns))

    def mark_indeterminate(self, failure: str) -> bool:
        is_marked = self.running().update(
            state=State.INDETERMINATE,
            failure=failure,
            failed_at=UtcNow(),
            waits_until=None,
            notes=self.attempt.work.notes,
            retention=self._retention(),
        )
        return bool(is_marked)

    def find_half_committed(self, command_id: UUID | str) -> bool:
        """Whether a statement committed this receipt halfway. If so, it is now a reservation."""
        unfinished = Q(command_id=command_id, completed_at=None)
        # It is read first, since an UPDATE would wait for whoever has claimed the key since.
        if not self.with_key(unfinished).exists():
            return False
        receipt = self.with_key(unfinished, mode=Mode.RECEIPT)
        receipt.update(mode=Mode.RESERVATION, state=State.RUNNING)
        return True

    def check_transaction(self, savepoint: Savepoint, error: Exception) -> None:
        """A receipt's handler has raised. Only a step, which has no record yet, needs a check."""

    def has_written(self, state: State | None) -> bool:
        """Whether this attempt, and no operator, put its record in that state. None is released."""
        if self._own().values_list("state", flat=True).first() != state:
            return False
        command_id = self.attempt.command_id
        if self.attempt.hold.lease:
            # Whoever settles a resumable record replaces its lease, and that hides it from us.
            if state is not None:
                return True
            if self.with_key(command_id=command_id).exists():
                return False
        return not Reconciliation.objects.using(self.alias).filter(command_id=command_id).exists()

    # After it has ended

    def replace_result(self, result: Result) -> None:
        """That of the completed record, unless it has been erased."""
        status, headers, body = queries.sealed(self.seal, result)
        stored = self._own(state__in=FINISHED, response_body__isnull=False)
        stored.update(response_status=status, response_headers=headers, response_body=body)

    def keep_longer(self) -> None:
        """For as long as providers may remember a downstream key."""
        retention = self.operation.retention(took_downstream_key=True)
        finished = self._own(state__in=FINISHED)
        finished.update(retention=retention, expires_at=queries.from_now(retention))

    def mark_hook_failed(self, failure: str) -> None:
        unless_erased = Case(When(IS_ERASED, then=Value("")), default=Value(failure))
        self._own().update(state=State.HOOK_FAILED, failure=unless_erased)

    def block_again(self, **columns: Any) -> bool:
        """Put back the record of a key that was released. False if a retry has taken it."""
        try:
            with transaction.atomic(self.alias):
                # The lease keeps a decision about the released record from reaching this one.
                self._create(state=State.INDETERMINATE, lease=new_id(), **columns)
        except IntegrityError:
            return False
        return True

    # Its record

    @property
    def seal(self) -> Seal:
        return Seal(self.operation.digest, self.attempt.command_id)

    @cached_property
    def keep_trying_until(self) -> float:
        """No client waits for a queued call, so it tries for a whole lease to store its outcome."""
        if not is_in_queued_call():
            return 0
        return time.monotonic() + self.operation.rules.abandon_after.total_seconds()

    def as_held(self) -> HeldRecord:
        hold = self.attempt.hold
        return HeldRecord(
            alias=self.alias,
            schema=self.tenant.schema_name if self.tenant else "",
            digest=self.operation.digest,
            holder=hold.lease or hold.command_id,
            abandon_after=self.operation.rules.abandon_after,
        )

    def identity(self) -> dict[str, Any]:
        """The columns that say who asked for what, in a record and in an audit entry."""
        operation = self.operation
        return {
            "digest": operation.digest,
            "key": operation.key,
            "command_id": self.attempt.command_id,
            "request_id": self.attempt.request_id,
            "actor": operation.actor,
            "caller_id": operation.caller_id,
            "schema_name": operation.schema_name,
            "view_name": operation.view_name,
            "method": operation.method,
            "path": operation.path,
        }

    def with_key(self, *conditions: Q, **lookups: Any) -> Records:
        return queries.by_key(self.alias, self.operation.digest, Q(*conditions, **lookups))

    def running(self) -> Records:
        """Its record, for as long as that is still this attempt's to write."""
        return self._own(state=State.RUNNING)

    def _own(self, **lookups: Any) -> Records:
        hold = self.attempt.hold
        if hold.lease:
            return self.with_key(lease=hold.lease, **lookups)
        return self.with_key(command_id=hold.command_id, **lookups)

    def _retention(self) -> timedelta | None:
        # An earlier attempt may have taken a downstream key too.
        took_key = self.attempt.work.took_downstream_key or self.attempt.hold.took_over
        return self.operation.retention(took_downstream_key=took_key)

    def _description(self) -> dict[str, Any]:
        """The columns that no later write changes, but for the lease."""
        operation = self.operation
        fingerprint = operation.fingerprint.redacted
        return self.identity() | {
            "kind": operation.kind.value,
            "lease": self.attempt.hold.lease,
            "former_digest": operation.former_digest,
            "parent_id": operation.parent_id,
            "step_name": operation.step_name,
            "fingerprint": self.seal.fingerprint(fingerprint) if self._encrypts else fingerprint,
            "keyed_fingerprint": operation.fingerprint.keyed(operation.digest),
        }

    def _create(self, **columns: Any) -> None:
        rules = self.operation.rules
        resume_within = rules.doubt_may_last if rules.mode == "resumable" else None
        running = self._description() | {
            # Nobody sees a running receipt, unless a statement such as TRUNCATE commits it. It
            # must then be abandoned if its worker dies, so it begins as a reservation.
            "mode": Mode.RESERVATION if rules.mode == "receipt" else rules.mode,
            "state": State.RUNNING,
            # If its worker dies, nobody will know whether it took a downstream key.
            "retention": self.operation.retention(took_downstream_key=True),
            "store_response": rules.store_response,
            "created_at": UtcNow(),
            "abandon_after": rules.abandon_after,
            "abandon_at": UtcNow() + rules.abandon_after,
            "resume_within": resume_within,
            "resume_until": queries.from_now(resume_within),
            "settles_within": self.operation.settles_within,
            "keeps_deadline": False if resume_within else None,
        }
        # Unlike save(), this hands nothing to the project's post_save receivers.
        Record.objects.using(self.alias).bulk_create([Record(**running | columns)])

    def _completion(self, result: Result, *, hidden: bool) -> dict[str, Any]:
        return queries.completion(result, self._retention(), hidden=hidden) | {
            "mode": self.operation.rules.mode,
            "notes": self.attempt.work.notes,
            "failure": "",
        }

    # The statements of an ordinary request or step, which a database's own store may replace

    def is_held_for(self, length: timedelta) -> bool:
        return self.running().filter(abandon_at__gt=UtcNow() + length).exists()

    def renew(self, length: timedelta, progress: Progress) -> bool:
        columns: dict[str, Any] = {**progress, "abandon_at": UtcNow() + length}
        if columns.pop("is_out_of_doubt", False):
            columns["resume_until"] = UtcNow() + FOR_EVER
        return bool(self.running().update(**columns))

    def create_step(
        self, owner: Store, result: Result | None, length: timedelta, progress: Progress
    ) -> bool:
        """Only if it can `renew` the lease of its owner. A receipt step comes with its result."""
        # Only an operation has a `resume_within`, which a release renews.
        columns: dict[str, Any] = {"operation_id": owner.attempt.command_id, "resume_within": None}
        if result:
            columns |= self._completion(result, hidden=False)
        with transaction.atomic(self.alias, savepoint=False):
            if not owner.renew(length, progress):
                return False
            self._create(**columns)
        return True

    def _insert(self) -> bool:
        try:
            with transaction.atomic(self.alias):
                self._create()
        except IntegrityError:
            return False
        return True

    def _find(self) -> Row | None:
        rows = queries.as_rows(self.with_key())
        return rows[0] if rows else None

    def _delete_expired(self) -> None:
        queries.delete_rows(self.with_key(in_phase(Phase.EXPIRED)))

    def _complete(self, result: Result, *, hidden: bool) -> bool:
        return bool(self.running().update(**self._completion(result, hidden=hidden)))
