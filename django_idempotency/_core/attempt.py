from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .. import _ids
from .._db.rows import Claim
from .operation import Rules

if TYPE_CHECKING:
    from .steps import Steps


@dataclass
class Attempt:
    """One try at an operation. It begins before its key is known, and may never have one."""

    request_id: str
    key: str | None = None
    claim: Claim | None = None
    # The rules under which the core is running it, for as long as it is.
    rules: Rules | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    save_notes: Callable[[], None] | None = None
    no_effect: bool = False
    announced_keyless: bool = False
    # While resumable work runs.
    steps: Steps | None = None
    # Why a resumable operation must not be resumed.
    needs_a_person: str = ""
    # How it ended: its result is the record's, or it had lost its key by then.
    is_stored: bool = False
    is_late: bool = False
    began: float = field(default_factory=time.perf_counter)

    def elapsed(self) -> timedelta:
        return timedelta(seconds=time.perf_counter() - self.began)

    @cached_property
    def command_id(self) -> str:
        return _ids.new_id()

    @property
    def innermost(self) -> Attempt:
        """That of the running step, if there is one."""
        return (self.steps and self.steps.running) or self
