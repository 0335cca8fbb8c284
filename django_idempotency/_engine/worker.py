"""Runs queued calls. It holds no lock: if two workers run one call, `once` decides between them.

due --an attempt is counted, and the next one set--> run --its record is completed--> deleted
                                                      |--it fails or dies-----------> due again
                                                      |--it is indeterminate--------> waits
                                                      '--no retry can help----------> given up
"""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib import import_module
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections
from django.db.models import Case, Exists, When
from django.db.models.functions import Coalesce
from django.utils.module_loading import autodiscover_modules

from .. import _ids, _settings, signals
from .._encryption import Seal
from .._text import dotted_name
from ..exceptions import Conflict, GiveUp, ResultGone
from ..models import UNRESOLVED, QueuedCall, Record, UtcNow
from . import calls, functions, tenants, values
from .attempt import Attempt
from .fingerprints import Fingerprint
from .functions import Function
from .store import delete_rows
from .transactions import aliases_in_transaction, reconnect_if_lost, with_retries

_BATCH_SIZE = 20


def serve_all(is_stopping: Callable[[], bool] = bool) -> int:
    """Serve each due call once, and those that they queue in turn."""
    import_functions()
    aliases, left, total = list(_settings.databases()), set[object](), 0
    outage, is_busy = None, True
    while is_busy:
        is_busy = False
        for alias in list(aliases):
            try:
                met = serve_round(alias, left, is_stopping)
            except Error as error:  # The other databases' calls are served all the same.
                outage, met = error, 0
                aliases.remove(alias)
            total, is_busy = total + met, is_busy or bool(met)
    if outage:
        raise outage
    return total


def serve_round(alias: str, left: set[object], is_stopping: Callable[[], bool] = bool) -> int:
    """Serve the first due calls of each schema, so that no tenant's backlog holds up another's.

    Those that remain are added to `left`, and skipped if they are there. Gives how many it met.
    """
    serve, time = (_relay, "hand_over_at") if _settings.queue() else (run, "due_at")
    due = QueuedCall.objects.using(alias).filter(**{f"{time}__lte": UtcNow()}).order_by(time)
    met = 0
    for place in tenants.places([alias]):
        with tenants.in_place(*place):
            for call in due[:_BATCH_SIZE]:
                if is_stopping():
                    return met
                if call.pk not in left:
                    met += 1
                    if not serve(call):
                        left.add(call.pk)
    return met


def run_by_id(call_id: str) -> None:
    import_functions()
    places = tenants.places(_settings.databases())
    likely = [place for place in places if call_id.endswith(calls.place_mark(*place))]
    for alias, schema in likely or places:
        with tenants.in_place(alias, schema):
            for call in QueuedCall.objects.using(alias).due().filter(pk=call_id):
                run(call)


def _relay(call: QueuedCall) -> bool:
    again = UtcNow() + calls.pause_after(call.handovers + 1)
    as_read = _row(call).filter(handovers=call.handovers, hand_over_at__lte=UtcNow())
    if as_read.update(hand_over_at=again, handovers=call.handovers + 1):
        calls.hand_over(str(call.pk))
    return False


def run(call: QueuedCall) -> bool:
    """Make one attempt, unless another worker was quicker. True if the call is done with."""
    if aliases := aliases_in_transaction():
        raise ImproperlyConfigured(
            f"Each queued call must commit by itself, but a transaction is open on {aliases[0]!r}."
        )
    function, alias = _function_of(call), str(call._state.db)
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


def _function_of(call: QueuedCall) -> Function | None:
    if call.module not in functions.registry.get(call.name, ()):
        with suppress(Exception):  # It may have moved. If it is broken, the call is tried again.
            import_module(call.module)
    found = functions.registry.get(call.name, {})
    return found.get(call.module) or next(iter(found.values()), None)


def import_functions() -> None:
    if urls := getattr(settings, "ROOT_URLCONF", None):
        import_module(urls)
    autodiscover_modules("tasks")


def _take(call: QueuedCall, function: Function | None) -> bool:
    """Count the attempt as failed before it runs, since it may kill this process."""
    as_read = _row(call).due().filter(attempts=call.attempts)
    failing = {"failing_since": Coalesce("failing_since", UtcNow())}
    if retention := function and function.rules.retention:
        unresolved = Record.objects.filter(digest=call.digest, state__in=UNRESOLVED)
        too_old = as_read.filter(~Exists(unresolved), waiting_since__lte=UtcNow() - retention)
        why = "it waited for longer than its retention, so an earlier run may be forgotten"
        if too_old.update(**calls.due(None), **failing, failure=why):
            _log(call, f"given up: {why}", logging.ERROR)
            return False
    call.attempts += 1
    columns = {**_due_again(call, function), **failing, "waits_for": call.digest}
    return bool(as_read.update(**columns, attempts=call.attempts))


def _due_again(call: QueuedCall, function: Function | None) -> dict[str, Any]:
    patience = function.give_up_after if function else functions.GIVE_UP_AFTER
    out_of_patience = When(failing_since__lte=UtcNow() - patience, then=None)
    return calls.due(Case(out_of_patience, default=UtcNow() + calls.pause_after(call.attempts)))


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
        row.update(**calls.due(None), failure=failure)
    elif attempt.blocked_by:
        # Reconciling wakes it. It is still tried, in case that happened a moment ago.
        waiting = {**calls.afresh(), **calls.due(UtcNow() + calls.pause_after(call.attempts))}
        row.update(**waiting | {"failure": failure, "waits_for": attempt.blocked_by})
    elif not row.exclude(due_at=None).update(**_due_again(call, function), failure=failure):
        row.update(failure=failure)
    is_given_up = row.given_up().exists()
    # The frames, but not the message, which can quote an argument or a credential.
    frames = "".join(traceback.format_tb(cause.__traceback__ if cause else None))
    what = f"{'given up' if is_given_up else 'failed'}: {failure}\n{frames}".rstrip()
    _log(call, what, logging.ERROR if is_given_up else logging.WARNING)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An inner call's refusal arrives wrapped."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _log(call: QueuedCall, what: str, level: int) -> None:
    signals._log(level, "call=%s name=%s attempt=%s %s", call.pk, call.name, call.attempts, what)
