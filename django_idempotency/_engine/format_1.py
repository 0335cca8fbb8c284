"""What versions 1.0 and 1.1 stored. Their keys must still replay, with their downstream keys.

Some requests had another digest then, and some operations had other downstream keys. This module
lists the old rules, and alone decides when to try them. Each process looks once whether a table has
any trace of those versions, and a table that has none pays nothing more for them.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import product
from typing import Any

from django.db.models import Q
from django.db.models.signals import post_migrate
from django.dispatch import receiver

from .._ids import TODAY, DigestRules
from .._phases import Kind, Mode, Phase, in_phase
from ..models import CALLER_IS_UNKNOWN, IS_OF_FORMAT_1, Reconciliation, Record
from . import tenants
from .operation import Operation
from .rows import Row
from .store import UNCOMMITTED, Store

# Gives a request's digest under some rules, or None if they would have refused the request.
DigestIn = Callable[[DigestRules], str | None]

_OF_1_1 = DigestRules(login_token_is_its_user=False, includes_account=False)
_OF_1_0 = _OF_1_1._replace(merges_repeated_headers=False)
# Before 2.0 a scope did not have to name the tenant's schema, so a project may have added it since.
_FORMER_RULES = (
    _OF_1_1,
    _OF_1_1._replace(includes_schema=False),
    _OF_1_0,
    _OF_1_0._replace(includes_schema=False),
)
# What version 1.0 put after a caller's name.
_CREDENTIAL = re.compile(r", (application \S+|\w+ \d+)\Z")

# One would do, but a clock may have been set back, or tables merged.
_OLDEST_TO_READ = 1000

# By database and schema. No process can store in format 1 any more, so an answer stays true.
_has_trace: dict[tuple[str, str], bool] = {}


def as_stored(operation: Operation, digest_in: DigestIn | None = None) -> Operation:
    """The operation under its old digest if it has an old record, or with its old downstream keys.

    Most come back as they are. A function's digest has never changed, so it has no `digest_in`.
    """
    has_other_keys = _had_other_downstream_keys(operation)
    if not (digest_in or has_other_keys) or not has_trace(operation.alias, operation.schema_name):
        return operation
    digests = former_digests(digest_in, operation.digest) if digest_in else []
    if has_other_keys:
        digests.append(operation.digest)
    if not digests:
        return operation
    # The records come first, since a release turns a record into an audit entry.
    digest = _of_live_record(operation.alias, digests)
    if digest:
        return replace(operation, digest=digest, is_of_format_1=True)
    if operation.is_receipt:
        return operation  # A receipt is never released.
    digest = _of_released_record(operation.alias, digests)
    if digest is None:
        return operation
    # A provider may have seen the keys of that attempt, which derive from all of the request.
    fingerprint = operation.fingerprint._replace(redacted=operation.fingerprint.raw)
    return replace(operation, former_digest=digest, fingerprint=fingerprint)


def stored_digest(alias: str, digest_in: DigestIn) -> str | None:
    """That of the request's old record, if it has one. Today's rules may refuse the request."""
    if not has_trace(alias):
        return None
    todays = digest_in(TODAY)
    digests = former_digests(digest_in, todays)
    return _of_live_record(alias, [*digests, todays] if todays else digests)


def former_digests(digest_in: DigestIn, todays: str | None) -> list[str]:
    """Each one runs the project's scope again."""
    if todays and digest_in(_FORMER_RULES[-1]) == todays:
        return []  # Those rules differ from today's in every way that the others do.
    digests = dict.fromkeys(digest_in(digest_rules) for digest_rules in _FORMER_RULES)
    return [digest for digest in digests if digest and digest != todays]


def _had_other_downstream_keys(operation: Operation) -> bool:
    """They derived from secrets too, and never from a schema."""
    if operation.is_receipt:
        return False
    return operation.fingerprint.has_secrets or bool(operation.schema_name)


def _of_live_record(alias: str, digests: list[str]) -> str | None:
    records = Record.objects.using(alias).filter(IS_OF_FORMAT_1, digest__in=digests)
    live = records.exclude(in_phase(Phase.EXPIRED))
    found = {str(digest) for digest in live.values_list("digest", flat=True)}
    return next((digest for digest in digests if digest in found), None)


def _of_released_record(alias: str, digests: list[str]) -> str | None:
    entries = _releases(alias).filter(digest__in=digests)
    digest = entries.values_list("digest", flat=True).first()
    return str(digest) if digest else None


def _releases(alias: str) -> Any:
    entries = Reconciliation.objects.using(alias)
    return entries.filter(IS_OF_FORMAT_1, action=Reconciliation.Action.RELEASED)


class FormerStore(Store):
    """For an operation that has an old record. A retry would not find a new one in its place."""

    def claim(self) -> Row | None:
        row = self.find()
        if row and row.schema_name is None and not row.is_expired:
            return row
        return UNCOMMITTED  # It has just been released, or has expired. A retry will begin afresh.


# Whether a table has any trace


def has_trace(alias: str, schema: str | None = None) -> bool:
    place = (alias, tenants.schema_of(alias) if schema is None else schema)
    if place not in _has_trace:
        _has_trace[place] = _has_old_record(alias) or _releases(alias).exists()
    return _has_trace[place]


def _has_old_record(alias: str) -> bool:
    """No index finds them. But they are older than all others, and one index finds the oldest."""
    for mode, kind in product(Mode, (Kind.REQUEST, Kind.FUNCTION)):
        records = Record.objects.using(alias).filter(mode=mode, kind=kind).order_by("created_at")
        if None in records.values_list("schema_name", flat=True)[:_OLDEST_TO_READ]:
            return True
    return False


@receiver(post_migrate)
def forget_traces(**kwargs: Any) -> None:
    """A test's database may be built, or emptied, in a process that has looked already."""
    _has_trace.clear()


# Erasure. The rows of version 1.0 hold only their caller's name.


def may_be_named(names: Collection[str]) -> Q:
    named = Q()
    for name in names:
        named |= CALLER_IS_UNKNOWN & Q(actor__startswith=name)
    return named


def is_named(actor: str, names: Collection[str]) -> bool:
    return actor in names or _CREDENTIAL.sub("", actor) in names
