from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest

from .dialect import Dialect
from .headers import header
from .keys import PRINTABLE_ASCII, KeyFormat

# A hook gets the request of its view's framework: DRF's, Django's, or a project's subclass.
Request: TypeAlias = Any
Scope: TypeAlias = Callable[[Request], str]

WRITE_METHODS = frozenset({"POST", "PUT", "PATCH", "DELETE"})
# Far longer and the sum with today's date overflows a database's timestamp.
_LONGEST = timedelta(days=36_500)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How a view treats idempotency keys. `Policy()` is `presets.RESERVATION`."""

    mode: Literal["reservation", "receipt"] = "reservation"
    methods: Collection[str] = WRITE_METHODS
    required: bool | Callable[[Request], bool] = False
    key_format: KeyFormat = PRINTABLE_ASCII
    key_from: Callable[[Request], object] | None = None
    scope: Scope | None = None
    fingerprint: Callable[[Request], object] | None = None
    retention: timedelta | None = timedelta(hours=24)
    commit_client_errors: bool = False
    client_errors: tuple[type[Exception], ...] = ()
    wait: timedelta = timedelta(0)
    abandon_after: timedelta = timedelta(minutes=5)
    using: str | Callable[[Request], str] | None = None
    dialect: Dialect = dataclasses.field(default_factory=Dialect)
    # Replay the status alone if the body is not stored. Webhook senders give up at a 410.
    _status_suffices: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in _RULES.items():
            if not is_valid(value := getattr(self, name)):
                raise ValueError(f"Policy.{name} must be {expected}, not {value!r}.")
        object.__setattr__(self, "methods", frozenset(name.upper() for name in self.methods))

    def replace(self, **fields: Unpack[PolicyFields]) -> Self:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **fields)

    def _requires_key(self, request: Request) -> bool:
        return bool(self.required(request)) if callable(self.required) else self.required

    def _leaves_alone(self, request: HttpRequest) -> bool:
        """True for a request that, by its headers alone, will run just as if unprotected."""
        name = self.dialect.key_header
        if self.mode == "receipt" or self.required or self.key_from or name is None:
            return False
        return header(request, name) is None


class PolicyFields(TypedDict, total=False):
    """A policy's fields as keywords, for type checkers."""

    mode: Literal["reservation", "receipt"]
    methods: Collection[str]
    required: bool | Callable[[Request], bool]
    key_format: KeyFormat
    key_from: Callable[[Request], object] | None
    scope: Scope | None
    fingerprint: Callable[[Request], object] | None
    retention: timedelta | None
    commit_client_errors: bool
    client_errors: tuple[type[Exception], ...]
    wait: timedelta
    abandon_after: timedelta
    using: str | Callable[[Request], str] | None
    dialect: Dialect


def _is_duration(value: object) -> bool:
    return isinstance(value, timedelta) and timedelta(0) < value <= _LONGEST


def _are_write_methods(value: object) -> bool:
    return (
        isinstance(value, Collection)
        and len(value) > 0
        and all(str(name).upper() in WRITE_METHODS for name in value)
    )


def _are_exception_classes(value: object) -> bool:
    return isinstance(value, tuple) and all(
        isinstance(each, type) and issubclass(each, Exception) for each in value
    )


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_HOOK = (lambda value: value is None or callable(value), "None or a callable(request)")
_DURATION = "a positive timedelta of at most 100 years"
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "mode": (lambda value: value in ("reservation", "receipt"), '"reservation" or "receipt"'),
    "methods": (_are_write_methods, "a collection of POST, PUT, PATCH and DELETE"),
    "required": (
        lambda value: (
            isinstance(value, bool) or (callable(value) and not iscoroutinefunction(value))
        ),
        "True, False or a callable(request) that is not async",
    ),
    "key_format": (lambda value: isinstance(value, KeyFormat), "a KeyFormat"),
    "key_from": _HOOK,
    "scope": _HOOK,
    "fingerprint": _HOOK,
    "retention": (lambda value: value is None or _is_duration(value), f"None or {_DURATION}"),
    "commit_client_errors": _FLAG,
    "client_errors": (_are_exception_classes, "a tuple of exception classes"),
    "wait": (lambda value: value == timedelta(0) or _is_duration(value), f"zero or {_DURATION}"),
    "abandon_after": (_is_duration, _DURATION),
    "using": (
        lambda value: value is None or isinstance(value, str) or callable(value),
        "None, a database alias or a callable(request)",
    ),
    "dialect": (lambda value: isinstance(value, Dialect), "a Dialect"),
}
