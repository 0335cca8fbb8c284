"""`once`: a function that runs once for each key, for tasks, consumers and cron."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from ._calls import registry
from ._engine import values
from ._engine.functions import GIVE_UP_AFTER, TIME_LIMIT, Function, Limits
from ._engine.rules import DURATION, NAME, REQUIREMENTS, ModeName, Rules, optional, validate

if TYPE_CHECKING:
    from .models import Reservation

_P = ParamSpec("_P")
_Q = ParamSpec("_Q")
_R = TypeVar("_R", covariant=True)
_Owner = TypeVar("_Owner")

_REQUIREMENTS = {
    **REQUIREMENTS,
    "name": NAME,
    "give_up_after": DURATION,
    "time_limit": optional(DURATION),
    "queue": optional(NAME),
    "serial_by": (lambda value: value is None or callable(value), "None or a callable"),
    "key": (callable, "a callable that gets the function's arguments"),
    "fingerprint": (lambda value: value is None or callable(value), "None or a callable"),
}


class _OnceFunction(Protocol[_P, _R]):
    __name__: str

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...

    def later(self, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Queue a call with these arguments. It is stored in the caller's transaction."""

    def after(self, delay: timedelta, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Like `later`, but no worker runs the call until `delay` has passed."""

    def cancel(self, *args: _P.args, **kwargs: _P.kwargs) -> bool:
        """Delete the waiting calls of this key. False if it has none, or one may have begun."""

    def record(self, *args: _P.args, **kwargs: _P.kwargs) -> Reservation | None:
        """The record of the key that these arguments give, or None if that key is free."""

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
    wait: timedelta = Rules.wait,
    abandon_after: timedelta = Rules.abandon_after,
    resume_within: timedelta | None = Rules.resume_within,
    give_up_after: timedelta = GIVE_UP_AFTER,
    time_limit: timedelta | None = TIME_LIMIT,
    queue: str | None = None,
    serial_by: Callable[..., object] | None = None,
    using: str | Callable[..., str] | None = None,
) -> Callable[[Callable[_P, _R]], _OnceFunction[_P, _R]]:
    """Run the function once for each key, and give later calls its stored result.

    Args:
        name: The function's lasting identity. Keep it when you rename or move the function.
        key: Gets the function's arguments, and gives a string, an integer, a UUID or a date, or a
            tuple of them.
        mode: "receipt" if the function writes only to one database, "reservation" if it has an
            outside effect that must never repeat, and "resumable" if it is made of steps.
        fingerprint: Gets the arguments, and gives what a later call with the same key must agree
            in. By default that is all of them.
        retention: How long a key is remembered after its run. By default that is for ever.
        wait: How long a duplicate waits for a run that is in progress.
        abandon_after: How long a run may take before it counts as dead.
        resume_within: How long after a provider may have acted it may be asked again. Keep it below
            the time for which your providers remember a key. None means at any time.
        give_up_after: How long a queued call may go on failing, or being told to wait.
        time_limit: How long `idempotency_worker` lets one attempt run before it kills it, or None.
        queue: The name of the queue for its calls: Celery's, that of `django.tasks`, or one that
            `idempotency_worker --queue` serves.
        serial_by: Gets the arguments, and gives what `key` may. Queued calls with the same value
            run one at a time, in the order of their queueing.
        using: The alias of the database for its records, or a callable that gets the arguments
            and gives one.
    """
    rules = Rules(
        mode=mode,
        retention=retention,
        wait=wait,
        abandon_after=abandon_after,
        resume_within=resume_within,
        using=using,
    )
    validate(
        "once(): ",
        _REQUIREMENTS,
        name=name,
        key=key,
        fingerprint=fingerprint,
        give_up_after=give_up_after,
        time_limit=time_limit,
        queue=queue,
        serial_by=serial_by,
        **vars(rules),
    )

    def decorate(body: Callable[..., Any]) -> Any:
        values.require_plain(body)
        function = Function(
            name=name,
            body=body,
            signature=inspect.signature(body),
            key=key,
            fingerprint=fingerprint,
            rules=rules,
            serial_by=serial_by,
            limits=Limits(time_limit, give_up_after),
            queue=queue or "",
        )
        registry.register(function)
        return _as_plain_function(function)

    return decorate


def _as_plain_function(function: Function) -> Callable[..., Any]:
    """Task queues take nothing else.

    The imports are late because they need the models, and a function may be defined before the
    apps are ready.
    """

    @wraps(function.body)
    def call_once(*args: Any, **kwargs: Any) -> Any:
        from ._engine import calling

        return calling.call(function, args, kwargs)

    def later(*args: Any, **kwargs: Any) -> None:
        from ._calls import queueing

        registry.require_no_decorator_above(function, call_once)
        queueing.queue(function, timedelta(0), args, kwargs)

    def after(delay: timedelta, /, *args: Any, **kwargs: Any) -> None:
        from ._calls import queueing

        registry.require_no_decorator_above(function, call_once)
        queueing.require_valid_delay(function, delay)
        queueing.queue(function, delay, args, kwargs)

    def cancel(*args: Any, **kwargs: Any) -> bool:
        from ._calls import cancelling

        return cancelling.cancel(function, args, kwargs)

    def record(*args: Any, **kwargs: Any) -> Reservation | None:
        from ._engine import calling

        return calling.record_of(function, args, kwargs)

    vars(call_once).update(later=later, after=after, cancel=cancel, record=record)
    return call_once
