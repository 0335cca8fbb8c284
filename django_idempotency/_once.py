"""`once`: a function that runs once for each key, for tasks, consumers and cron."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from ._calls import registry
from ._engine import values
from ._engine.functions import GIVE_UP_AFTER, Function, by_name, run
from ._engine.rules import DURATION, NAME, REQUIREMENTS, ModeName, Rules, validate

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
    "key": (callable, "a callable that gets the function's arguments"),
    "fingerprint": (lambda value: value is None or callable(value), "None or a callable"),
}


class _OnceFunction(Protocol[_P, _R]):
    __name__: str

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...

    def later(self, *args: _P.args, **kwargs: _P.kwargs) -> None: ...

    def after(self, delay: timedelta, /, *args: _P.args, **kwargs: _P.kwargs) -> None: ...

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
    wait: timedelta = Rules.wait,
    abandon_after: timedelta = Rules.abandon_after,
    resume_within: timedelta = Rules.resume_within,
    give_up_after: timedelta = GIVE_UP_AFTER,
    using: str | Callable[..., str] | None = None,
) -> Callable[[Callable[_P, _R]], _OnceFunction[_P, _R]]:
    """Run the function once for each key, and give later calls its stored result.

    `name` is its lasting identity. `key`, `fingerprint` and a callable `using` get its arguments.
    """
    rules = Rules(
        mode=mode,
        retention=retention,
        wait=wait,
        abandon_after=abandon_after,
        resume_within=resume_within,
        using=using,
    )
    given = {"key": key, "fingerprint": fingerprint, "give_up_after": give_up_after}
    validate("once(): ", _REQUIREMENTS, name=name, **given, **vars(rules))

    def decorate(body: Callable[..., Any]) -> Any:
        values.require_plain(body)
        signature = inspect.signature(body)
        compared = fingerprint or partial(by_name, signature)
        function = Function(name, body, signature, key, compared, rules, give_up_after)
        registry.register(function)

        @wraps(body)  # A plain function, since task queues take nothing else.
        def call_once(*args: Any, **kwargs: Any) -> Any:
            return run(function.attempt(args, kwargs), partial(body, *args, **kwargs))

        def later(*args: Any, **kwargs: Any) -> None:
            after(timedelta(0), *args, **kwargs)

        def after(delay: timedelta, /, *args: Any, **kwargs: Any) -> None:
            # This imports the models, and a function may be defined before the apps are ready.
            from ._calls import queueing

            queueing.queue(function, delay, args, kwargs)

        vars(call_once).update(later=later, after=after, record=function.record)
        return call_once

    return decorate
