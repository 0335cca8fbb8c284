"""Claims and completions, on any database."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from django.db import Error, IntegrityError, connections, transaction
from django.db.models import Case, Q, Value, When

from .._keyring import keyring
from ..models import INTERRUPTED, Mode, Reconciliation, Record, State, UtcNow
from .erasing import audit_late_result
from .rows import Claim, Result, Row, Sealed
from .transactions import with_retries
from .writes import completion, delete_rows, finished_steps, sealed, stored_mode

# Whoever is in the way but cannot be seen has not committed yet.
UNCOMMITTED = Row(State.RUNNING, Mode.RECEIPT)


class KeyTaken(Exception):
    """Another attempt's record was committed first, so this one's writes must roll back."""


class Store:
    """One attempt's access to its record.

    Every write after the claim names the command id, or a resumable attempt's own token. So an
    attempt that lost its key can never touch the record of the attempt that has it now.

    Results go in through `complete` and rows come out through `find`, which seal and open them.
    A subclass overrides `_complete` and `_find`, and so handles only what is stored.
    """

    def __init__(self, alias: str, claim: Claim) -> None:
        keyring()  # A malformed key must fail now, and not once the work has run.
        self.alias = alias
        self.claim = claim
        self.connection = connections[alias]
        self.took_over = False
        self.keeps_step_results = True

    def running(self) -> Any:
        """Its record, for as long as that is still this attempt's to write."""
        return self._own().filter(state=State.RUNNING)

    def take_key(self) -> Row | None:
        """None if the key is now ours, else its row. Only an INSERT can make it ours."""
        if self._insert():
            return None
        row = self.find()
        if row is not None:
            if not row.is_expired:
                return row
            for steps in finished_steps(self._with_key().expired()):
                delete_rows(steps)
            self._delete_expired()
        return None if self._insert() else UNCOMMITTED

    def find(self) -> Row | None:
        """Raises `CannotDecrypt`, unless the record has expired and so is of no more use."""
        row = self._find()
        return row.opened(self.claim.digest) if row and not row.is_expired else row

    def take_over(self, row: Row) -> bool:
        """Make an interrupted record ours. Of several attempts that try, one does."""
        claim = self.claim
        interrupted = self._takeable().filter(command_id=row.command_id)
        if taken := interrupted.update(
            attempt=claim.attempt,
            request_id=claim.request_id,
            abandon_after=claim.abandon_after,
            abandon_at=UtcNow() + claim.abandon_after,
        ):
            self.claim, self.took_over = claim._replace(command_id=str(row.command_id)), True
        return bool(taken)

    def complete(self, result: Result, notes: dict[str, Any], *, hidden: bool) -> bool:
        stored = sealed(self.claim, result)
        if self.keeps_step_results:
            return self._complete(stored, notes, hidden=hidden)
        with transaction.atomic(self.alias):
            if completed := self._complete(stored, notes, hidden=hidden):
                for steps in finished_steps(self._with_key()):
                    steps.update(response_headers="", response_body=None)
        return completed

    def mark_interrupted(self, failure: str, notes: dict[str, Any]) -> bool:
        return self._end_lease(failure=failure, notes=notes)

    def mark_indeterminate(self, failure: str, notes: dict[str, Any]) -> bool:
        return bool(self.running().update(state=State.INDETERMINATE, failure=failure, notes=notes))

    def mark_hook_failed(self, failure: str) -> None:
        unless_erased = Case(When(key="", then=Value("")), default=Value(failure))
        self._own().update(state=State.HOOK_FAILED, failure=unless_erased)

    def save_notes(self, notes: dict[str, Any]) -> None:
        self.running().update(notes=notes)

    def free_key(self) -> bool:
        if self.took_over:  # It cannot vouch for what the earlier attempts did.
            return self._end_lease()
        return bool(delete_rows(self.running().filter(step_names__isnull=True)))

    def give_back(self) -> None:
        """Undo the claim of an attempt that has not run. If this fails, time abandons it."""
        with suppress(Error):
            with_retries(self.alias, self._end_lease if self.claim.attempt else self.free_key)

    def left_it_as(self, state: State | None) -> bool:
        """Whether this attempt, and no operator, left its record in that state. None is freed."""
        if self._own().values_list("state", flat=True).first() != state:
            return False
        if self.claim.attempt:  # Whoever settles a resumable record replaces its token.
            same_id = self._with_key().filter(command_id=self.claim.command_id)
            if state or same_id.exists():
                return bool(state)
        trail = Reconciliation.objects.using(self.alias).filter(command_id=self.claim.command_id)
        return not trail.exists()

    def audit_late_result(self, result: Result | None, failure: str, notes: dict[str, Any]) -> bool:
        """Whether it was worth an entry."""
        audit_late_result(
            self.alias,
            self.claim,
            result,
            failure,
            notes,
            operation_digest=self._operation_digest(),
        )
        return True

    def outlived_rollback(self) -> bool:
        """Asked after a receipt's rollback: whether its record had committed all the same."""
        return False

    def let_go(self) -> None:
        """Called when a receipt's attempt ends, however it does."""

    def _operation_digest(self) -> str:
        return self.claim.digest

    def _mode_while_running(self) -> str:
        return self.claim.mode

    def _with_key(self) -> Any:
        return Record.objects.using(self.alias).filter(digest=self.claim.digest)

    def _own(self) -> Any:
        if self.claim.attempt:
            return self._with_key().filter(attempt=self.claim.attempt)
        return self._with_key().filter(command_id=self.claim.command_id)

    def _takeable(self) -> Any:
        return self._with_key().filter(INTERRUPTED)

    def _end_lease(self, **columns: Any) -> bool:
        return bool(self.running().update(abandon_at=UtcNow(), **columns))

    def _insert(self) -> bool:
        try:
            with transaction.atomic(self.alias):
                self._create(self._new_columns())
        except IntegrityError:
            return False
        return True

    def _new_columns(self) -> dict[str, Any]:
        claim = self.claim
        return {
            **claim._asdict(),
            "mode": stored_mode(claim, self._mode_while_running()),
            "state": State.RUNNING,
            "created_at": UtcNow(),
            "abandon_at": UtcNow() + claim.abandon_after,
            "resume_until": claim.resume_within and UtcNow() + claim.resume_within,
        }

    def _create(self, columns: dict[str, Any]) -> None:
        Record.objects.using(self.alias).bulk_create([Record(**columns)])

    def _complete(self, result: Sealed, notes: dict[str, Any], *, hidden: bool) -> bool:
        columns = completion(self.claim, result, hidden=hidden)
        mode = stored_mode(self.claim, self.claim.mode)
        return bool(self.running().update(mode=mode, notes=notes, failure="", **columns))

    def _find(self) -> Row | None:
        return next(map(Row._make, as_rows(self._with_key())), None)

    def _delete_expired(self) -> None:
        delete_rows(self._with_key().expired())


def as_rows(records: Any, *more_columns: str) -> Any:
    return records.annotate(
        is_abandoned=Q(abandon_at__lte=UtcNow()),
        is_expired=Q(expires_at__lte=UtcNow()),
        is_resumable=INTERRUPTED,
    ).values_list(*Row._fields, *more_columns)
