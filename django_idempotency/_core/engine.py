"""The way into the core."""

from collections.abc import Callable

from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from .. import _codes, _ids, signals
from .._db.mysql import MySQLStore
from .._db.postgres import PostgresStore
from .._db.postgres_receipts import PostgresReceiptStore
from .._db.rows import Claim, Row
from .._db.store import Store
from . import outcome, receipt, reservation, resumable
from .attempt import Attempt
from .events import announce
from .operation import Operation, Rules, TurnedAway
from .work import Work

_MODES: dict[str, Callable[[Attempt, Rules, Work, Store], Row | None]] = {
    "receipt": receipt.run,
    "reservation": reservation.run,
    "resumable": resumable.run,
}
_STORES: dict[str, type[Store]] = {"postgresql": PostgresStore, "mysql": MySQLStore}


def run(operation: Operation, rules: Rules, work: Work, attempt: Attempt) -> Row | None:
    """None if the work ran, or else the record to replay. Raises `TurnedAway`."""
    attempt.rules = rules
    attempt.claim = claim = Claim(
        **operation._asdict(),
        mode=rules.mode,
        command_id=attempt.command_id,
        request_id=attempt.request_id,
        retention=rules.retention,
        abandon_after=rules.abandon_after,
    )
    if rules.mode == "resumable":
        claim = claim._replace(attempt=_ids.new_id(), resume_within=rules.resume_within)
    store = _store_class(rules)(rules.database, claim)
    try:
        with outcome.escaping(work):
            if row := _MODES[rules.mode](attempt, rules, work, store):
                _admit_to_replay(row, attempt, rules, work, store)
            return row
    finally:
        attempt.rules = None


def run_without_key(rules: Rules, work: Work, attempt: Attempt) -> None:
    """Nothing is stored, but a receipt's work is still all or nothing."""
    with outcome.escaping(work):
        if rules.mode == "receipt":
            receipt.run_unrecorded(attempt, rules, work)
        else:
            work.run()


def run_covered(outer: Rules, rules: Rules, work: Work, attempt: Attempt) -> None:
    """Protected work that is called by work which holds the key, and so answers for both."""
    attempt = attempt.innermost
    outer = attempt.rules or outer
    if outer.mode == "resumable" and rules.mode != "resumable":
        raise ImproperlyConfigured(
            f"Resumable code calls a handler with a {rules.mode}, which would run again when it "
            "resumes. Call it in a step of that mode."
        )
    if outer.mode == "receipt" and (rules.mode, rules.database) != ("receipt", outer.database):
        raise ImproperlyConfigured(
            "A handler with a receipt calls one whose effects its rollback cannot undo: a "
            "reservation, or a receipt in another database. Give the caller a reservation."
        )
    vouched = attempt.no_effect
    try:
        run_without_key(rules, work, attempt)
    finally:
        attempt.no_effect = vouched  # It cannot vouch for what its caller did.


def _store_class(rules: Rules) -> type[Store]:
    vendor = connections[rules.database].vendor
    if (vendor, rules.mode) == ("postgresql", "receipt"):
        return PostgresReceiptStore
    return _STORES.get(vendor, Store)


def _admit_to_replay(row: Row, attempt: Attempt, rules: Rules, work: Work, store: Store) -> None:
    with outcome.unavailable_if_transient():
        work.authorise(row)
    if row.response_body is None and not rules.status_suffices:
        raise TurnedAway(_codes.RESPONSE_GONE, row)
    replayed = store.claim._replace(command_id=str(row.command_id))
    announce(signals.replayed, replayed, store.alias, row.response_status, attempt=attempt)
