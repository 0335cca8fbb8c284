"""One try at an operation, and the part of it that the user's code sees."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from django.db import Error
from django.dispatch import Signal

from .. import _ids, signals
from ..exceptions import Conflict, Refused, Retryable, Unavailable
from .fingerprints import Fingerprint
from .rows import Result, Row
from .rules import DefaultRetention, Rules
from .transactions import is_transient

# Longer than providers keep keys. Were a record to go first, a new order would get an old charge.
_OUTLASTING_PROVIDERS = timedelta(days=45)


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


running_step: ContextVar[Attempt] = ContextVar("step")
