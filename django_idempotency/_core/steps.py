"""The steps of one attempt: each is an operation of its own, and together they keep to a path."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from threading import Lock
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error
from django.db.transaction import TransactionManagementError

from .. import _codes, _ids, exceptions, signals
from .._db.rows import Row
from .._db.steps import Lease, StepStore
from .._db.store import Store
from .._db.transactions import aliases_in_transaction, reconnect_if_lost
from ..models import UNRESOLVED, Mode, State
from . import events, outcome, receipt, reservation, values
from .attempt import Attempt
from .calls import Call, as_exception
from .operation import Rules, TurnedAway

MAX_STEPS = 1000


class Steps:
    def __init__(self, attempt: Attempt, rules: Rules, store: Store) -> None:
        self._attempt, self._rules, self._store = attempt, rules, store
        self._lease = Lease(store)
        self._earlier: dict[str, Row] = {}
        self._unreached: list[str] = []
        self._finished: set[str] = set()
        self._one_at_a_time = Lock()
        self.running: Attempt | None = None
        # The step that raised, until it has been tried again and has finished.
        self.raised: tuple[str, BaseException] | None = None
        # Once set, it is how the attempt ends, whatever the user's code makes of the exception.
        self.refusal: TurnedAway | None = None

    def resume(self, reached: Collection[str]) -> None:
        """Take up what the earlier attempts left. Raises `TurnedAway` if a step is in the way."""
        lease = Lease(self._store)
        earlier, waived, notes = lease.read_back()
        if lease.is_lost:
            raise TurnedAway(_codes.IN_PROGRESS)
        for row in earlier.values():
            if row.state in UNRESOLVED and row.mode != Mode.RESUMABLE:
                is_alive = row.state == State.RUNNING and not row.is_abandoned
                raise TurnedAway(_codes.IN_PROGRESS if is_alive else _codes.INDETERMINATE, row)
        # Not sooner: an attempt that waits its turn may find the key expired, and begin afresh.
        self._lease, self._earlier, self._attempt.notes = lease, earlier, notes
        self._unreached = [name for name in earlier if name not in {*waived, *reached}]

    @property
    def have_begun(self) -> bool:
        """A receipt step that rolled back has left nothing, and does not count."""
        return bool(self._lease.step_names)

    def earlier_results(self) -> dict[str, Any]:
        bodies = {name: row.response_body for name, row in self._earlier.items()}
        return {name: values.decode(body) for name, body in bodies.items() if body is not None}

    def run(
        self, name: str, function: Callable[[], Any], mode: str, limit: timedelta | None
    ) -> Any:
        if not self._one_at_a_time.acquire(blocking=False):
            raise ImproperlyConfigured(
                f"The step {name!r} began inside or beside another. Steps run one at a time."
            )
        try:
            self._require_allowed(name)
            return self._run_guarded(name, function, mode, limit)
        finally:
            self._one_at_a_time.release()

    def require_retraced(self) -> None:
        if self._unreached:
            name = self._unreached[0]
            raise self._stop_for_good(f"an attempt did not reach the earlier step {name!r}")

    def end_late(self) -> None:
        if self.have_begun:
            with suppress(Error):  # Housekeeping must not change what the caller is told.
                self._lease.expire_orphans()

    def _require_allowed(self, name: str) -> None:
        if self.refusal:
            raise as_exception(self.refusal, self._store.claim.view_name)
        if name in self._finished:
            raise ImproperlyConfigured(
                f"The step {name!r} has already run in this attempt. Give each step its own name."
            )
        if self.raised and self.raised[0] != name:
            raise ImproperlyConfigured(
                f"The step {name!r} cannot begin, since {self.raised[0]!r} raised. Try that one "
                "again or let its error propagate, and return expected outcomes as values."
            ) from self.raised[1]
        if aliases := aliases_in_transaction():
            raise ImproperlyConfigured(
                f"The step {name!r} must commit by itself, but a transaction is open on "
                f"{aliases[0]!r}. Move the atomic() inside the step."
            )

    def _run_guarded(
        self, name: str, function: Callable[[], Any], mode: str, limit: timedelta | None
    ) -> Any:
        try:
            value = self._stored_or_run(name, function, mode, limit)
        except BaseException as error:
            self.raised = name, error
            if self._lease.is_lost and isinstance(error, Exception):
                self.refusal = TurnedAway(_codes.IN_PROGRESS)
            elif not isinstance(error, TurnedAway):
                raise
            elif error.code == _codes.UNAVAILABLE:  # It concerns this step alone.
                raise as_exception(error, f"The step {name!r}") from error.__cause__
            else:
                self.refusal = error
            raise as_exception(self.refusal, self._store.claim.view_name) from error
        self.raised = None
        self._finished.add(name)
        return value

    def _stored_or_run(
        self, name: str, function: Callable[[], Any], mode: str, limit: timedelta | None
    ) -> Any:
        row = self._earlier.get(name)
        if name in self._unreached:
            self._unreached.remove(name)
        if row is None:
            self.require_retraced()
        store = self._store_for(name, mode, limit)
        if row is None or row.state in UNRESOLVED:
            if row and row.mode == Mode.RESUMABLE and mode != Mode.RESUMABLE:
                raise self._stop_for_good(f"the unfinished step {name!r} is no longer resumable")
            call = Call(function)
            if (row := self._run_call(name, call, store)) is None:
                return call.value
        if row.response_body is None:
            raise self._stop_for_good(f"the result of the step {name!r} is not stored")
        replayed = store.claim._replace(command_id=str(row.command_id))
        events.announce(signals.replayed, replayed, store.alias, attempt=self._attempt)
        return values.decode(row.response_body)

    def _store_for(self, name: str, mode: str, limit: timedelta | None) -> StepStore:
        operation, names = self._store.claim, self._lease.step_names
        if name not in names and len(names) >= MAX_STEPS:
            raise ValueError(
                f"An operation may have {MAX_STEPS} steps, and {name!r} would be one more. Do "
                "several items in each step, or give each item a once function of its own."
            )
        claim = operation._replace(
            digest=_ids.step_digests(operation.command_id, [name])[0],
            fingerprint="",
            key=f"{operation.key}/{name}"[: _ids.MAX_KEY_LENGTH],
            view_name=f"{operation.view_name}/{name}",
            method="",
            path="",
            mode=mode,
            command_id=_ids.new_id(),
            retention=None,
            abandon_after=limit or operation.abandon_after,
            attempt=_ids.new_id() if mode == Mode.RESUMABLE else None,
            resume_within=None,
        )
        # A reservation has a deadline of its own. Any other step is covered by the operation's.
        own = timedelta(0) if mode == Mode.RESERVATION else claim.abandon_after
        length = max(own, operation.abandon_after)
        return StepStore(self._lease, name, claim, length, may_exist=name in names)

    def _run_call(self, name: str, call: Call, store: StepStore) -> Row | None:
        mode = store.claim.mode
        rules = replace(self._rules, mode=mode, wait=timedelta(0), commit_client_errors=False)
        self.running = step = Attempt(self._attempt.request_id, rules=rules)
        try:
            if mode == Mode.RECEIPT:
                self._require_lease(store.lease_length)
                row = receipt.run(step, rules, call, store)
            else:
                row = reservation.run(step, rules, call, store, partial(_take_key, step, store))
        finally:
            self.running = None
        if row or step.is_stored:
            return row
        if step.is_late:
            raise TurnedAway(_codes.IN_PROGRESS)
        if step.no_effect or mode == Mode.RECEIPT:
            raise TransactionManagementError(
                f"The step {name!r} returned, but mark_no_effect() or set_rollback(True) had "
                "undone it. Raise instead, or return a value that says why nothing was done."
            )
        raise exceptions.Unavailable(f"The step {name!r} ran, but its result could not be stored.")

    def _require_lease(self, length: timedelta) -> None:
        with outcome.unavailable_if_transient():
            reconnect_if_lost(self._store.alias)
            if not self._lease.confirm(length):
                raise TurnedAway(_codes.IN_PROGRESS)

    def _stop_for_good(self, why: str) -> TurnedAway:
        self._attempt.needs_a_person = why
        row = Row(State.INDETERMINATE, Mode.RESUMABLE, request_id=self._attempt.request_id)
        return TurnedAway(_codes.INDETERMINATE, row)


def _take_key(step: Attempt, store: StepStore) -> Row | None:
    row = store.take_key()
    if store.took_over:
        step.notes = store.running().values_list("notes", flat=True).first() or {}
    return row
