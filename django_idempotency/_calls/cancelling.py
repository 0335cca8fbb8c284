"""`function.cancel()`: deleting the calls of a key that has certainly not begun."""

from typing import Any

from django.db import transaction
from django.db.models import F

from .. import _ids, _settings
from .._engine import calling, tenants
from .._engine.functions import Function
from .._engine.queries import delete_rows
from .._phases import Phase, has_phase
from ..models import QueuedCall, QueuedCallQuerySet, Record
from . import lines
from .effects import count_as_effect, require_same_transaction
from .lanes import calls_in


def cancel(function: Function, args: tuple, kwargs: dict[str, Any]) -> bool:
    function.require_fit(args, kwargs)
    parts = function.key_parts(args, kwargs)
    digest = _ids.function_digest(function.name, parts)
    alias = _settings.database(function.rules.using, *args, **kwargs)
    require_same_transaction(alias, function.name)
    of_key = calls_in(alias).filter(
        key=calling.shown_key(parts), digest=digest, schema_name=tenants.current_schema()
    )
    # They are read before they are locked, since a lock on a running call would hold its worker up.
    found = _read(of_key)
    if not found or any(map(_may_be_running, found)) or _has_record(alias, digest):
        return False
    calls = calls_in(alias).filter(pk__in=[call.pk for call in found])
    with transaction.atomic(alias):
        calls.update(attempts=F("attempts"))  # SQLite's only lock is a write.
        locked = _read(calls.select_for_update())
        if _attempts_of(locked) != _attempts_of(found) or any(map(_may_be_running, locked)):
            return False  # A worker has come since.
        delete_rows(calls)
        for call in locked:
            if call.turn:
                lines.pass_turn(alias, call.turn)
    count_as_effect(alias, str(found[0].pk), is_insert=False)
    return True


def _read(calls: QueuedCallQuerySet) -> list[QueuedCall]:
    return list(calls.only("attempts", "report_by", "has_lost_attempt", "turn"))


def _may_be_running(call: QueuedCall) -> bool:
    return call.report_by is not None or call.has_lost_attempt


def _attempts_of(calls: list[QueuedCall]) -> dict[object, int]:
    return {call.pk: call.attempts for call in calls}


def _has_record(alias: str, digest: str) -> bool:
    return Record.objects.using(alias).filter(~has_phase(Phase.EXPIRED), digest=digest).exists()
