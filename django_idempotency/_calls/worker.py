"""Runs queued calls. It holds no lock: if two workers run one call, `once` decides between them.

due --an attempt is counted, and the next one set--> run --its record is completed--> deleted
                                                      |--it fails or dies-----------> due again
                                                      |--it is indeterminate--------> waits
                                                      '--no retry can help----------> given up
"""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections
from django.db.models import Case, Exists, Q, When
from django.db.models.functions import Coalesce

from .. import _ids, _settings, signals
from .._clock import UtcNow
from .._encryption import Seal
from .._engine import functions, tenants, values
from .._engine.attempt import Attempt
from .._engine.fingerprints import Fingerprint
from .._engine.functions import Function
from .._engine.store import delete_rows
from .._engine.transactions import aliases_in_transaction, reconnect_if_lost, with_retries
from .._text import dotted_name
from ..exceptions import Conflict, GiveUp, ResultGone
from ..models import QueuedCall, Record
from . import registry, schedule
from .handing_over import hand_over
from .queueing import place_mark

_BATCH_SIZE = 20
# A record that expires within this time may be gone before a call that counts on it has run.
_EXPIRY_MARGIN = timedelta(minutes=1)


def serve_all(is_stopping: Callable[[], bool] = bool) -> int:
    """Serve each due call once, and those that they queue in turn."""
    registry.import_functions()
    shift = Shift(is_stopping)
    while shift.serve_round():
        pass
    if shift.outages:
        raise next(iter(shift.outages.values()))
    return shift.served


class Shift:
    """Serves a call once at most. A database or a schema that fails is left, and the rest go on."""

    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self.served = 0
        self.outages: dict[tuple[str, str], Error] = {}
        self._is_stopping, self._left = is_stopping, set[UUID]()

    def serve_round(self) -> bool:
        """A batch from each schema, so that no backlog holds up another. False if none was due."""
        before, places = self.served, []
        for alias in _settings.databases():
            if (alias, "") not in self.outages:
                with self._surviving(alias, ""):
                    places += tenants.places([alias])
        for alias, schema in places:
            if (alias, schema) not in self.outages:
                with self._surviving(alias, schema), tenants.in_place(alias, schema):
                    self._serve_batch(alias)
        return self.served > before

    def _serve_batch(self, alias: str) -> None:
        serve, time = (_relay, "hand_over_at") if _settings.queue() else (run, "due_at")
        due = QueuedCall.objects.using(alias).filter(**{f"{time}__lte": UtcNow()})
        for call in due.order_by(time)[:_BATCH_SIZE]:
            if not (call.pk in self._left or self._is_stopping()):
                if not serve(call):
                    self._left.add(call.pk)
                self.served += 1

    @contextmanager
    def _surviving(self, alias: str, schema: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.outages[alias, schema] = error


def run_by_id(call_id: str) -> None:
    registry.import_functions()
    places = tenants.places(_settings.databases())
    marked = [place for place in places if call_id.endswith(place_mark(*place))]
    # A call in a shared table bears its tenant's mark, which may be another place's by chance.
    shared = [(alias, schema) for alias, schema in places if tenants.is_shared(schema)]
    for alias, schema in dict.fromkeys(marked + shared) if marked else places:
        with tenants.in_place(alias, schema):
            for call in QueuedCall.objects.using(alias).due().filter(pk=call_id):
                run(call)
                return


def _relay(call: QueuedCall) -> bool:
    again = UtcNow() + schedule.pause_after(call.handovers + 1)
    as_read = _row(call).filter(handovers=call.handovers, hand_over_at__lte=UtcNow())
    if as_read.update(hand_over_at=again, handovers=call.handovers + 1):
        hand_over(str(call.pk))
    return False


def run(call: QueuedCall) -> bool:
    """Make one attempt, unless another worker was quicker. True if the call is done with."""
    if aliases := aliases_in_transaction():
        raise ImproperlyConfigured(
            f"Each queued call must commit by itself, but a transaction is open on {aliases[0]!r}."
        )
    function, alias = registry.find(call.name, call.module), str(call._state.db)
    if not _take(call, function):
        return False
    attempt, error = _attempt_at(call, function), None
    try:
        with tenants.as_tenant(call.schema_name):
            functions.run(attempt, _bound(call, function, attempt))
    except Exception as raised:
        error = raised
    for connection in connections.all(initialized_only=True):
        reconnect_if_lost(connection.alias)
    was_replayed = attempt.row and isinstance(attempt.refusal, ResultGone | None)
    if is_done := bool(attempt.is_stored or was_replayed):
        with_retries(alias, partial(delete_rows, _row(call)))
    else:
        with_retries(alias, partial(_record_failure, call, function, attempt, error))
    signals._raise_if_time_limit(error)
    return is_done


def _row(call: QueuedCall) -> Any:
    return QueuedCall.objects.using(call._state.db).filter(pk=call.pk)


def _take(call: QueuedCall, function: Function | None) -> bool:
    """Count the attempt as failed before it runs, since it may kill this process."""
    as_read = _row(call).due().filter(attempts=call.attempts)
    failing = {"failing_since": Coalesce("failing_since", UtcNow())}
    if retention := function and function.rules.retention:
        own = Record.objects.using(as_read.db).filter(digest=call.digest)
        remembered = own.exclude(expires_at__lte=UtcNow() + _EXPIRY_MARGIN)
        too_old = as_read.filter(~Exists(remembered), waiting_since__lte=UtcNow() - retention)
        why = "it waited for longer than its retention, so an earlier run may be forgotten"
        if too_old.update(**schedule.due(None), **failing, failure=why):
            _log(call, f"given up: {why}", logging.ERROR)
            return False
    call.attempts += 1
    columns = {**_due_again(call, function), **failing, "waits_for": call.digest}
    return bool(as_read.update(**columns, attempts=call.attempts))


def _due_again(call: QueuedCall, function: Function | None) -> dict[str, Any]:
    patience = function.give_up_after if function else functions.GIVE_UP_AFTER
    out_of_patience = When(failing_since__lte=UtcNow() - patience, then=None)
    return schedule.due(
        Case(out_of_patience, default=UtcNow() + schedule.pause_after(call.attempts))
    )


def _attempt_at(call: QueuedCall, function: Function | None) -> Attempt:
    attempt = Attempt(
        request_id=_ids.new_id(),
        alias=str(call._state.db),
        digest=str(call.digest),
        parent_id=str(call.parent_id) if call.parent_id else None,
        kind="function",
        key=call.key,
        view_name=call.name,
    )
    if function:  # A worker has better things to do than wait for a duplicate.
        attempt.rules = replace(function.rules, wait=timedelta(0))
    return attempt


def _bound(call: QueuedCall, function: Function | None, attempt: Attempt) -> Callable[[], Any]:
    if function is None:
        raise UnknownFunction
    stored = Seal(call.digest, call.pk).open_arguments(call.arguments)
    fingerprint, (args, kwargs) = values.decode(stored.encode())
    function.require_fit(args, kwargs)  # A deploy may have changed it. That must block no key.
    attempt.fingerprint = Fingerprint(*fingerprint)
    return partial(function.body, *args, **kwargs)


class UnknownFunction(Exception):
    """No module that this process has imported defines a `once` function of that name."""


def _record_failure(
    call: QueuedCall, function: Function | None, attempt: Attempt, error: Exception | None
) -> None:
    causes, row = list(_causes(error)), _row(call)
    final = next((each for each in causes if isinstance(each, Conflict | GiveUp)), None)
    cause = final or error
    failure = dotted_name(cause) if cause else "its result was not stored"
    if isinstance(cause, UnknownFunction):
        failure = "the worker knows no function of this name"
    elif attempt.no_effect and not cause:
        failure = "mark_no_effect()"
    if final:
        row.update(**schedule.due(None), failure=failure)
    elif blocked_by := attempt.blocked_by or _left_indeterminate(attempt):
        # Reconciling wakes it. It is still tried, in case that happened a moment ago.
        waiting = {
            **schedule.afresh(),
            **schedule.due(UtcNow() + schedule.pause_after(call.attempts)),
        }
        row.update(**waiting | {"failure": failure, "waits_for": blocked_by})
    elif not row.exclude(due_at=None).update(**_due_again(call, function), failure=failure):
        row.update(failure=failure)
    is_given_up = row.given_up().exists()
    # The frames, but not the message, which can quote an argument or a credential.
    frames = "".join(traceback.format_tb(cause.__traceback__ if cause else None))
    what = f"{'given up' if is_given_up else 'failed'}: {failure}\n{frames}".rstrip()
    _log(call, what, logging.ERROR if is_given_up else logging.WARNING)


def _left_indeterminate(attempt: Attempt) -> object:
    """The digest to wait for. The next attempt would find it, but this one may be the last."""
    own, records = attempt.command_id, Record.objects.using(attempt.alias).indeterminate()
    if records.filter(Q(command_id=own) | Q(operation_id=own)).exists():
        return attempt.digest
    return records.filter(parent_id=own).values_list("digest", flat=True).first()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An inner call's refusal arrives wrapped."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _log(call: QueuedCall, what: str, level: int) -> None:
    signals._log(level, "call=%s name=%s attempt=%s %s", call.pk, call.name, call.attempts, what)
