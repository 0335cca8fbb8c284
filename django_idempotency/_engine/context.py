"""The running operation, as the user's code sees it."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, TypeVarTuple
from uuid import UUID

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.core.serializers.json import DjangoJSONEncoder
from django.db.transaction import TransactionManagementError

from .. import _ids
from .._text import storable
from .attempt import Attempt
from .rules import ModeName

MAX_NOTES_BYTES = 16 * 1024
_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

running: ContextVar[IdempotencyContext] = ContextVar("idempotency")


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
        return _ids.DownstreamKeys(digest, attempt.fingerprint.redacted, schema).named(name)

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
