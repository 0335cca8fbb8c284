"""The steps of a resumable attempt: each is an operation of its own, fenced by that one's lease."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import partial
from threading import Lock
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, transaction
from django.db.models import Q
from django.db.transaction import TransactionManagementError

from .. import _ids, signals
from .._clock import UtcNow
from .._encryption import CannotDecrypt
from .._phases import UNRESOLVED, Kind, Mode, State
from ..exceptions import Indeterminate, InProgress, Refused, Unavailable
from ..models import Record
from . import handlers, values
from .attempt import Attempt, Completed, OutOfReach, running_step
from .backends import store_for
from .context import call_with
from .fingerprints import of_step_arguments
from .rows import Result, Row
from .rules import NAME, REQUIREMENTS, ModeName, Rules, validate
from .store import UNCOMMITTED, Store, as_rows, expire_if_orphaned
from .transactions import aliases_in_transaction, reconnect_if_lost

MAX_STEPS = 1000
# Each step rewrites its operation's list of names, so a whole one would take quadratic space.
_MAX_LISTED = 50
_MAX_DOUBLINGS = 12
_OF_A_STEP = {**REQUIREMENTS, "name": NAME, "fn": (callable, "a callable, such as a function")}
_Mode = Callable[[Store], AbstractContextManager[None]]


class Lease:
    """An attempt's hold on a resumable operation. Once that is taken over, nothing renews it."""

    def __init__(self, store: Store, step_names: Collection[str] = (), stalls: int = 0) -> None:
        self.store = store
        self.step_names = list(step_names)
        self.is_lost = False
        # Or a step that is slower than the lease would be taken over for ever.
        self._factor = 2 ** min(stalls, _MAX_DOUBLINGS)

    def confirm(self, length: timedelta) -> bool:
        """Whether it still holds. Renewing costs a commit, so a fresh lease is left as it is."""
        return self.store.is_held_for(self._lengthened(length) * 0.9) or self.renew(length)

    def renew(self, length: timedelta, beginning: str | None = None, **progress: Any) -> bool:
        """It locks the operation's record, so no takeover can pass the rest of the transaction."""
        progress |= self._listing(beginning) if beginning else {}
        self.is_lost = not self.store.renew(self._lengthened(length), progress)
        return not self.is_lost

    def add_step(
        self, step: Store, length: timedelta, result: Result | None = None, **progress: Any
    ) -> bool:
        """Renew it and create the step's record: both, or neither."""
        progress |= self._listing(str(step.attempt.step_name))
        self.is_lost = not step.create_step(self.store, result, self._lengthened(length), progress)
        return not self.is_lost

    def steps(self) -> Any:
        operation_id = self.store.attempt.command_id
        return Record.objects.using(self.store.alias).filter(operation_id=operation_id)

    def _listing(self, name: str) -> dict[str, list[str]]:
        names = self.step_names
        names += [] if name in names else [name]
        return {"step_names": [*names[:-1][: _MAX_LISTED - 1], names[-1]]}

    def _lengthened(self, length: timedelta) -> timedelta:
        return max(length, min(length * self._factor, timedelta(days=1)))


class StepStore(Store):
    """A step begins, and but for a reservation completes, only while the lease holds."""

    def __init__(self, step: Attempt, name: str, lease: Lease) -> None:
        super().__init__(step)
        self.operation, self._backend = lease.store.attempt, store_for(step)
        self._name, self._lease, self._may_exist = name, lease, name in lease.step_names
        # A reservation has a deadline of its own. Any other step is covered by the operation's.
        own = timedelta(0) if step.rules.mode == "reservation" else step.rules.abandon_after
        self.lease_length = max(own, self.operation.rules.abandon_after)

    def claim(self) -> Row | None:
        if self.attempt.rules.mode == "receipt":
            # It is inserted last: a stalled worker's uncommitted row would block the takeover.
            return self.find() if self._may_exist else None
        if not self._may_exist:
            return None if self._add() else UNCOMMITTED
        with transaction.atomic(self.alias):
            if not self._lease.renew(self.lease_length, beginning=self._name):
                return UNCOMMITTED
            if not (row := self.find()):
                self._add()
            elif self.attempt.lease and self.take_over(row):
                self.attempt.notes = self.running().values_list("notes", flat=True).get()
                return None
            return row

    def block_again(self, **columns: Any) -> bool:
        """Unless its operation has ended, after which no attempt would run the step."""
        operation_id = self.operation.command_id
        if not self._lease.store.with_key(command_id=operation_id, state__in=UNRESOLVED).exists():
            return False
        return super().block_again(operation_id=operation_id, step_name=self._name, **columns)

    def find_half_committed(self, command_id: object) -> bool:
        return self.lost_transaction and self._add()

    def _add(self, result: Result | None = None, **progress: Any) -> bool:
        return self._lease.add_step(self._backend, self.lease_length, result, **progress)

    def _complete(self, result: Result, *, hidden: bool) -> bool:
        lease, operation, mode = self._lease, self.operation, self.attempt.rules.mode
        # A retry must not be turned away because this step put the view's object out of reach.
        progress: Any = {"object_hidden": True} if operation.is_object_hidden() else {}
        progress |= {"stalls": 0} if lease.store.took_over else {}
        if mode == "receipt":
            return self._add(result, **progress)
        if mode == "reservation":
            if progress:
                lease.store.running().update(**progress)
            return self._backend._complete(result, hidden=False)
        with transaction.atomic(self.alias):
            holds = lease.renew(self.lease_length, **progress)
            return holds and self._backend._complete(result, hidden=False)

    def _open_to_takeover(self) -> Q:
        # The lease is the operation's: its holder need not wait for a stale attempt's step.
        return Q(state=State.RUNNING, resume_until__gt=UtcNow())


class Steps:
    """Takes an interrupted operation over, and holds its attempt to the rules of steps."""

    def __init__(
        self, store: Store, reached: Collection[str], receipt: _Mode, reservation: _Mode
    ) -> None:
        self._store, self._attempt, self._reached = store, store.attempt, reached
        self._receipt, self._reservation = receipt, reservation
        self._lease, self._first_request_id = Lease(store), store.attempt.request_id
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
        return bool(self._lease.step_names) or self._attempt.has_queued

    @property
    def may_have_effects(self) -> bool:
        """If so, a client error must not stand: it would tell the client to use a new key."""
        if self.have_begun or self.refusal:
            return True
        # An earlier attempt had whatever effect comes before this point, so that must be none.
        is_at_first_step = self._raised and not self._attempt.took_downstream_key
        return self._store.took_over and not is_at_first_step

    def earlier_results(self) -> dict[str, Any]:
        results = {}
        for name in self._lease.step_names:
            row = self._find(self._new_step(name, "receipt", None))
            if row and row.response_body is not None:
                results[name] = values.decode(row.response_body)
        return results

    # The attempt's beginning and its end

    def claim(self) -> Row | None:
        attempt, store = self._attempt, self._store
        row = store.claim()
        if not (row and row.is_interrupted and attempt.is_retry_of(row)):
            return row
        if attempt.is_of_other_tenant(row):
            return row
        if attempt.authorise:
            try:
                attempt.authorise(row)
            except OutOfReach:
                # A 404 would say that nothing has happened, though steps may have run.
                raise attempt.refuse(Indeterminate, row) from None
        own_id = attempt.command_id
        if not store.take_over(row):
            # Another attempt was quicker, or `resume_within` has just run out.
            row = store.claim()
            return UNCOMMITTED if row and row.is_interrupted else row
        try:
            self._go_on_from(row)
        except BaseException:
            with suppress(Error):  # The lease then runs out by itself.
                store.end_lease()
            # An attempt that waits its turn may find the key expired, and begin afresh.
            attempt.command_id, store.took_over = own_id, False
            raise
        return None

    def _go_on_from(self, row: Row) -> None:
        attempt = self._attempt
        columns = ("step_names", "waived_steps", "stalls", "former_digest", "notes")
        if (own := self._store.running().values_list(*columns).first()) is None:
            raise attempt.refuse(InProgress)
        listed, waived, stalls, former_digest, notes = own
        self._first_request_id = row.request_id
        steps = self._lease.steps()
        unresolved = steps.filter(state__in=UNRESOLVED).exclude(mode=Mode.RESUMABLE)
        for step in map(Row._make, as_rows(unresolved)):
            is_alive = step.state == State.RUNNING and not step.is_abandoned
            raise attempt.refuse(InProgress if is_alive else Indeterminate, step)
        stored = dict.fromkeys(steps.order_by("created_at").values_list("step_name", flat=True))
        self._lease = Lease(self._store, dict.fromkeys(listed or ()) | stored, stalls)
        if stalls:
            self._lease.renew(attempt.rules.abandon_after)
        excused = {*(waived or ()), *self._reached}
        self._unreached = [n for n in self._lease.step_names if n in stored and n not in excused]
        # Downstream keys must be those that the first attempt had.
        attempt.fingerprint = attempt.fingerprint._replace(redacted=row.fingerprint)
        former_digest = attempt.digest if row.schema_name is None else former_digest
        attempt.former_digest, attempt.notes = former_digest and str(former_digest), notes

    @contextmanager
    def around_handler(self) -> Iterator[None]:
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
        if self._raised and (self.may_have_effects or not attempt.is_client_error):
            raise RuntimeError(
                f"The step {self._raised[0]!r} raised, yet the operation returned. An exception is "
                "not a result: let it propagate, and return expected outcomes, such as a declined "
                "card, as values."
            ) from self._raised[1]
        if attempt.failure:
            return
        self._require_retraced()
        has_got_anywhere = self.have_begun or self._raised or attempt.took_downstream_key
        if attempt.is_client_error and self._store.took_over and not has_got_anywhere:
            raise RuntimeError(
                "The operation returned a 4xx before its first step, but an earlier attempt may "
                "have had an effect. Move the check into the first step."
            )

    def expire_orphans(self) -> None:
        """Once the lease is lost: a step may have finished after its operation had gone."""
        if self.have_begun:
            with suppress(Error):  # Housekeeping must not change what the caller is told.
                expire_if_orphaned(self._lease.steps(), self._attempt.command_id)

    # One step

    def run(
        self, name: str, function: Any, args: tuple, mode: ModeName, limit: timedelta | None
    ) -> Any:
        is_alone = self._one_at_a_time.acquire(blocking=False)
        try:
            if failure := self.refusal or self._attempt.misuse:
                raise failure
            try:
                self._require_allowed(name, function, mode, limit, is_alone=is_alone)
                step = self._new_step(name, mode, limit)
                if args:
                    values.encode(args)  # Only these types compare alike in every attempt.
                    step.fingerprint = of_step_arguments(
                        function, args, may_hold_secrets=self._attempt.fingerprint.has_secrets
                    )
            except Exception as misuse:
                self._attempt.misused(misuse)
                raise
            try:
                value = self._stored_or_run(name, partial(function, *args), step)
            except BaseException as error:
                self._raised = name, error
                if self._lease.is_lost and isinstance(error, Exception):
                    raise self._refuse(InProgress) from error
                if error is not step.refusal:
                    raise
                if isinstance(error, Unavailable):  # The user's code may try the step again.
                    raise self._attempt.refuse(Unavailable) from error.__cause__
                raise self._refuse(type(step.refusal), step.row) from error
            self._raised = None
            self._finished.add(name)
            return value
        finally:
            if is_alone:
                self._one_at_a_time.release()

    def _require_allowed(
        self, name: str, function: Any, mode: ModeName, limit: timedelta | None, *, is_alone: bool
    ) -> None:
        given = {} if limit is None else {"abandon_after": limit}
        validate("step(): ", _OF_A_STEP, name=name, fn=function, mode=mode, **given)
        values.require_plain(function)
        if not is_alone:
            raise ImproperlyConfigured(
                f"The step {name!r} began inside or beside another. Steps run one at a time."
            )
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
        if len(self._lease.step_names) >= MAX_STEPS and name not in self._lease.step_names:
            raise ValueError(
                f"An operation may have {MAX_STEPS} steps, and {name!r} would be one more. Do "
                "several items in each step, or give each item a once function of its own."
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
            step_name=name,
            actor=operation.actor,
            caller_id=operation.caller_id,
            outer=operation,
        )

    def _find(self, step: Attempt) -> Row | None:
        """Each when it is reached, so that a resume holds one stored result at a time."""
        try:
            with step.unavailable_if_transient():
                return store_for(step).find()
        except CannotDecrypt as error:
            step.log(f"could not open the record {step.digest}. {error}")
            raise self._refuse(Unavailable) from error

    def _stored_or_run(self, name: str, function: Callable[[], Any], step: Attempt) -> Any:
        row = self._find(step) if name in self._lease.step_names else None
        if name in self._unreached:
            self._unreached.remove(name)
        if row is None:
            self._require_retraced()
        elif row.fingerprint and not step.is_retry_of(row):
            raise self._stop(f"the step {name!r} has other arguments than it had")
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
        def run() -> Any:
            with (self._receipt if is_receipt else self._reservation)(store):
                return handlers.call(step, function)

        store = StepStore(step, name, self._lease)
        is_receipt = step.rules.mode == "receipt"
        if is_receipt:
            with step.unavailable_if_transient():
                reconnect_if_lost(store.alias)
                if not self._lease.confirm(store.lease_length):
                    raise step.refuse(InProgress)
        self.running = step
        try:
            value = call_with(running_step, step, run)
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
        row = Row(State.INDETERMINATE, Mode.RESUMABLE, request_id=self._first_request_id)
        return self._refuse(Indeterminate, row)
