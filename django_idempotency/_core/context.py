"""The part of an attempt that the user's code sees."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.core.serializers.json import DjangoJSONEncoder

from .. import _ids
from .._text import storable
from .attempt import Attempt
from .validation import NAME, RULES, ModeName, validate

MAX_NOTES_BYTES = 16 * 1024
_REQUIREMENTS = {**RULES, "name": NAME, "fn": (callable, "a callable, such as a lambda")}
_Result = TypeVar("_Result")


_current: ContextVar[IdempotencyContext] = ContextVar("idempotency")


def current() -> IdempotencyContext:
    """The context of the innermost running operation."""
    if (context := _current.get(None)) is None:
        raise LookupError(
            "No operation is running. current() works inside a protected view or a once function."
        )
    return context


@contextmanager
def as_current(context: IdempotencyContext) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)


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

    def downstream_key(self, name: str) -> str:
        """A key to send to a provider: the same whenever this operation comes with this key."""
        if claim := self._attempt.claim:
            return _ids.downstream_key(claim.digest, claim.fingerprint, name)
        return _ids.downstream_key(self._attempt.command_id, "", name)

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
        self._attempt.innermost.no_effect = True

    def step(
        self,
        name: str,
        fn: Callable[[], _Result],
        *,
        mode: ModeName,
        abandon_after: timedelta | None = None,
    ) -> _Result:
        """Run `fn` as a step of this resumable operation, or give an earlier attempt's result."""
        validate("step(): ", _REQUIREMENTS, name=name, fn=fn, mode=mode)
        if abandon_after is not None:
            validate("step(): ", _REQUIREMENTS, abandon_after=abandon_after)
        if (steps := self._attempt.steps) is None:
            raise ImproperlyConfigured(
                f"The step {name!r} is outside a resumable operation. Give the view "
                'presets.RESUMABLE, or the function mode="resumable".'
            )
        return steps.run(name, fn, mode, abandon_after)
