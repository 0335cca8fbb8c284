"""The steps of a resumable attempt. Each is a small operation with a record and a mode of its own.

A takeover runs the handler again from its start. It must call every step that an earlier attempt
began, with the same arguments, before it begins a new one or returns. Otherwise it is *stopped*,
and the operation waits for a person.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import Error
from django.db.models import Q
from django.db.transaction import TransactionManagementError

from .. import _ids, signals
from .._clock import UtcNow
from .._encryption import CannotDecrypt
from .._phases import IN_DOUBT, Kind, Mode, Phase, has_phase
from ..exceptions import Indeterminate, InProgress, Refused, Unavailable
from ..models import HAS_LOOKUP
from . import handlers, queries, values
from .attempt import Attempt, Completed, OutOfReach, running_step
from .backends import store_for
from .context import call_with
from .doubts import Doubt
from .fingerprints import Fingerprint, of_step_arguments
from .leases import Lease, StepStore
from .lookups import Lookup
from .operation import Operation
from .rows import Row
from .rules import FOR_EVER, Rules
from .step_calls import StepCall
from .store import UNCOMMITTED, Store
from .transactions import aliases_in_transaction, leaving_nothing_open, reconnect_if_lost

MAX_STEPS = 1000
_Mode = Callable[[Store], AbstractContextManager[None]]


class _Raised(NamedTuple):
    step_name: str
    error: BaseException


class Steps:
    """Takes an interrupted operation over, and holds its attempt to the rules of steps."""

    def __init__(
        self, store: Store, reached: Collection[str], receipt: _Mode, reservation: _Mode
    ) -> None:
        """The modes are passed in, since `modes.py` imports this module."""
        self._store = store
        self._attempt = store.attempt
        self._waived = reached
        self._receipt = receipt
        self._reservation = reservation
        self._lease = Lease(store, Doubt(store))
        self._first_request_id = store.attempt.request_id
        # The steps that earlier attempts began, and that this one has yet to call.
        self._still_to_call: list[str] = []
        self._finished: set[str] = set()
        self._one_at_a_time = Lock()
        # The step that raised, until it has been tried again and has finished.
        self._raised: _Raised | None = None
        self.handler_is_running = False
        self.running: Attempt | None = None
        # Once set, it is how the attempt ends, whatever the user's code makes of the exception.
        self.refusal: Refused | None = None

    @property
    def have_begun(self) -> bool:
        """A receipt step that rolled back has left nothing, and does not count."""
        return bool(self._lease.step_names) or self._attempt.work.has_queued

    @property
    def may_have_effects(self) -> bool:
        """If so, a client error must not stand: it would tell the client to use a new key."""
        if self.have_begun or self.refusal:
            return True
        if not self._attempt.hold.took_over:
            return False
        # An earlier attempt got at least this far. That was harmless only if this attempt has come
        # to its first step without taking a downstream key.
        return self._raised is None or self._attempt.work.took_downstream_key

    @property
    def doubt(self) -> Doubt:
        return self._lease.doubt

    def earlier_results(self) -> dict[str, Any]:
        results = {}
        for name in self._lease.step_names:
            row = self._find(self._new_step(StepCall(name, bool, (), "receipt"), Fingerprint()))
            if row and row.response_body is not None:
                results[name] = values.decode_result(row.result, None)
        return results

    # The attempt's beginning

    def claim(self) -> Row | None:
        """None if the key is now ours, as a new one or by a takeover."""
        row = self._store.claim()
        if row is None or not self._may_take_over(row):
            return row
        try:
            self._attempt.origin.authorise(row)
        except OutOfReach:
            # A 404 would say that nothing has happened, though steps may have run.
            raise self._attempt.refuse(Indeterminate, row) from None
        if not self._store.take_over(row):
            # Another attempt was quicker, or `resume_within` has just run out.
            row = self._store.claim()
            return UNCOMMITTED if row and row.phase == Phase.INTERRUPTED else row
        try:
            self._load_progress(row)
        except BaseException:
            with suppress(Error):  # The lease then runs out by itself.
                self._store.end_lease()
            self._store.forget_takeover()
            raise
        return None

    def _may_take_over(self, row: Row) -> bool:
        operation = self._attempt.operation
        if row.phase != Phase.INTERRUPTED:
            return False
        return operation.is_retry_of(row) and not operation.is_of_other_tenant(row)

    def _load_progress(self, row: Row) -> None:
        """Read how far the earlier attempts got."""
        has_deadline = Q(resume_until__lt=UtcNow() + FOR_EVER / 2)
        columns = ("step_names", "waived_steps", "stalls", "notes", "keeps_deadline")
        own = self._store.running().values(*columns, has_deadline=has_deadline).first()
        if own is None:
            raise self._attempt.refuse(InProgress)
        self._first_request_id = row.request_id
        self._require_no_step_in_the_way()
        in_order = self._lease.steps().order_by("created_at")
        stored = [str(name) for name in in_order.values_list("step_name", flat=True)]
        # A released step has left only its name in the list, and a long list lacks its middle.
        begun = dict.fromkeys([*(own["step_names"] or ()), *stored])
        stalls = own["stalls"] or 0
        is_for_good = own["keeps_deadline"] is not False
        doubt = Doubt(self._store, has_deadline=own["has_deadline"], is_for_good=is_for_good)
        self._lease = Lease(self._store, doubt, begun, stalls)
        if stalls:
            self._lease.renew(self._attempt.operation.rules.abandon_after, {})
        required = set(stored) - {*(own["waived_steps"] or ()), *self._waived}
        self._still_to_call = [name for name in begun if name in required]
        self._attempt.work.inherit_notes(own["notes"])

    def _require_no_step_in_the_way(self) -> None:
        """Only a resumable step may run again without having been settled, and only in time."""
        can_ask = HAS_LOOKUP & has_phase(*IN_DOUBT)
        rows = queries.as_rows(self._lease.steps().in_the_way().exclude(can_ask))
        if rows:
            is_alive = rows[0].phase == Phase.RUNNING
            raise self._attempt.refuse(InProgress if is_alive else Indeterminate, rows[0])

    # The attempt's end

    @contextmanager
    def around_handler(self) -> Iterator[None]:
        """The handler's ending counts only as far as its steps allow."""
        self.handler_is_running = True
        try:
            yield
        except Exception as error:
            if self.refusal and error is not self.refusal:
                raise self.refusal from error
            if self._attempt.work.is_client_error and not self._raised:
                self._require_earlier_steps_called()
            raise
        finally:
            self.handler_is_running = False
        self._require_valid_return()

    def _require_valid_return(self) -> None:
        work = self._attempt.work
        if self.refusal:
            raise self.refusal
        if self.running:
            raise ImproperlyConfigured(
                "The operation returned while a step was still running. Wait for each step."
            )
        # A first step may turn the request down, as when it fails validation.
        is_harmless_refusal = work.is_client_error and not self.may_have_effects
        if self._raised and not is_harmless_refusal:
            raise RuntimeError(
                f"The step {self._raised.step_name!r} raised, yet the operation returned. An "
                "exception is not a result: let it propagate, and return expected outcomes, such "
                "as a declined card, as values."
            ) from self._raised.error
        if work.failure:
            return  # The operation is interrupted, so no result is stored.
        self._require_earlier_steps_called()
        has_got_anywhere = self.have_begun or self._raised or work.took_downstream_key
        if work.is_client_error and self._attempt.hold.took_over and not has_got_anywhere:
            raise RuntimeError(
                "The operation returned a 4xx before its first step, but an earlier attempt may "
                "have had an effect. Move the check into the first step."
            )

    def close_waived(self) -> None:
        """Once the operation is completed. A step that it did not call may be unfinished."""
        if set(self._lease.step_names) - self._finished:
            with suppress(Error):  # Housekeeping must not change what the caller is told.
                queries.close_steps(self._store.alias, self._attempt.command_id)

    def expire_orphans(self) -> None:
        """Once the lease is lost: a step may have finished after its operation had gone."""
        if self.have_begun:
            with suppress(Error):  # Housekeeping must not change what the caller is told.
                queries.expire_if_orphaned(self._lease.steps(), self._attempt.command_id)

    def before_downstream_key(self) -> None:
        """For a key that is taken outside the steps."""
        with self._attempt.unavailable_if_transient():
            if self.handler_is_running and not self._lease.doubt.keep():
                raise self._refuse(InProgress)

    # One step

    def run(self, call: StepCall) -> Any:
        is_alone = self._one_at_a_time.acquire(blocking=False)
        try:
            earlier_failure = self.refusal or self._attempt.work.misuse
            if earlier_failure:
                raise earlier_failure
            try:
                call.require_valid()
                self._require_turn(call.name, is_alone=is_alone)
                step = self._new_step(call, self._fingerprint(call))
            except Exception as misuse:
                self._attempt.work.misused(misuse)
                raise
            return self._run_and_track(call, step)
        finally:
            if is_alone:
                self._one_at_a_time.release()

    def _run_and_track(self, call: StepCall, step: Attempt) -> Any:
        """A refusal of the step is a refusal of its operation."""
        name = call.name
        try:
            value = self._stored_or_run(call, step)
        except BaseException as error:
            self._raised = _Raised(name, error)
            if step.operation.is_receipt and step.work.has_begun:
                self._after_rolled_back_step(step)
            if self._lease.is_lost and isinstance(error, Exception):
                raise self._refuse(InProgress) from error
            refusal = step.ending.refusal
            if refusal is None or error is not refusal:
                raise
            if isinstance(refusal, Unavailable):  # The user's code may try the step again.
                raise self._attempt.refuse(Unavailable) from refusal.__cause__
            raise self._refuse(type(refusal), step.ending.row) from refusal
        self._raised = None
        self._finished.add(name)
        return value

    def _after_rolled_back_step(self, step: Attempt) -> None:
        """It has left no record, so its operation must note that it began, or took a key."""
        doubt = self._lease.doubt
        with suppress(Error):  # The deadline then stays as it is.
            if step.work.took_downstream_key:
                doubt.keep()
            if doubt.has_deadline:
                self._store.renew(self._attempt.operation.rules.abandon_after, doubt.at_step())

    def _stored_or_run(self, call: StepCall, step: Attempt) -> Any:
        name = call.name
        row = self._find(step) if name in self._lease.step_names else None
        if name in self._still_to_call:
            self._still_to_call.remove(name)
        if row is not None:
            self._require_unchanged(name, step.operation, row)
        if row is not None and row.phase in IN_DOUBT and call.lookup:
            found = Lookup(step, row, self._lease).settle(
                partial(self._ask, call, step), call.function
            )
            if found:
                return values.decode_result(found, call.function)
            row = None
        if row is None:
            self._require_earlier_steps_called()
        if row is None or row.is_unresolved:
            try:
                return self._run_step(call, step)
            except Completed:  # A stale attempt has just finished it.
                row = step.ending.row
        if row is None or row.response_body is None:
            raise self._stop(f"the result of the step {name!r} is not stored")
        step.announce(signals.replayed, command_id=row.command_id)
        return values.decode_result(row.result, call.function)

    def _ask(self, call: StepCall, step: Attempt) -> object:
        """The lookup gets the step's downstream key, but nothing that it does is the step's."""
        assert call.lookup
        stand_in = Attempt.at(step.operation, step.request_id, outer=self._attempt)
        with leaving_nothing_open():
            return self._as_step(stand_in, partial(call.lookup, *call.args))

    def _as_step(self, step: Attempt, function: Callable[[], Any]) -> Any:
        self.running = step
        try:
            return call_with(running_step, step, function)
        finally:
            self.running = None

    def _run_step(self, call: StepCall, step: Attempt) -> Any:
        name = call.name
        store = StepStore(step, name, self._lease)
        if step.operation.is_receipt:
            mode = self._receipt
            self._confirm_lease(store)
        else:
            mode = self._reservation

        def call_in_mode() -> Any:
            with mode(store):
                return handlers.call(step, partial(call.function, *call.args), call.function)

        value = self._as_step(step, call_in_mode)
        if step.ending.is_stored:
            return value
        if step.ending.is_late:
            raise step.refuse(InProgress)
        if step.work.no_effect:
            raise TransactionManagementError(
                f"The step {name!r} returned, but mark_no_effect() had undone it. Raise instead, "
                "or return a value that says why nothing was done."
            )
        raise step.refuse(Unavailable, why="The step ran, but its result could not be stored.")

    def _confirm_lease(self, store: StepStore) -> None:
        """A receipt step writes nothing until it ends, so its claim would not notice a takeover."""
        with store.attempt.unavailable_if_transient():
            reconnect_if_lost(store.alias)
            if not self._lease.confirm(store.lease_length):
                raise store.attempt.refuse(InProgress)

    def _new_step(self, call: StepCall, fingerprint: Fingerprint) -> Attempt:
        name = call.name
        owner = self._attempt.operation
        step = Operation(
            kind=Kind.STEP,
            rules=Rules(
                mode=call.mode,
                abandon_after=call.abandon_after or owner.rules.abandon_after,
                resume_within=owner.rules.resume_within,
            ),
            alias=owner.alias,
            schema_name=owner.schema_name,
            digest=_ids.step_digests(self._attempt.command_id, [name])[0],
            fingerprint=fingerprint,
            key=f"{owner.key}/{name}"[: _ids.MAX_KEY_LENGTH],
            view_name=f"{owner.view_name}/{name}",
            step_name=name,
            actor=owner.actor,
            caller_id=owner.caller_id,
            settles_within=(call.settles_within or timedelta(0)) if call.lookup else None,
        )
        return Attempt.at(step, self._attempt.request_id, outer=self._attempt)

    def _fingerprint(self, call: StepCall) -> Fingerprint:
        if not call.args:
            return Fingerprint()
        has_secrets = self._attempt.operation.fingerprint.has_secrets
        with suppress(RecursionError):  # The fingerprint then says that they are too deep.
            values.require_comparable(call.args)
        return of_step_arguments(call.function, call.args, may_hold_secrets=has_secrets)

    def _find(self, step: Attempt) -> Row | None:
        """Each is read when it is reached, so that a resume holds one stored result at a time."""
        try:
            with step.unavailable_if_transient():
                return store_for(step).find()
        except CannotDecrypt as error:
            step.log(f"could not open the record {step.operation.digest}. {error}")
            raise self._refuse(Unavailable) from error

    # The rules

    def _require_turn(self, name: str, *, is_alone: bool) -> None:
        if not is_alone:
            raise ImproperlyConfigured(
                f"The step {name!r} began inside or beside another. Steps run one at a time."
            )
        if name in self._finished:
            raise ImproperlyConfigured(
                f"The step {name!r} has already run in this attempt. Give each step its own name."
            )
        if self._raised and self._raised.step_name != name:
            raise ImproperlyConfigured(
                f"The step {name!r} cannot begin, since {self._raised.step_name!r} raised. Try "
                "that one again or let its error propagate, and return expected outcomes as values."
            ) from self._raised.error
        open_on = aliases_in_transaction()
        if open_on:
            raise ImproperlyConfigured(
                f"The step {name!r} must commit by itself, but a transaction is open on "
                f"{open_on[0]!r}. Move the atomic() inside the step."
            )
        if len(self._lease.step_names) >= MAX_STEPS and name not in self._lease.step_names:
            raise ValueError(
                f"An operation may have {MAX_STEPS} steps, and {name!r} would be one more. Do "
                "several items in each step, or give each item a once function of its own."
            )

    def _require_unchanged(self, name: str, step: Operation, row: Row) -> None:
        had_arguments = bool(row.fingerprint)
        if had_arguments and not step.is_retry_of(row):
            raise self._stop(f"the step {name!r} has other arguments than it had")
        if row.is_unresolved and row.mode == Mode.RESUMABLE and step.rules.mode != "resumable":
            raise self._stop(f"the unfinished step {name!r} is no longer resumable")

    def _require_earlier_steps_called(self) -> None:
        if self._still_to_call:
            raise self._stop(
                f"an attempt did not reach the earlier step {self._still_to_call[0]!r}"
            )

    def _refuse(self, kind: type[Refused], row: Row | None = None) -> Refused:
        self.refusal = self._attempt.refuse(kind, row)
        return self.refusal

    def _stop(self, why: str) -> Refused:
        """For good: the operation then waits for a person."""
        self._attempt.ending.stopped(why)
        row = Row(Phase.INDETERMINATE, Mode.RESUMABLE, request_id=self._first_request_id)
        return self._refuse(Indeterminate, row)
