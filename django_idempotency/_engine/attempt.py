"""One try at an operation, and the part of it that the user's code sees."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar, TypeVarTuple
from uuid import UUID

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.core.serializers.json import DjangoJSONEncoder
from django.db import Error
from django.db.transaction import TransactionManagementError
from django.dispatch import Signal

from .. import _ids, signals
from .._text import storable
from ..exceptions import Conflict, Refused, Retryable, Unavailable
from .fingerprints import Fingerprint
from .rules import DefaultRetention, ModeName, Rules
from .transactions import is_transient

MAX_NOTES_BYTES = 16 * 1024
# Longer than providers keep keys. Were a record to go first, a new order would get an old charge.
_OUTLASTING_PROVIDERS = timedelta(days=45)
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Result(NamedTuple):
    """What a retry is to get. A function's has only a body."""

    status: int | None
    headers: str
    body: bytes | None


class Row(NamedTuple):
    """The record that has the key, as much of it as the answer to a duplicate needs."""

    state: str
    mode: str
    fingerprint: str = ""
    keyed_fingerprint: str | None = None
    schema_name: str | None = ""
    method: str = ""
    path: str = ""
    command_id: UUID | str = ""
    request_id: str = ""
    response_status: int | None = None
    response_headers: str = ""
    response_body: bytes | None = None
    object_hidden: bool = False
    is_abandoned: bool | None = None
    is_expired: bool | None = None
    is_interrupted: bool | None = None


class Completed(Exception):
    """The operation has a result already, which is in `attempt.row`."""


class OutOfReach(Exception):
    """The view no longer finds its object, so it cannot tell whether the caller may see it."""


class OtherTenant(Conflict):
    """Another tenant has used this key. Put the tenant in the key or the scope."""


def as_failure_of_function(error: Exception) -> Exception:
    if not isinstance(error, Refused) or isinstance(error, Retryable):
        return error
    # The caller would take it for a refusal of this function, which has run.
    failure = RuntimeError(f"An operation inside this one was refused: {error}")
    failure.__cause__ = error
    return failure


@dataclass(eq=False, kw_only=True)
class Attempt:
    """One run of a request, a function or a step. A request's may never get a key."""

    # The operation, and where its record is.
    request_id: str
    rules: Rules = field(default_factory=Rules)
    alias: str = ""
    digest: str = ""
    # Those that earlier releases would have given the key. They are read, and never inserted.
    former_digests: Sequence[str] = ()
    former_digest: str | None = None
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    schema_name: str = ""
    command_id: str = field(default_factory=_ids.new_id)
    # The attempts at a resumable record share its command id, so each holds it by a token.
    lease: str | None = None
    # The attempt whose code began this one.
    outer: Attempt | None = None
    parent_id: str | None = None

    # What the console shows.
    kind: str = "request"
    key: str | None = None
    view_name: str = ""
    step_name: str | None = None
    actor: str = ""
    caller_id: str = ""
    method: str = ""
    path: str = ""

    # What the engine asks of whoever began the attempt.
    authorise: Callable[[Row], None] | None = None
    is_object_hidden: Callable[[], bool] = bool
    as_failure: Callable[[Exception], Exception] = as_failure_of_function

    # What the handler leaves, for the mode to act on.
    has_begun: bool = False
    took_downstream_key: bool = False
    misuse: Exception | None = None
    after_completion: Callable[[], object] | None = None
    result: Result | None = None
    failure: str = ""
    is_client_error: bool = False
    no_effect: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
    # For each call that its code queued, a test of whether that has committed.
    queued: list[Callable[[], bool]] = field(default_factory=list)

    # What the mode offers while the handler runs.
    save_notes: Callable[[], None] | None = None
    steps: Any = None
    # And afterwards, for a commit hook that is the first to take a downstream key.
    keep_longer: Callable[[], None] | None = None

    # How it ended.
    refusal: Refused | None = None
    row: Any = None
    is_stored: bool = False
    is_late: bool = False
    may_resume: bool = True
    # The digest of an indeterminate operation that it met: its own, or an inner call's.
    blocked_by: str | None = None
    began: float = field(default_factory=time.perf_counter)

    @property
    def innermost(self) -> Attempt:
        """The running step's attempt if that step's own code asks, and otherwise this one."""
        step = running_step.get(None)
        return step if step and self.steps and self.steps.running is step else self

    @property
    def has_queued(self) -> bool:
        return any(has_committed() for has_committed in self.queued)

    def with_outer(self) -> Iterator[Attempt]:
        yield self
        if self.outer:
            yield from self.outer.with_outer()

    def is_retry_of(self, row: Row) -> bool:
        return self.fingerprint.matches(self.digest, row.fingerprint, row.keyed_fingerprint)

    def is_of_other_tenant(self, row: Row) -> bool:
        return bool(row.schema_name) and row.schema_name != self.schema_name

    def retention(self, *, took_downstream_key: bool) -> timedelta | None:
        is_too_short = took_downstream_key and isinstance(self.rules.retention, DefaultRetention)
        return _OUTLASTING_PROVIDERS if is_too_short else self.rules.retention

    def misused(self, error: Exception) -> Exception:
        """The exception to raise. The attempt fails with it, even if the user's code catches it."""
        self.misuse = self.misuse or error
        return error

    def refuse(self, kind: type[Refused], row: Row | None = None, why: str = "") -> Refused:
        """The exception to raise. It is kept, since the handler may raise another call's."""
        # Without the key, since task queues log what a task raises.
        self.refusal, self.row = kind(f"{self.view_name}: {why or kind.__doc__}"), row
        return self.refusal

    @contextmanager
    def unavailable_if_transient(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if is_transient(error):
                raise self.refuse(Unavailable) from error
            raise

    def announce(
        self, signal: Signal, status: int | None = None, reason: str = "", **facts: Any
    ) -> None:
        if signals._is_heard(signal):
            own = {
                "mode": self.rules.mode,
                "key": self.key,
                "command_id": None if signal is signals.refused else self.command_id,
                "request_id": self.request_id,
                "view_name": self.view_name,
                "database": self.alias or None,
                "duration": timedelta(seconds=time.perf_counter() - self.began),
            }
            signals._send(signal, status=status, reason=reason, **own | facts)

    def log(self, what: str, level: int = logging.ERROR) -> None:
        message = "%s: view=%s request_id=%s command_id=%s"
        signals._log(level, message, what, self.view_name, self.request_id, self.command_id)


running: ContextVar[IdempotencyContext] = ContextVar("idempotency")
running_step: ContextVar[Attempt] = ContextVar("step")


def call_with(variable: ContextVar[Any], value: object, call: Callable[[], _Result]) -> _Result:
    """Only `call` sees the value.

    A plain `set` would not do: when an await of `sync_to_async` times out, asgiref may copy the
    context of the thread, which is still running, to the code that gave up on it.
    """
    context = copy_context()
    context.run(variable.set, value)
    try:
        return context.run(call)
    finally:
        for each, left in context.items():
            if each is not variable:
                each.set(left)  # Such as the language that it activated.


def current() -> IdempotencyContext:
    """The context of the innermost running operation."""
    if (context := running.get(None)) is None:
        raise LookupError(
            "No operation is running. current() works inside a protected view or a once function."
        )
    return context


def calling_attempt() -> Attempt | None:
    """The one whose code is running: an operation's, or its step's."""
    return context._attempt.innermost if (context := running.get(None)) else None


def parent_of(caller: Attempt | None) -> str | None:
    """The command id of the nearest operation that has a record."""
    callers = caller.with_outer() if caller else ()
    return next((each.command_id for each in callers if each.digest and not each.step_name), None)


class IdempotencyContext:
    """The type of `current()` and of `request.idempotency`."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def key(self) -> str | None:
        """The client's key, if it sent one that counts."""
        return self._attempt.key

    @property
    def command_id(self) -> UUID:
        """Names the stored record. Business rows may keep it."""
        return UUID(self._attempt.command_id)

    @property
    def request_id(self) -> str:
        """Names this attempt."""
        return self._attempt.request_id

    def downstream_key(self, name: str | None = None) -> str:
        """A key to send to a provider: the same whenever this operation comes with this key.

        Inside a step, `name` is the step's by default.
        """
        attempt = self._attempt
        if (name := attempt.innermost.step_name if name is None else name) is None:
            raise TypeError('Outside a step, downstream_key() needs a name, such as "charge".')
        attempt.took_downstream_key = True
        if keep_longer := attempt.keep_longer:
            keep_longer()
            attempt.keep_longer = None
        digest = attempt.former_digest or attempt.digest or attempt.command_id
        schema = "" if attempt.former_digest else attempt.schema_name
        return _ids.downstream_key(digest, attempt.fingerprint.public, name, schema)

    def note(self, **facts: Any) -> None:
        """Save evidence for whoever reconciles this operation."""
        attempt = self._attempt.innermost
        text = json.dumps({**attempt.notes, **facts}, cls=DjangoJSONEncoder, allow_nan=False)
        if len(text) > MAX_NOTES_BYTES:
            raise ValueError(
                f"An operation's notes may take {MAX_NOTES_BYTES} bytes as JSON, and these would "
                f"take {len(text)}. Note a reference to the data instead."
            )
        attempt.notes = storable(json.loads(text))
        if attempt.save_notes:
            attempt.save_notes()

    async def anote(self, **facts: Any) -> None:
        """`note`, for async code."""
        await sync_to_async(partial(self.note, **facts))()

    def mark_no_effect(self) -> None:
        """Vouch that nothing happened, so that the key is freed however the handler ends."""
        if (attempt := self._attempt.innermost).has_queued:
            raise TransactionManagementError(
                "mark_no_effect() came after a call that later() or after() had committed, which "
                "is an effect. Queue it only once the operation is sure to go ahead."
            )
        attempt.no_effect = True

    def step(
        self,
        name: str,
        fn: Callable[[*_Arguments], _Result],
        *args: *_Arguments,
        mode: ModeName,
        abandon_after: timedelta | None = None,
    ) -> _Result:
        """Run `fn(*args)` as a step of this resumable operation, or give its earlier result.

        An attempt whose `args` differ from those that the step had stops the operation.
        """
        if (steps := self._attempt.steps) is None:
            raise self._attempt.misused(
                ImproperlyConfigured(
                    f"The step {name!r} is outside a resumable operation. Give the view "
                    'presets.RESUMABLE, or the function mode="resumable".'
                )
            )
        return steps.run(name, fn, args, mode, abandon_after)
