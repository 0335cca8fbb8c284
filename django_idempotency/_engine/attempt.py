"""One try at an operation. These are its parts, and who changes each:

operation   what its key names          whoever began the attempt, before the claim
origin      who may have its result     the same
hold        how it finds its record     `identify`, and the store at a takeover
work        what the handler leaves     the handler and the code around it, through its methods
services    what the handler may use    the mode
ending      how it ended                the engine, through its methods
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from types import UnionType
from typing import TYPE_CHECKING, Any, NamedTuple

from django.db import Error
from django.dispatch import Signal

from .. import _ids, signals
from .._ids import DownstreamKeys
from .._text import dotted_name
from ..exceptions import (
    Conflict,
    Indeterminate,
    InProgress,
    Refused,
    Retryable,
    RetryAfter,
    Unavailable,
)
from . import vouching
from .operation import Operation
from .rows import Result, Row
from .transactions import is_transient
from .work import Work

if TYPE_CHECKING:
    from .steps import Steps

running_step: ContextVar[Attempt] = ContextVar("step")


class Completed(Exception):
    """The operation has a result already, which is in the ending's `row`."""


class OutOfReach(Exception):
    """The view no longer finds its object, so it cannot tell whether the caller may see it."""


class OtherTenant(Conflict):
    """Another tenant has used this key. Put the tenant in the key or the scope."""


class Origin:
    """What the engine asks of whoever began an attempt. These are the answers for a function."""

    def authorise(self, row: Row) -> None:
        """Raise unless the caller may have this record's result, or take it over."""

    def before_handler(self) -> None:
        pass

    def after_handler(self) -> None:
        """It has succeeded, and nothing else has run since."""

    def is_object_hidden(self) -> bool:
        """Whether the handler has put the view's object out of its caller's reach."""
        return False

    def as_failure(self, error: Exception) -> Exception:
        """The error in a form that the caller cannot take for "nothing happened"."""
        if not isinstance(error, Refused) or isinstance(error, Retryable):
            return error
        # The caller would take it for a refusal of this function, which has run.
        failure = RuntimeError(f"An operation inside this one was refused: {error}")
        failure.__cause__ = error
        return failure


class Hold(NamedTuple):
    """Every write after the claim names these, so it cannot reach another attempt's record."""

    command_id: str
    # The attempts at a resumable record share its command id, so each has a token of its own.
    lease: str | None = None
    # After a takeover: those that the first attempt had.
    inherited_keys: DownstreamKeys | None = None
    earlier_failure: str = ""

    @property
    def took_over(self) -> bool:
        return self.inherited_keys is not None


@dataclass
class Services:
    # Commits the notes at once, in a mode that can.
    save_notes: Callable[[], None] | None = None
    # Lengthens a completed record's retention, if a commit hook is the first to take a key.
    keep_longer: Callable[[], None] | None = None
    steps: Steps | None = None


class Ending:
    """Each of its attributes changes through one of these methods."""

    def __init__(self) -> None:
        self.refusal: Refused | None = None
        # The record that was in its way, or whose result it is to replay.
        self.row: Row | None = None
        self.is_stored = False
        # Its record was reconciled or taken over while the handler ran.
        self.is_late = False
        # The handler called `mark_no_effect()`, and began no step and queued no call.
        self.had_no_effect = False
        # The type of the exception that left the handler.
        self.error_name = ""
        # That exception was no error, but one such as `SystemExit`, which may strike at any line.
        self.was_cut_off = False
        # That exception says only that the handler has to wait for another attempt, or a person.
        self.is_waiting = False
        # It is a `RetryAfter`, with this delay.
        self.delay: timedelta | None = None
        # Why a resumable operation must not be resumed, but has to wait for a person.
        self.stopped_because = ""
        # The digest of an indeterminate operation that it met: its own, or an inner call's.
        self.blocked_by: str | None = None

    def refused(self, refusal: Refused, row: Row | None = None) -> Refused:
        self.refusal = refusal
        self.row = row
        return refusal

    def admitted(self, completed: Row | None) -> None:
        """Forget how an earlier try ended. `completed` is to be replayed, or None for a new key."""
        self.refusal = None
        self.error_name = ""
        self.row = completed

    def raised(self, error: BaseException) -> None:
        self.error_name = dotted_name(error)
        self.was_cut_off = not isinstance(error, Exception)
        self.is_waiting = find_cause(error, InProgress | Indeterminate) is not None
        if isinstance(error, RetryAfter):
            self.is_waiting = True
            self.delay = error.delay
            vouching.mark_as_spent(error)

    def stopped(self, why: str) -> None:
        self.stopped_because = why

    def left_no_effect(self) -> None:
        self.had_no_effect = True

    def stored(self) -> None:
        self.is_stored = True

    def came_late(self) -> None:
        self.is_late = True

    def met_indeterminate(self, digest: str) -> None:
        self.blocked_by = self.blocked_by or digest


_NO_KEY = Operation()
_OF_FUNCTION = Origin()


class Attempt:
    """One run of a request, a function or a step. A request's may never get a key."""

    def __init__(
        self, request_id: str, outer: Attempt | None = None, *, is_of_queued_call: bool = False
    ) -> None:
        self.request_id = request_id
        # The attempt whose code began this one.
        self.outer = outer
        self.is_of_queued_call = is_of_queued_call
        self.operation = _NO_KEY
        self.origin = _OF_FUNCTION
        self.hold = Hold(_ids.new_id())
        self.work = Work()
        self.services = Services()
        self.ending = Ending()
        self._began = time.perf_counter()

    @classmethod
    def at(cls, operation: Operation, request_id: str, outer: Attempt | None = None) -> Attempt:
        attempt = cls(request_id, outer)
        attempt.identify(operation)
        return attempt

    def identify(self, operation: Operation, origin: Origin = _OF_FUNCTION) -> None:
        """Before the claim. A request has an attempt before its key has been read."""
        self.operation = operation
        self.origin = origin
        lease = _ids.new_id() if operation.rules.mode == "resumable" else None
        self.hold = Hold(self.hold.command_id, lease)

    @property
    def command_id(self) -> str:
        return self.hold.command_id

    @property
    def result(self) -> Result | None:
        """What the handler returned, unless the attempt went on to fail."""
        return None if self.ending.error_name else self.work.result

    @property
    def failure(self) -> str:
        return self.ending.stopped_because or self.work.failure or self.ending.error_name

    @property
    def innermost(self) -> Attempt:
        """The running step's attempt if that step's own code asks, and otherwise this one."""
        step = running_step.get(None)
        steps = self.services.steps
        if step and steps and steps.running is step:
            return step
        return self

    def with_outer(self) -> Iterator[Attempt]:
        yield self
        if self.outer:
            yield from self.outer.with_outer()

    def is_vouched_for_by(self, wait: RetryAfter) -> bool:
        return vouching.vouches_for(wait, self._began)

    def refuse(self, kind: type[Refused], row: Row | None = None, why: str = "") -> Refused:
        """The exception to raise. It is kept, since the handler may raise another call's."""
        # The message leaves the key out, since task queues log what a task raises.
        refusal = kind(f"{self.operation.view_name}: {why or _first_line(kind.__doc__)}")
        return self.ending.refused(refusal, row)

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
        if not signals._is_heard(signal):
            return
        operation = self.operation
        own = {
            "mode": operation.rules.mode,
            "key": operation.key,
            "command_id": None if signal is signals.refused else self.command_id,
            "request_id": self.request_id,
            "view_name": operation.view_name,
            "database": operation.alias or None,
            "duration": timedelta(seconds=time.perf_counter() - self._began),
        }
        signals._send(signal, status=status, reason=reason, **own | facts)

    def log(self, what: str, level: int = logging.ERROR) -> None:
        message = "%s: view=%s request_id=%s command_id=%s"
        view_name = self.operation.view_name
        signals._log(level, message, what, view_name, self.request_id, self.command_id)


def find_cause(error: BaseException | None, kind: type | UnionType) -> BaseException | None:
    """The error itself, or the first of its causes. An inner call's refusal arrives wrapped."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, kind):
            return error
        seen.add(id(error))
        error = error.__cause__
    return None


def _first_line(docstring: str | None) -> str:
    return (docstring or "").partition("\n")[0]
