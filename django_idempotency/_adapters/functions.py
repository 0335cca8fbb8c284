"""`once`: a function that runs once for each key, for tasks, consumers and cron."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured

from .. import _ids, _settings
from .._core import events, values
from .._core.attempt import Attempt
from .._core.calls import Call, as_exception
from .._core.context import IdempotencyContext, as_current
from .._core.operation import Operation, Rules, TurnedAway
from .._core.validation import NAME, RULES, ModeName, validate
from .._db.transactions import aliases_in_transaction
from .._text import dotted_name, storable
from . import arguments

if TYPE_CHECKING:
    from ..models import Reservation

_P = ParamSpec("_P")
_Q = ParamSpec("_Q")
_R = TypeVar("_R", covariant=True)
_Owner = TypeVar("_Owner")

_REQUIREMENTS = {
    **RULES,
    "name": NAME,
    "key": (callable, "a callable that gets the function's arguments"),
    "fingerprint": (lambda value: value is None or callable(value), "None or a callable"),
}


class _OnceFunction(Protocol[_P, _R]):
    __name__: str

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...

    def record(self, *args: _P.args, **kwargs: _P.kwargs) -> Reservation | None: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: _OnceFunction[Concatenate[_Owner, _Q], _R], instance: _Owner, owner: type, /
    ) -> Callable[_Q, _R]: ...


def once(
    name: str,
    *,
    key: Callable[..., object],
    mode: ModeName,
    fingerprint: Callable[..., object] | None = None,
    retention: timedelta | None = None,
    wait: timedelta = timedelta(0),
    abandon_after: timedelta = timedelta(minutes=5),
    resume_within: timedelta = timedelta(hours=12),
    using: str | Callable[..., str] | None = None,
) -> Callable[[Callable[_P, _R]], _OnceFunction[_P, _R]]:
    """Run the function once for each key, and give later calls its stored result.

    `name` is its lasting identity. `key`, `fingerprint` and a callable `using` get its arguments.
    """
    options: dict[str, Any] = {
        "mode": mode,
        "retention": retention,
        "wait": wait,
        "abandon_after": abandon_after,
        "resume_within": resume_within,
    }
    hooks = {"key": key, "fingerprint": fingerprint, "using": using}
    validate("once(): ", _REQUIREMENTS, name=name, **hooks, **options)

    def decorate(function: Callable[..., Any]) -> Any:
        _require_plain(function)
        compared = fingerprint or partial(arguments.by_name, inspect.signature(function))

        @wraps(function)
        def call_once(*args: Any, **kwargs: Any) -> Any:
            parts = arguments.key_parts(key(*args, **kwargs))
            operation = Operation(
                digest=_ids.function_digest(name, parts),
                fingerprint=arguments.fingerprint(compared(*args, **kwargs)),
                key=storable(", ".join(parts))[: _ids.MAX_KEY_LENGTH],
                actor="",
                view_name=name,
            )
            rules = Rules(database=_settings.database(using, *args, **kwargs), **options)
            return _run(operation, rules, Call(partial(function, *args, **kwargs)))

        def record(*args: Any, **kwargs: Any) -> Reservation | None:
            from ..models import Reservation

            digest = _ids.function_digest(name, arguments.key_parts(key(*args, **kwargs)))
            records = Reservation.objects.using(_settings.database(using, *args, **kwargs))
            return records.filter(digest=digest).first()

        call_once.record = record  # type: ignore[attr-defined]
        return call_once

    return decorate


def _require_plain(function: Callable[..., Any]) -> None:
    tests = (iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(each) for test in tests for each in (function, inspect.unwrap(function))):
        raise ImproperlyConfigured(
            f"{dotted_name(function)} is async or a generator, so it would return before its work "
            "is done. Write it with def and return; async code calls it through sync_to_async."
        )


def _run(operation: Operation, rules: Rules, call: Call) -> Any:
    from .._core import engine  # Imports the models.

    name, open_on = operation.view_name, aliases_in_transaction()
    if rules.mode == "receipt" and open_on and rules.database not in open_on:
        raise ImproperlyConfigured(
            f"{name} keeps its receipt in {rules.database!r}, but was called inside a transaction "
            f"on {open_on[0]!r}, which could roll its writes back. Give it using={open_on[0]!r}, "
            "or call it outside that transaction."
        )
    attempt = Attempt(_ids.new_id(), operation.key)
    try:
        with as_current(IdempotencyContext(attempt)):
            row = engine.run(operation, rules, call, attempt)
    except TurnedAway as refusal:
        events.announce_refusal(attempt, rules.mode, name, rules.database, None, refusal.code)
        raise as_exception(refusal, name) from refusal.__cause__
    return values.decode(row.response_body or b"") if row else call.value
