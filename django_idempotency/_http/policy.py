"""All the choices for one view, and the table that says which apply to each of its methods."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Self, TypeAlias, TypedDict, Unpack

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured

from .. import _settings
from .._engine.rules import (
    REQUIREMENTS,
    DefaultRetention,
    ModeName,
    Requirement,
    Rules,
    validate,
)
from .keys import PRINTABLE_ASCII, KeyFormat
from .refusals import Dialect

# A hook gets the request of its view's framework: DRF's, Django's, or a project's subclass.
Request: TypeAlias = Any
Scope: TypeAlias = Callable[[Request], str]

_A_DAY = DefaultRetention(hours=24)
WRITE_METHODS = frozenset({"POST", "PUT", "PATCH", "DELETE"})


@dataclass(frozen=True, kw_only=True)
class Policy(Rules):
    """How a view treats idempotency keys. `Policy()` is `presets.RESERVATION`.

    It is frozen, so derive one from a preset with `replace()`. No callable may be async, and no
    duration may exceed 100 years.

    Attributes:
        mode: "receipt" commits the key in the handler's transaction. "reservation" commits it
            before the handler runs. "resumable" lets a retry go on from the last finished step,
            and needs `required=True`.
        methods: The HTTP methods to protect, among POST, PUT, PATCH and DELETE.
        required: Whether to refuse a request without a key, or a `callable(request)` that decides.
        key_format: Which keys are valid. By default, 1 to 255 printable ASCII characters.
        key_from: A `callable(request)` that finds the key, in place of the dialect's header. It
            gives a string, an integer, a UUID or a tuple of them. None or KeyError means no key.
        scope: A `callable(request)` that says whose key it is. None means IDEMPOTENCY_SCOPE.
        fingerprint: A `callable(request)` that gives bytes or JSON-like data, to compare in place
            of the query and the body.
        retention: How long a completed record replays, or None for ever. Unless you set it, that
            is 24 hours, or 45 days if the handler took a downstream key.
        store_response: If false, only the status is kept.
        commit_client_errors: Whether a receipt commits and replays a 4xx that the handler returns.
            You have to choose only if the handler has written by then.
        client_errors: Your exception classes that mean "refused, and nothing is half done". A
            reservation stores the response to one, instead of becoming indeterminate.
        wait: How long a duplicate waits for the running attempt. It holds a thread and a
            connection meanwhile.
        abandon_after: When a running reservation counts as abandoned. Keep it above the server's
            request time-out. A resumable operation is interrupted this long after its last step
            began.
        resume_within: How long after a provider may have acted it may be asked again. Keep it below
            the time for which your providers remember a key. None means at any time.
        using: The database that holds the key: an alias, or a `callable(request)` that gives one.
            None means the router's write database.
        dialect: The names of the headers, and the shape of refusals.

    Raises:
        ValueError: A field has an unusable value.
    """

    methods: Collection[str] = WRITE_METHODS
    required: bool | Callable[[Request], bool] = False
    key_format: KeyFormat = PRINTABLE_ASCII
    key_from: Callable[[Request], object] | None = None
    scope: Scope | None = None
    fingerprint: Callable[[Request], object] | None = None
    retention: timedelta | None = _A_DAY
    commit_client_errors: bool | None = None
    client_errors: tuple[type[Exception], ...] = ()
    dialect: Dialect = dataclasses.field(default_factory=Dialect)
    # If the body is not stored, replay the status alone. Webhook senders give up at a 410.
    _status_suffices: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        values = {name: getattr(self, name) for name in _POLICY_REQUIREMENTS}
        validate("Policy.", _POLICY_REQUIREMENTS, **values)
        if self.mode == "resumable" and self.required is not True:
            raise ValueError("A resumable Policy needs required=True: only a key can resume it.")
        object.__setattr__(self, "methods", frozenset(name.upper() for name in self.methods))

    def replace(self, **fields: Unpack[PolicyFields]) -> Self:
        """Return a copy of this policy with some fields changed.

        Args:
            **fields: The new values, by the names of the fields.

        Raises:
            TypeError: A keyword is not a field.
            ValueError: A field has an unusable value.
        """
        return dataclasses.replace(self, **fields)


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
    commit_client_errors: bool | None
    client_errors: tuple[type[Exception], ...]
    wait: timedelta
    abandon_after: timedelta
    resume_within: timedelta | None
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


def _is_sync_callable(value: object) -> bool:
    return callable(value) and not iscoroutinefunction(value)


_HOOK: Requirement = (
    lambda value: value is None or _is_sync_callable(value),
    "None or a callable(request) that is not async",
)
_POLICY_REQUIREMENTS: dict[str, Requirement] = {
    **REQUIREMENTS,
    "methods": (_are_write_methods, "a collection of POST, PUT, PATCH and DELETE"),
    "required": (
        lambda value: isinstance(value, bool) or _is_sync_callable(value),
        "True, False or a callable(request) that is not async",
    ),
    "key_format": (lambda value: isinstance(value, KeyFormat), "a KeyFormat"),
    "key_from": _HOOK,
    "scope": _HOOK,
    "fingerprint": _HOOK,
    "commit_client_errors": (
        lambda value: value is None or isinstance(value, bool),
        "True, False or None",
    ),
    "client_errors": (_are_exception_classes, "a tuple of exception classes"),
    "dialect": (lambda value: isinstance(value, Dialect), "a Dialect"),
}


class Fault(NamedTuple):
    """A mistake in the project. It fails the system check of this id, and the request."""

    id: str
    problem: str
    fix: str

    def as_exception(self, where: str) -> ImproperlyConfigured:
        return ImproperlyConfigured(f"{where}: {self.problem} {self.fix}")


@dataclass(frozen=True, eq=False)
class Mark:
    """What one decorator said: a policy, keywords that override a weaker one, or an exemption."""

    policy: Policy | None = None
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    exempt: bool = False


class Entry:
    """What a view does about keys, for one HTTP method.

    A view's table has one for each write method that somebody has decided about, if only to
    exempt it.
    """

    def __init__(self, method: str, marks: Sequence[Mark], own_marks: Sequence[Mark]) -> None:
        """`marks` go from the weakest to the strongest. `own_marks` are those of the handler."""
        self.method = method
        self.own_marks = own_marks
        self.faults: list[Fault] = []
        self.secret_names: list[str] = []
        # The policy comes from `protect`, and not from a decorator.
        self.by_route = False
        # The decorated handler claims the key when it is called. Otherwise `dispatch` has by then.
        self.handler_claims_key = False
        self.is_exempt = marks[-1].exempt if marks else False

        named_policy: Policy | None = None
        self._overrides: dict[str, Any] = {}
        for mark in marks:
            if mark.policy:
                # A mark that names a policy discards the keywords of all weaker marks.
                named_policy = mark.policy
                self._overrides = {}
            self._overrides.update(mark.fields)
        self._follows_project = named_policy is None
        self.policy = self._derive(named_policy) if named_policy else None
        # IDEMPOTENCY_POLICY, and what was derived from it. One tuple, so that threads see both.
        self._cached: tuple[Policy | None, Policy | None] = (None, None)

    def current_policy(self) -> Policy | None:
        """The policy that applies now, or None if this method is not protected."""
        return self.policy or self._projects_policy()

    def _projects_policy(self) -> Policy | None:
        """IDEMPOTENCY_POLICY with the marks' keywords, or None if a mark names a policy."""
        if not self._follows_project:
            return None
        # The setting is read for each request, so that `override_settings` works.
        setting = _settings.policy()
        cached_setting, derived = self._cached
        if cached_setting is not setting:
            derived = self._derive(setting)
            self._cached = (setting, derived)
        return derived

    def _derive(self, policy: Policy) -> Policy | None:
        if self._overrides:
            policy = policy.replace(**self._overrides)
        if self.is_exempt or self.method not in policy.methods:
            return None
        return policy
