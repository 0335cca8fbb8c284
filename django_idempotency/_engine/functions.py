"""One call of a `once` function: its key, its fingerprint, and running it in its mode."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured

from .. import _ids, _settings, signals
from .._text import storable
from ..exceptions import Indeterminate, Refused
from . import handlers, values
from .attempt import Attempt, Completed
from .context import IdempotencyContext, call_with, calling_attempt, parent_of, running
from .fingerprints import of_arguments
from .rules import Rules
from .transactions import aliases_in_transaction

if TYPE_CHECKING:
    from ..models import Reservation

GIVE_UP_AFTER = timedelta(days=3)


@dataclass(frozen=True)
class Function:
    name: str
    body: Callable[..., Any]
    signature: inspect.Signature
    key: Callable[..., object]
    compared: Callable[..., object]
    rules: Rules
    give_up_after: timedelta

    def require_fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.signature.bind(*args, **kwargs)

    def attempt(self, args: tuple, kwargs: dict[str, Any]) -> Attempt:
        parts, caller = _key_parts(self.key(*args, **kwargs)), calling_attempt()
        return Attempt(
            request_id=_ids.new_id(),
            rules=self.rules,
            digest=_ids.function_digest(self.name, parts),
            fingerprint=of_arguments(self.compared(*args, **kwargs)),
            alias=_settings.database(self.rules.using, *args, **kwargs),
            kind="function",
            key=storable(", ".join(parts))[: _ids.MAX_KEY_LENGTH],
            view_name=self.name,
            outer=caller,
            parent_id=parent_of(caller),
        )

    def record(self, /, *args: Any, **kwargs: Any) -> Reservation | None:
        from ..models import Reservation
        from .tenants import of_this_tenant

        digest = _ids.function_digest(self.name, _key_parts(self.key(*args, **kwargs)))
        records = Reservation.objects.using(_settings.database(self.rules.using, *args, **kwargs))
        return records.filter(of_this_tenant(records.db), digest=digest).first()


def run(attempt: Attempt, function: Callable[[], Any]) -> Any:
    return call_with(running, IdempotencyContext(attempt), partial(_run, attempt, function))


def _run(attempt: Attempt, function: Callable[[], Any]) -> Any:
    # These import the models, and a function may be defined before the apps are ready.
    from .backends import store_for
    from .modes import claim, replay

    open_on = aliases_in_transaction()
    if attempt.rules.mode == "receipt" and open_on and attempt.alias not in open_on:
        raise ImproperlyConfigured(
            f"{attempt.view_name} keeps its receipt in {attempt.alias!r}, but was called inside a "
            f"transaction on {open_on[0]!r}, which could roll its writes back. Give it "
            f"using={open_on[0]!r}, or call it outside that transaction."
        )
    try:
        try:
            with claim(store_for(attempt)):
                return handlers.call(attempt, function)
        except Completed:
            return values.decode(replay(attempt).response_body or b"")
    except Refused as refusal:
        if refusal is attempt.refusal:
            attempt.announce(signals.refused, reason=refusal.code)
            for each in attempt.with_outer() if isinstance(refusal, Indeterminate) else ():
                each.blocked_by = each.blocked_by or attempt.digest
        raise


# A call's arguments as a key and a fingerprint. Both are stored, and may never change.


def _key_parts(key: object) -> list[str]:
    return [_as_text(part) for part in (key if isinstance(key, tuple) and key else [key])]


def _as_text(part: object) -> str:
    if isinstance(part, str) and part:
        return _ids.normalised(str.__str__(part))  # An enum's value, and not its name.
    if isinstance(part, int) and not isinstance(part, bool):
        return str(int(part))
    if isinstance(part, UUID | date) and not isinstance(part, datetime):
        return str(part)
    raise ValueError(
        "key= must give a string that is not empty, an integer, a UUID or a date, or a tuple of "
        f"them. It gave {'an empty' if part in ('', ()) else 'a'} {type(part).__name__}."
    )


def by_name(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Without those at their default, so that a new optional parameter changes no fingerprint."""
    given = signature.bind(*args, **kwargs).arguments
    parameters = signature.parameters
    return {n: each for n, each in given.items() if not _is_default(each, parameters[n].default)}


def _is_default(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) and (value == default) is True)
