"""Settling a step whose outcome is unknown, by asking its provider.

Happened       completes it
DidNotHappen   releases it, if its try had ended `settles_within` before the question; otherwise the
               attempt waits until then, or for a person if that try may still be running
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import Q

from .. import _settings
from .._clock import UtcNow, elapsed
from .._encryption import Seal
from .._ids import new_id
from .._phases import IN_DOUBT, Mode, has_phase
from ..exceptions import Indeterminate, InProgress, Refused, RetryAfter
from ..models import Reconciliation, Record
from . import queries, trail, values
from .attempt import Attempt
from .findings import DidNotHappen, Happened
from .leases import Lease
from .queries import Records
from .rows import Result, Row

OPERATOR = "lookup"
_Action = Reconciliation.Action


class Lookup:
    """Of one step, whose record `row` has been read as indeterminate."""

    def __init__(self, step: Attempt, row: Row, lease: Lease) -> None:
        self._step = step
        self._row = row
        self._lease = lease
        self._alias = step.operation.alias

    def settle(self, ask: Callable[[], object], function: Callable[..., Any]) -> Result | None:
        """The step's result, or None if it may run again. `function` is the step's own."""
        # The time is read first, since the provider may act while it is being asked.
        with self._step.unavailable_if_transient():
            record = self._in_doubt().annotate(now=UtcNow()).first()
        if record is None:
            raise self._step.refuse(InProgress)
        try:
            answer = ask()
        except Refused as refusal:  # It says nothing about the step.
            raise RuntimeError(f"The lookup of {record.step_name!r} was refused.") from refusal
        with self._step.unavailable_if_transient():
            return self._act_on(answer, record, function, asked_at=record.now)

    def _act_on(
        self, answer: object, record: Record, function: Callable[..., Any], asked_at: datetime
    ) -> Result | None:
        match answer:
            case Happened(value):
                result = Result(None, "", values.encode_result(value, function))
                self._complete(record, result)
                return result
            case DidNotHappen():
                self._require_settled(record, asked_at)
                self._release(record)
                return None
        raise TypeError(
            f"The lookup of {record.step_name!r} gave a {type(answer).__name__}. It must give "
            "reconciliation.Happened(result) or reconciliation.DidNotHappen(), or raise."
        )

    def _require_settled(self, record: Record, asked_at: datetime) -> None:
        # A provider that has forgotten a resumable step's key would deny what it has done.
        if record.failed_at is None or record.mode == Mode.RESUMABLE:
            raise self._step.refuse(Indeterminate, self._row)
        # A deploy may have shortened it since that try.
        lengths = (record.settles_within, self._step.operation.settles_within)
        settles_within = max(length for length in lengths if length is not None)
        time_left = settles_within - elapsed(record.failed_at, asked_at)
        if time_left.total_seconds() > 0:
            self._in_doubt().update(waits_until=UtcNow() + time_left)
            wait = RetryAfter(time_left)
            self._step.ending.raised(wait)  # It is the step's, so it vouches for nothing else.
            raise wait

    def _complete(self, record: Record, result: Result) -> None:
        if len(result.body or b"") > _settings.max_response_bytes():
            result = result.without_body()
        columns = queries.completion(queries.sealed(Seal.of(record), result), None, hidden=False)
        if record.lease:
            columns["lease"] = new_id()  # A stalled try must no longer find it as its own.
        with transaction.atomic(self._alias):
            self._require_lease()
            if not self._in_doubt().update(**columns):
                raise self._step.refuse(InProgress)
            self._account_for(record, _Action.COMPLETED, "It had happened.", result)

    def _release(self, record: Record) -> None:
        with transaction.atomic(self._alias):
            self._require_lease()
            if not queries.delete_rows(self._in_doubt(failed_at__isnull=False)):
                raise self._step.refuse(InProgress)
            self._account_for(record, _Action.RELEASED, "It had not happened.", None)

    def _require_lease(self) -> None:
        if not self._lease.renew(self._lease.store.operation.rules.abandon_after, {}):
            raise self._step.refuse(InProgress)

    def _account_for(self, record: Record, action: str, note: str, result: Result | None) -> None:
        trail.account_for(self._alias, record, action, note, OPERATOR, result, record.notes)

    def _in_doubt(self, **lookups: Any) -> Records:
        """Its record, unless someone has settled it since."""
        as_read = has_phase(*IN_DOUBT) & Q(command_id=self._row.command_id, **lookups)
        return queries.by_key(self._alias, self._step.operation.digest, as_read)
