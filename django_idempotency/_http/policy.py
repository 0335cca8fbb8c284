from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeAlias, TypedDict, Unpack

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest

from .._core.validation import RULES, ModeName, Requirement, validate
from .dialect import Dialect
from .headers import header
from .keys import PRINTABLE_ASCII, KeyFormat

# A hook gets the request of its view's framework: DRF's, Django's, or a project's subclass.
Request: TypeAlias = Any
Scope: TypeAlias = Callable[[Request], str]

WRITE_METHODS = frozenset({"POST", "PUT", "PATCH", "DELETE"})


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How a view treats idempotency keys. `Policy()` is `presets.RESERVATION`."""

    mode: ModeName = "reservation"
    methods: Collection[str] = WRITE_METHODS
    required: bool | Callable[[Request], bool] = False
    key_format: KeyFormat = PRINTABLE_ASCII
    key_from: Callable[[Request], object] | None = None
    scope: Scope | None = None
    fingerprint: Callable[[Request], object] | None = None
    retention: timedelta | None = timedelta(hours=24)
    store_response: bool = True
    commit_client_errors: bool = False
    client_errors: tuple[type[Exception], ...] = ()
    wait: timedelta = timedelta(0)
    abandon_after: timedelta = timedelta(minutes=5)
    resume_within: timedelta = timedelta(hours=12)
    using: str | Callable[[Request], str] | None = None
    dialect: Dialect = dataclasses.field(default_factory=Dialect)
    # Replay the status alone if the body is not stored. Webhook senders give up at a 410.
    _status_suffices: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        validate("Policy.", _RULES, **{name: getattr(self, name) for name in _RULES})
        if self.mode == "resumable" and self.required is not True:
            raise ValueError("A resumable Policy needs required=True: only a key can resume it.")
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

    mode: ModeName
    methods: Collection[str]
    required: bool | Callable[[Request], bool]
    key_format: KeyFormat
    key_from: Callable[[Request], object] | None
    scope: Scope | None
    fingerprint: Callable[[Request], object] | None
    retention: timedelta | None
    store_response: bool
    commit_client_errors: bool
    client_errors: tuple[type[Exception], ...]
    wait: timedelta
    abandon_after: timedelta
    resume_within: timedelta
    using: str | Callable[[Request], str] | None
    dialect: Dialect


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
_HOOK = (
    lambda value: value is None or (callable(value) and not iscoroutinefunction(value)),
    "None or a callable(request) that is not async",
)
_RULES: dict[str, Requirement] = {
    **RULES,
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
    "store_response": _FLAG,
    "commit_client_errors": _FLAG,
    "client_errors": (_are_exception_classes, "a tuple of exception classes"),
    "dialect": (lambda value: isinstance(value, Dialect), "a Dialect"),
}
