"""A reconciler's attempt at an interrupted operation, in place of a retry that never came."""

from collections.abc import Callable, Collection
from typing import Any

from django.db import transaction

from .. import _codes, _ids
from .._db.rows import Claim, Result, Row
from .._db.store import UNCOMMITTED, Store
from ..models import Record
from . import resumable
from .attempt import Attempt
from .calls import Call, as_exception
from .context import IdempotencyContext, as_current
from .operation import Rules, TurnedAway


class NotTaken(Exception):
    """The operation is no longer as the reconciler read it."""


def resume(
    record: Record,
    function: Callable[[dict[str, Any]], Any],
    *,
    reached: Collection[str],
    as_result: Callable[[Any], Result],
    hidden: bool,
    account_for: Callable[[Result, dict[str, Any]], None],
) -> None:
    """`account_for` gets the result and the notes, in the transaction that stores them."""
    store = _AuditedStore(record, hidden, account_for)
    claim = store.claim
    rules = Rules(mode=claim.mode, database=store.alias, abandon_after=claim.abandon_after)
    attempt = Attempt(claim.request_id, claim.key, claim, rules)
    work = _Resumption(attempt, function, as_result)
    try:
        with as_current(IdempotencyContext(attempt)):
            row = resumable.run(attempt, rules, work, store, reached)
    except TurnedAway as refusal:
        if not work.has_run and refusal.code != _codes.UNAVAILABLE:
            raise NotTaken from refusal.__cause__
        raise as_exception(refusal, claim.view_name) from refusal.__cause__
    if row:
        raise NotTaken


class _Resumption(Call):
    has_run = False

    def __init__(
        self, attempt: Attempt, function: Callable[..., Any], as_result: Callable[[Any], Result]
    ) -> None:
        def with_results() -> Any:
            self.has_run = True
            return function(attempt.steps and attempt.steps.earlier_results())

        super().__init__(with_results)
        self._as_result = as_result

    def keep(self, returned: Any) -> None:
        self._result = self._as_result(returned)


class _AuditedStore(Store):
    """It only takes over, and only from the attempt that the reconciler saw."""

    def __init__(self, record: Record, hidden: bool, account_for: Callable[..., None]) -> None:
        claim = Claim._make(getattr(record, name) for name in Claim._fields)
        ids = {"digest": str(record.digest), "request_id": _ids.new_id(), "attempt": _ids.new_id()}
        super().__init__(str(record._state.db), claim._replace(**ids))  # type: ignore[arg-type]
        self._seen, self._hidden, self._account_for = record.attempt, hidden, account_for

    def take_key(self) -> Row:
        return self.find() or UNCOMMITTED

    def complete(self, result: Result, notes: dict[str, Any], *, hidden: bool) -> bool:
        with transaction.atomic(self.alias):
            if completed := super().complete(result, notes, hidden=self._hidden):
                self._account_for(result, notes)
        return completed

    def _takeable(self) -> Any:
        return super()._takeable().filter(attempt=self._seen)
