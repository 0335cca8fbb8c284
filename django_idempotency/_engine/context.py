"""The running operation, as the user's code sees it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, TypeVarTuple
from uuid import UUID

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured

from .._ids import DownstreamKeys
from .attempt import Attempt
from .findings import DidNotHappen, Happened
from .rules import ModeName
from .step_calls import StepCall

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")

running: ContextVar[IdempotencyContext] = ContextVar("idempotency")


def current() -> IdempotencyContext:
    """The context of the innermost protected view or `once` function that is running.

    Raises:
        LookupError: None is running.
    """
    context = running.get(None)
    if context is None:
        raise LookupError(
            "No operation is running. current() works inside a protected view or a once function."
        )
    return context


class IdempotencyContext:
    """How a handler talks to the package: the type of `current()` and `request.idempotency`."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def key(self) -> str | None:
        """The client's key, or None if it sent none that counts. A UUID is in lower case."""
        return self._attempt.operation.key

    @property
    def command_id(self) -> UUID:
        """The id of the operation's record. Keep it on your own rows to find the record."""
        return UUID(self._attempt.command_id)

    @property
    def request_id(self) -> str:
        """The id of this attempt. A retry has another."""
        return self._attempt.request_id

    def downstream_key(self, name: str | None = None) -> str:
        """An idempotency key to send to a provider, so that it drops a repeated call.

        The same caller, key, request and name always give the same one, even after a release.

        Args:
            name: Tells the operation's calls apart, such as "charge". Inside a step, it is the
                step's name by default.

        Returns:
            A UUID as text. It is random if the request has no key.
        """
        attempt = self._attempt
        if name is None:
            name = attempt.innermost.operation.step_name
        if name is None:
            raise TypeError('Outside a step, downstream_key() needs a name, such as "charge".')
        if attempt.services.keep_longer and not attempt.work.took_downstream_key:
            attempt.services.keep_longer()
        if attempt.services.steps and attempt.innermost is attempt:
            attempt.services.steps.before_downstream_key()
        attempt.work.take_downstream_key()
        attempt.innermost.work.take_downstream_key()
        if not attempt.operation.has_key:
            return DownstreamKeys(attempt.command_id, "").named(name)
        keys = attempt.hold.inherited_keys or attempt.operation.downstream_keys
        return keys.named(name)

    def note(self, **facts: Any) -> None:
        """Save evidence for whoever reconciles this operation, or the running step.

        Inside a transaction the notes are saved only when the handler ends, so a kill loses them.

        Args:
            **facts: JSON data, such as a provider's reference. It is not encrypted.

        Raises:
            ValueError: The notes would take more than 16 KiB.
        """
        attempt = self._attempt.innermost
        attempt.work.note(facts)
        if attempt.services.save_notes:
            attempt.services.save_notes()

    async def anote(self, **facts: Any) -> None:
        """`note`, for async code.

        Args:
            **facts: JSON data, such as a provider's reference. It is not encrypted.
        """
        await sync_to_async(partial(self.note, **facts))()

    def mark_no_effect(self) -> None:
        """Vouch that nothing happened. However the handler then ends, its key is freed.

        A receipt's writes roll back. Inside a step, it concerns only that step.

        Raises:
            TransactionManagementError: A call that the handler queued has committed.
        """
        self._attempt.innermost.work.mark_no_effect()

    def step(
        self,
        name: str,
        fn: Callable[[*_Arguments], _Result],
        *args: *_Arguments,
        mode: ModeName,
        abandon_after: timedelta | None = None,
        lookup: Callable[[*_Arguments], Happened[_Result] | DidNotHappen | None] | None = None,
        settles_within: timedelta | None = None,
    ) -> _Result:
        """Run a step of this resumable operation, or give the result that it had earlier.

        Args:
            name: The step's lasting name, which is unique within its operation.
            fn: Does the step's work. It may not be async.
            *args: Passed to `fn`. If they differ on a later attempt, the operation stops and
                waits for a person.
            mode: "receipt" if the step writes only to the operation's database, "resumable" if it
                sends a provider `downstream_key()`, and "reservation" if it must never repeat.
            abandon_after: How long the step may take before another attempt can take over. It is
                the operation's by default.
            lookup: Asks the provider, if the step's outcome is unknown. It gets `args`, and gives
                `reconciliation.Happened(result)` or `reconciliation.DidNotHappen()`.
            settles_within: How long the provider may still act on a request after the step has
                failed. `DidNotHappen` counts only after that. A reservation's lookup needs it.

        Returns:
            What `fn` returned, as it comes back from storage.
        """
        steps = self._attempt.services.steps
        if steps is None or not steps.handler_is_running:
            misuse = ImproperlyConfigured(
                f"The step {name!r} is outside a resumable operation. Give the view "
                'presets.RESUMABLE, or the function mode="resumable".'
            )
            raise self._attempt.work.misused(misuse)
        return steps.run(StepCall(name, fn, args, mode, abandon_after, lookup, settles_within))


def calling_attempt() -> Attempt | None:
    """The one whose code is running: an operation's, or its step's."""
    context = running.get(None)
    return context._attempt.innermost if context else None


def callers() -> list[Attempt]:
    """The attempts whose code has led here, innermost first."""
    caller = calling_attempt()
    return list(caller.with_outer()) if caller else []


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
        # What else the call has set, such as the active language, must outlast it.
        for other, other_value in context.items():
            if other is not variable:
                other.set(other_value)
