"""An attempt's reads and writes of its record, on any database."""

from datetime import timedelta
from typing import Any
from uuid import UUID

from django.db import IntegrityError, connections, transaction
from django.db.models import Case, Q, Value, When
from django.db.models.functions import Coalesce

from .. import _settings
from .._clock import UtcNow
from .._encryption import CannotDecrypt, Seal, keyring
from .._ids import new_id
from .._phases import FINISHED, Mode, Phase, State, in_phase
from ..models import Reconciliation, Record
from .attempt import Attempt
from .rows import Result, Row
from .rules import DefaultRetention
from .tenants import tenant_schema
from .transactions import Savepoint, savepoint

# Whoever is in the way but cannot be seen has not committed yet.
UNCOMMITTED = Row(State.RUNNING, Mode.RECEIPT)
# The columns that a record and an audit entry take from the attempt as they are.
IDENTITY = (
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


class Store:
    """Only an INSERT makes a key ours, and an UPDATE completes its record.

    Every write after the claim names the command id, or the lease of a resumable record. So an
    attempt that lost its key can never touch the record of the attempt that has it now.
    """

    def __init__(self, attempt: Attempt) -> None:
        # A malformed key must fail now, and not once the handler has run.
        self.encrypts = bool(keyring().first_id)
        self.attempt, self.alias = attempt, attempt.alias
        self.connection: Any = connections[self.alias]
        self.tenant = getattr(self.connection, "tenant", None)
        # The attempt itself, unless it is a step.
        self.operation = attempt
        self.took_over = self.lost_transaction = False
        self._new_digest = attempt.digest
        attempt.schema_name = getattr(self.connection, "schema_name", "")
        if self.alias != _settings.tenant_database():
            attempt.schema_name = tenant_schema(self.alias)

    def claim(self) -> Row | None:
        """None if the key is now ours, or else the row that has it."""
        attempt = self.attempt
        for digest in attempt.former_digests:
            attempt.digest = digest
            if (row := self.find()) and row.schema_name is None and not row.is_expired:
                return row
        attempt.digest = self._new_digest
        if not attempt.digest:  # Only an earlier release would take this request.
            return UNCOMMITTED
        if digests := self._with_other_downstream_keys():
            self._inherit_downstream_keys(digests)
        if self._insert():
            return None
        if row := self.find():
            if not row.is_expired:
                return row
            delete_rows(finished_steps(self.with_key(in_phase(Phase.EXPIRED))))
            self._delete_expired()
        return None if self._insert() else UNCOMMITTED

    def _with_other_downstream_keys(self) -> list[str]:
        """The digests under which format 1 would have given this operation other ones."""
        attempt, (public, whole, _) = self.attempt, self.attempt.fingerprint
        own = [attempt.digest] if public != whole or attempt.schema_name else []
        return [] if attempt.rules.mode == "receipt" else [*attempt.former_digests, *own]

    def _inherit_downstream_keys(self, digests: list[str]) -> None:
        """If format 1 began it and someone released it, the provider may have seen those."""
        attempt, trail = self.attempt, Reconciliation.objects.using(self.alias)
        released = trail.filter(digest__in=digests, action="released", schema_name=None)
        for digest in released.values_list("digest", flat=True)[:1]:
            attempt.former_digest = str(digest)
            attempt.fingerprint = attempt.fingerprint._replace(redacted=attempt.fingerprint.raw)

    def find(self) -> Row | None:
        """Raises `CannotDecrypt`, unless the record has expired and so is of no more use."""
        row = self._find()
        return opened(row, self.attempt.digest) if row and not row.is_expired else row

    def has_any(self, digests: list[str]) -> bool:
        records = Record.objects.using(self.alias).filter(digest__in=digests, schema_name=None)
        return records.exclude(expires_at__lte=UtcNow()).exists()

    def take_over(self, row: Row) -> bool:
        """Make an interrupted record ours. Of several attempts that try, one does."""
        attempt, length = self.attempt, self.attempt.rules.abandon_after
        interrupted = self.with_key(self._open_to_takeover(), command_id=row.command_id)
        if taken := interrupted.update(
            lease=attempt.lease,
            # Before `failure`, since MySQL assigns in order.
            stalls=Coalesce("stalls", 0) + Case(When(failure="", then=1), default=0),
            failure="",
            abandon_after=length,
            abandon_at=UtcNow() + length,
        ):
            attempt.command_id, self.took_over = str(row.command_id), True
        return bool(taken)

    def complete(self, result: Result, *, hidden: bool) -> bool:
        attempt = self.attempt
        if self.encrypts:
            result = sealed(attempt, result)
        if type(attempt.rules.retention) is DefaultRetention and not attempt.took_downstream_key:
            attempt.keep_longer = self._keep_longer
        drops_steps = attempt.lease and not attempt.rules.store_response
        if not (drops_steps or attempt.after_completion):
            return self._complete(result, hidden=hidden)
        with transaction.atomic(self.alias):
            completed = self._complete(result, hidden=hidden)
            if completed and drops_steps:
                finished_steps(self.with_key()).update(response_headers="", response_body=None)
            if completed and attempt.after_completion:
                attempt.after_completion()
        return completed

    def replace_result(self, result: Result) -> None:
        """That of the completed record, unless it has been erased."""
        status, headers, body = sealed(self.attempt, result)
        stored = self._own(state__in=FINISHED, response_body__isnull=False)
        stored.update(response_status=status, response_headers=headers, response_body=body)

    def savepoint(self) -> Savepoint | None:
        """None if the store has another way to tell that a receipt's transaction has ended."""
        return savepoint(self.alias)

    def save_notes(self) -> None:
        self.running().update(notes=self.attempt.notes)

    def release(self) -> bool:
        """Free the key, unless earlier attempts or steps may have had an effect under it."""
        if self.took_over:
            return self.end_lease()
        return bool(delete_rows(self.running().filter(step_names__isnull=True)))

    def end_lease(self, failure: str = "no effect", **columns: Any) -> bool:
        return bool(self.running().update(abandon_at=UtcNow(), failure=failure, **columns))

    def mark_indeterminate(self, failure: str) -> bool:
        columns = {"state": State.INDETERMINATE, "failure": failure, "notes": self.attempt.notes}
        return bool(self.running().update(**columns, retention=self._retention()))

    def block_again(self, **columns: Any) -> bool:
        """Put back the record of a key that was released. False if a retry has taken it."""
        try:
            with transaction.atomic(self.alias):
                # With a lease, so that a decision about the released record does not reach it.
                self._create(state=State.INDETERMINATE, lease=new_id(), **columns)
        except IntegrityError:
            return False
        return True

    def mark_hook_failed(self, failure: str) -> None:
        unless_erased = Case(When(key="", then=Value("")), default=Value(failure))
        self._own().update(state=State.HOOK_FAILED, failure=unless_erased)

    def find_half_committed(self, command_id: object) -> bool:
        """Whether a statement committed this receipt halfway. If so, it is now a reservation."""
        unfinished = Q(command_id=command_id, completed_at=None)
        # Read first, since an UPDATE would wait for whoever has claimed the key since.
        if found := self.with_key(unfinished).exists():
            receipt = self.with_key(unfinished, mode=Mode.RECEIPT)
            receipt.update(mode=Mode.RESERVATION, state=State.RUNNING)
        return found

    def has_written(self, state: State | None) -> bool:
        """Whether this attempt, and no operator, put its record in that state. None is released."""
        attempt = self.attempt
        if self._own().values_list("state", flat=True).first() != state:
            return False
        # Whoever settles a resumable record replaces its lease.
        if attempt.lease and (state or self.with_key(command_id=attempt.command_id)):
            return bool(state)
        trail = Reconciliation.objects.using(self.alias)
        return not trail.filter(command_id=attempt.command_id).exists()

    def with_key(self, *conditions: Q, **lookups: Any) -> Any:
        return by_key(self.alias, self.attempt.digest, Q(*conditions, **lookups))

    def running(self) -> Any:
        """Its record, for as long as that is still this attempt's to write."""
        return self._own(state=State.RUNNING)

    def _own(self, **lookups: Any) -> Any:
        if lease := self.attempt.lease:
            return self.with_key(lease=lease, **lookups)
        return self.with_key(command_id=self.attempt.command_id, **lookups)

    def _open_to_takeover(self) -> Q:
        return in_phase(Phase.INTERRUPTED)

    def _retention(self) -> timedelta | None:
        took_key = self.took_over or self.attempt.took_downstream_key
        return self.attempt.retention(took_downstream_key=took_key)

    def _keep_longer(self) -> None:
        retention = self._retention()
        finished = self._own(state__in=FINISHED)
        finished.update(retention=retention, expires_at=UtcNow() + retention)

    def _stored_fingerprint(self) -> str:
        plain = self.attempt.fingerprint.redacted
        return Seal.of(self.attempt).fingerprint(plain) if self.encrypts else plain

    def _create(self, **columns: Any) -> None:
        attempt, rules = self.attempt, self.attempt.rules
        resume_within = rules.resume_within if attempt.lease else None
        running = {
            **{name: getattr(attempt, name) for name in (*IDENTITY, "kind", "lease")},
            "former_digest": attempt.former_digest,
            "parent_id": attempt.parent_id,
            "fingerprint": self._stored_fingerprint(),
            "keyed_fingerprint": attempt.fingerprint.keyed(attempt.digest),
            # Nobody sees a running receipt, unless a statement such as TRUNCATE commits it. It
            # must then be abandoned if its worker dies, so it begins as a reservation.
            "mode": Mode.RESERVATION if rules.mode == "receipt" else rules.mode,
            "state": State.RUNNING,
            "retention": attempt.retention(took_downstream_key=True),  # Should its worker die.
            "store_response": rules.store_response,
            "created_at": UtcNow(),
            "abandon_after": rules.abandon_after,
            "abandon_at": UtcNow() + rules.abandon_after,
            "resume_within": resume_within,
            "resume_until": resume_within and UtcNow() + resume_within,
        }
        # Unlike save(), this hands nothing to the project's post_save receivers.
        Record.objects.using(self.alias).bulk_create([Record(**running | columns)])

    def _completion(self, result: Result, *, hidden: bool) -> dict[str, Any]:
        rules = self.attempt.rules
        columns = completion(result, self._retention(), hidden=hidden)
        return {**columns, "mode": rules.mode, "notes": self.attempt.notes, "failure": ""}

    # The statements of an ordinary request or step, which a database's own store may replace.

    def is_held_for(self, length: timedelta) -> bool:
        return self.running().filter(abandon_at__gt=UtcNow() + length).exists()

    def renew(self, length: timedelta, progress: dict[str, Any]) -> bool:
        """`progress` may have `step_names`, `stalls` and `object_hidden`."""
        return bool(self.running().update(abandon_at=UtcNow() + length, **progress))

    def create_step(
        self, operation: "Store", result: Result | None, length: timedelta, progress: dict[str, Any]
    ) -> bool:
        """Only if it can `renew` the operation's lease. A receipt step's comes with its result."""
        columns = self._completion(result, hidden=False) if result else {}
        columns |= {"operation_id": operation.attempt.command_id}
        with transaction.atomic(self.alias, savepoint=False):
            if not operation.renew(length, progress):
                return False
            if self.attempt.lease:
                deadline = operation.with_key().values_list("resume_until", flat=True).get()
                columns |= {"resume_within": None, "resume_until": deadline}
            self._create(step_name=self.attempt.step_name, **columns)
        return True

    def _insert(self) -> bool:
        try:
            with transaction.atomic(self.alias):
                self._create()
        except IntegrityError:
            return False
        return True

    def _find(self) -> Row | None:
        return next(map(Row._make, as_rows(self.with_key())), None)

    def _delete_expired(self) -> None:
        delete_rows(self.with_key(in_phase(Phase.EXPIRED)))

    def _complete(self, result: Result, *, hidden: bool) -> bool:
        return bool(self.running().update(**self._completion(result, hidden=hidden)))


def by_key(alias: str | None, digest: Any, holds: Q) -> Any:
    """The key's record, if the condition holds. A write must add none on an indexed column.

    MariaDB would write through that index, and above READ COMMITTED lock the gap in it where new
    records belong. Behind a CASE, a condition leaves it only the primary key.
    """
    record = Record.objects.db_manager(alias).filter(digest=digest)
    return record.filter(Case(When(holds, then=True), default=False)) if holds else record


def as_rows(records: Any, *more_columns: str) -> Any:
    return records.annotate(
        is_abandoned=Q(abandon_at__lte=UtcNow()),
        is_expired=Q(expires_at__lte=UtcNow()),
        is_interrupted=in_phase(Phase.INTERRUPTED),
    ).values_list(*Row._fields, *more_columns)


def opened(row: Row, digest: object) -> Row:
    """With what was sealed in the clear. Raises `CannotDecrypt`."""
    seal = Seal(digest, row.command_id)
    headers, body = seal.open_response(row.response_headers, row.response_body)
    try:
        fingerprint = seal.open_fingerprint(row.fingerprint)
    except CannotDecrypt:
        if body is not None or row.state not in FINISHED:
            raise
        fingerprint = ""  # There is no result to give, whichever request this is.
    return row._replace(fingerprint=fingerprint, response_headers=headers, response_body=body)


def sealed(owner: Any, result: Result) -> Result:
    return Result(result.status, *Seal.of(owner).response(result.headers, result.body))


def completion(result: Result, retention: Any, *, hidden: bool) -> dict[str, Any]:
    return {
        "state": State.COMPLETED,
        "object_hidden": hidden,
        "retention": retention,
        "completed_at": UtcNow(),
        "expires_at": retention and UtcNow() + retention,
        "response_status": result.status,
        "response_headers": result.headers,
        "response_body": result.body,
    }


def delete_rows(queryset: Any) -> int:
    """One DELETE with the queryset's conditions.

    If anything listens to the deletion signals, `delete()` selects first and then deletes by
    primary key, which would take a record that had changed in between.
    """
    return queryset._raw_delete(queryset.db)


def finished_steps(operations: Any) -> Any:
    ids = operations.filter(step_names__isnull=False).values_list("command_id", flat=True)
    return Record.objects.using(operations.db).filter(
        operation_id__in=list(ids), state__in=FINISHED
    )


def expire_if_orphaned(steps: Any, operation_id: UUID | str) -> None:
    """A step is purged with its operation, so one that finishes after that needs its own expiry."""
    operation = Record.objects.using(steps.db).filter(command_id=operation_id)
    # An expired operation counts as gone, since a purge may be deleting it just now.
    if not operation.exclude(expires_at__lte=UtcNow()).exists():
        steps.filter(state__in=FINISHED).update(expires_at=UtcNow())
