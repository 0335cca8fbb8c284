"""The steps of a resumable attempt: each is an operation of its own, fenced by that one's lease."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from threading import Lock
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, transaction
from django.db.transaction import TransactionManagementError

from .. import _ids, signals
from ..exceptions import Indeterminate, InProgress, Refused, Unavailable
from ..models import UNRESOLVED, Kind, Mode, Record, State, UtcNow
from . import values
from .attempt import Attempt, Completed, Result, Row
from .rules import ModeName, Rules
from .store import UNCOMMITTED, Store, as_rows, expire_if_orphaned, opened
from .transactions import aliases_in_transaction, reconnect_if_lost

MAX_STEPS = 1000
_Mode = Callable[[Store], AbstractContextManager[None]]


class Lease:
    """An attempt's hold on a resumable operation. Once that is taken over, nothing renews it."""

    def __init__(self, store: Store, step_names: list[str] | None = None) -> None:
        self.store = store
        self.step_names = step_names or []
        self.is_lost = False

    def confirm(self, length: timedelta) -> bool:
        """Whether it still holds. Renewing costs a commit, so a fresh lease is left as it is."""
        is_fresh = self.store.running().filter(abandon_at__gt=UtcNow() + length * 0.9).exists()
        return is_fresh or self.renew(length)

    def renew(self, length: timedelta, beginning: str | None = None) -> bool:
        """It locks the operation's record, so no takeover can pass the rest of the transaction."""
        if beginning and beginning not in self.step_names:
            self.step_names.append(beginning)
        names = {"step_names": self.step_names} if beginning else {}
        self.is_lost = not self.store.running().update(abandon_at=UtcNow() + length, **names)
        return not self.is_lost

    def steps(self) -> Any:
        digests = _ids.step_digests(self.store.attempt.command_id, self.step_names)
        return Record.objects.using(self.store.alias).filter(digest__in=digests)


class StepStore(Store):
    """A step begins, and but for a reservation completes, only while the lease holds."""

    def __init__(self, step: Attempt, name: str, lease: Lease) -> None:
        super().__init__(step)
        self.operation = lease.store.attempt
        self._name, self._lease, self._may_exist = name, lease, name in lease.step_names
        # A reservation has a deadline of its own. Any other step is covered by the operation's.
        own = timedelta(0) if step.rules.mode == "reservation" else step.rules.abandon_after
        self.lease_length = max(own, self.operation.rules.abandon_after)

    def claim(self) -> Row | None:
        if self.attempt.rules.mode == "receipt":
            # It is inserted last: a stalled worker's uncommitted row would block the takeover.
            return self.find() if self._may_exist else None
        with transaction.atomic(self.alias):
            if not self._lease.renew(self.lease_length, beginning=self._name):
                return UNCOMMITTED
            if not (row := self.find() if self._may_exist else None):
                self._create()
            elif self.attempt.lease and self.take_over(row):
                self.attempt.notes = self.running().values_list("notes", flat=True).get()
                return None
            return row

    def find_half_committed(self, command_id: object) -> bool:
        return False

    def _complete(self, result: Result, *, hidden: bool) -> bool:
        lease, mode = self._lease, self.attempt.rules.mode
        if mode == "reservation":
            return super()._complete(result, hidden=hidden)
        if mode == "receipt":
            if holds := lease.renew(self.lease_length, beginning=self._name):
                self._create(**self._completion(result, hidden=hidden))
            return holds
        with transaction.atomic(self.alias):
            return lease.renew(self.lease_length) and super()._complete(result, hidden=hidden)

    def _open_to_takeover(self) -> Any:
        # The lease is the operation's: its holder need not wait for a stale attempt's step.
        return self.with_key().filter(state=State.RUNNING, resume_until__gt=UtcNow())

    def _create(self, **columns: Any) -> None:
        if self.attempt.lease:
            deadline = self._lease.store.running().values_list("resume_until", flat=True).get()
            columns |= {"resume_within": None, "resume_until": deadline}
        super()._create(operation_id=self.operation.command_id, step_name=self._name, **columns)


class Steps:
    """Takes an interrupted operation over, and holds its attempt to the rules of steps."""

    def __init__(
        self, store: Store, reached: Collection[str], receipt: _Mode, reservation: _Mode
    ) -> None:
        self._store, self._attempt, self._reached = store, store.attempt, reached
        self._receipt, self._reservation = receipt, reservation
        self._lease = Lease(store)
        self._earlier: dict[str, Row] = {}
        self._unreached: list[str] = []
        self._finished: set[str] = set()
        self._one_at_a_time = Lock()
        self.running: Attempt | None = None
        # The step that raised, until it has been tried again and has finished.
        self._raised: tuple[str, BaseException] | None = None
        # Once set, it is how the attempt ends, whatever the user's code makes of the exception.
        self.refusal: Refused | None = None

    @property
    def have_begun(self) -> bool:
        """A receipt step that rolled back has left nothing, and does not count."""
        return bool(self._lease.step_names)

    def earlier_results(self) -> dict[str, Any]:
        bodies = {name: row.response_body for name, row in self._earlier.items()}
        return {name: values.decode(body) for name, body in bodies.items() if body is not None}

    # The attempt's beginning and its end

    def claim(self) -> Row | None:
        attempt, store = self._attempt, self._store
        row = store.claim()
        if not (row and row.is_interrupted and row.fingerprint == attempt.fingerprint):
            return row
        if attempt.authorise:
            attempt.authorise(row)
        own_id = attempt.command_id
        if not store.take_over(row):
            # Another attempt was quicker, or `resume_within` has just run out.
            row = store.claim()
            return UNCOMMITTED if row and row.is_interrupted else row
        try:
            self._read_earlier_steps()
        except BaseException:
            with suppress(Error):  # The lease then runs out by itself.
                store.end_lease()
            # An attempt that waits its turn may find the key expired, and begin afresh.
            attempt.command_id, store.took_over = own_id, False
            raise
        return None

    def _read_earlier_steps(self) -> None:
        attempt = self._attempt
        own = self._store.running().values_list("step_names", "waived_steps", "notes").first()
        if own is None:
            raise attempt.refuse(InProgress)
        names, waived, notes = own
        self._lease = Lease(self._store, names)
        rows = as_rows(self._lease.steps(), "step_name", "digest")
        found = {name: opened(Row._make(row), digest) for *row, name, digest in rows}
        for row in found.values():
            if row.state in UNRESOLVED and row.mode != Mode.RESUMABLE:
                is_alive = row.state == State.RUNNING and not row.is_abandoned
                raise attempt.refuse(InProgress if is_alive else Indeterminate, row)
        self._earlier = {name: found[name] for name in self._lease.step_names if name in found}
        excused = {*(waived or ()), *self._reached}
        self._unreached = [name for name in self._earlier if name not in excused]
        attempt.notes = notes

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Around the handler, whose ending counts only as far as its steps allow."""
        attempt = self._attempt
        attempt.steps = self
        try:
            yield
        except Exception as error:
            if self.refusal and error is not self.refusal:
                raise self.refusal from error
            if attempt.is_client_error and not self._raised:
                self._require_retraced()
            raise
        finally:
            attempt.steps = None
            attempt.no_effect = attempt.no_effect and not self.have_begun
        if self.refusal:
            raise self.refusal
        if self.running:
            raise ImproperlyConfigured(
                "The operation returned while a step was still running. Wait for each step."
            )
        if self._raised and (self.have_begun or not attempt.is_client_error):
            raise RuntimeError(
                f"The step {self._raised[0]!r} raised, yet the operation returned. An exception is "
                "not a result: let it propagate, and return expected outcomes, such as a declined "
                "card, as values."
            ) from self._raised[1]
        if not attempt.failure:
            self._require_retraced()

    def expire_orphans(self) -> None:
        """Once the lease is lost: a step may have finished after its operation had gone."""
        if self.have_begun:
            with suppress(Error):  # Housekeeping must not change what the caller is told.
                expire_if_orphaned(self._lease.steps(), self._attempt.command_id)

    # One step

    def run(
        self, name: str, function: Callable[[], Any], mode: ModeName, limit: timedelta | None
    ) -> Any:
        if not self._one_at_a_time.acquire(blocking=False):
            raise ImproperlyConfigured(
                f"The step {name!r} began inside or beside another. Steps run one at a time."
            )
        try:
            self._require_allowed(name)
            step = self._new_step(name, mode, limit)
            try:
                value = self._stored_or_run(name, function, step)
            except BaseException as error:
                self._raised = name, error
                if self._lease.is_lost and isinstance(error, Exception):
                    raise self._refuse(InProgress) from error
                if error is step.refusal and not isinstance(error, Unavailable):
                    raise self._refuse(type(step.refusal), step.row) from error
                raise
            self._raised = None
            self._finished.add(name)
            return value
        finally:
            self._one_at_a_time.release()

    def _require_allowed(self, name: str) -> None:
        if self.refusal:
            raise self.refusal
        if name in self._finished:
            raise ImproperlyConfigured(
                f"The step {name!r} has already run in this attempt. Give each step its own name."
            )
        if self._raised and self._raised[0] != name:
            raise ImproperlyConfigured(
                f"The step {name!r} cannot begin, since {self._raised[0]!r} raised. Try that one "
                "again or let its error propagate, and return expected outcomes as values."
            ) from self._raised[1]
        if aliases := aliases_in_transaction():
            raise ImproperlyConfigured(
                f"The step {name!r} must commit by itself, but a transaction is open on "
                f"{aliases[0]!r}. Move the atomic() inside the step."
            )

    def _new_step(self, name: str, mode: ModeName, limit: timedelta | None) -> Attempt:
        operation = self._attempt
        return Attempt(
            request_id=operation.request_id,
            rules=Rules(mode=mode, abandon_after=limit or operation.rules.abandon_after),
            alias=operation.alias,
            digest=_ids.step_digests(operation.command_id, [name])[0],
            lease=_ids.new_id() if mode == "resumable" else None,
            kind=Kind.STEP,
            key=f"{operation.key}/{name}"[: _ids.MAX_KEY_LENGTH],
            view_name=f"{operation.view_name}/{name}",
            actor=operation.actor,
            caller_id=operation.caller_id,
        )

    def _stored_or_run(self, name: str, function: Callable[[], Any], step: Attempt) -> Any:
        row, names = self._earlier.get(name), self._lease.step_names
        if name in self._unreached:
            self._unreached.remove(name)
        if row is None:
            self._require_retraced()
        if name not in names and len(names) >= MAX_STEPS:
            raise ValueError(
                f"An operation may have {MAX_STEPS} steps, and {name!r} would be one more. Do "
                "several items in each step, or give each item a once function of its own."
            )
        if row is None or row.state in UNRESOLVED:
            if row and row.mode == Mode.RESUMABLE and step.rules.mode != "resumable":
                raise self._stop(f"the unfinished step {name!r} is no longer resumable")
            try:
                return self._run_step(name, function, step)
            except Completed:
                row = step.row
        if row.response_body is None:
            raise self._stop(f"the result of the step {name!r} is not stored")
        step.announce(signals.replayed, command_id=row.command_id)
        return values.decode(row.response_body)

    def _run_step(self, name: str, function: Callable[[], Any], step: Attempt) -> Any:
        store = StepStore(step, name, self._lease)
        is_receipt = step.rules.mode == "receipt"
        if is_receipt:
            with step.unavailable_if_transient():
                reconnect_if_lost(store.alias)
                if not self._lease.confirm(store.lease_length):
                    raise step.refuse(InProgress)
        self.running = step
        try:
            with (self._receipt if is_receipt else self._reservation)(store):
                value = values.call(step, function)
        finally:
            self.running = None
        if step.is_stored:
            return value
        if step.is_late:
            raise step.refuse(InProgress)
        if step.no_effect:
            raise TransactionManagementError(
                f"The step {name!r} returned, but mark_no_effect() had undone it. Raise instead, "
                "or return a value that says why nothing was done."
            )
        raise step.refuse(Unavailable, why="The step ran, but its result could not be stored.")

    def _require_retraced(self) -> None:
        if self._unreached:
            raise self._stop(f"an attempt did not reach the earlier step {self._unreached[0]!r}")

    def _refuse(self, kind: type[Refused], row: Row | None = None) -> Refused:
        self.refusal = self._attempt.refuse(kind, row)
        return self.refusal

    def _stop(self, why: str) -> Refused:
        """For good: the operation then waits for a person."""
        attempt = self._attempt
        attempt.may_resume, attempt.failure = False, why
        row = Row(State.INDETERMINATE, Mode.RESUMABLE, request_id=attempt.request_id)
        return self._refuse(Indeterminate, row)
