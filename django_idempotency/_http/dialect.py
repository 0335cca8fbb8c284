from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from .refusals import DEFAULT_STATUSES


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """What a dialect is given to word."""

    code: str
    status: int
    message: str
    retryable: bool
    request_id: str
    original_request_id: str | None = None
    # Out of the repr, since they hold the caller's credential.
    request_headers: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How a contract looks on the wire."""

    key_header: str | None = "Idempotency-Key"
    quoted_key: bool = False
    echo_key: bool = False
    replay_header: str = "Idempotent-Replay"
    request_id_header: str | None = None
    original_request_header: str | None = None
    meta_command_id: bool = True
    statuses: Mapping[str, int] = field(default_factory=dict, hash=False)
    refusal_body: Callable[[Refusal], Mapping[str, Any]] | None = None
    refusal_content_type: str = "application/json"
    refusal_headers: Callable[[Refusal], Mapping[str, str]] | None = None
    language: str | None = None
    # Refusals are this page, unless `refusal_body` is given.
    _refusal_template: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        optional = (self.key_header, self.request_id_header, self.original_request_header)
        for name in (self.replay_header, *(name for name in optional if name is not None)):
            if not is_header_name(name):
                raise ValueError(f"{name!r} is not a header name.")
        for code, status in self.statuses.items():
            if code not in DEFAULT_STATUSES:
                raise ValueError(f"{code!r} is not one of {', '.join(DEFAULT_STATUSES)}.")
            if status not in range(400, 600):
                raise ValueError(f"The status of {code} must be from 400 to 599, not {status!r}.")
        for hook in (self.refusal_body, self.refusal_headers):
            if hook is not None and not callable(hook):
                raise ValueError(f"Expected None or a callable(refusal), not {hook!r}.")
        object.__setattr__(self, "statuses", {**DEFAULT_STATUSES, **self.statuses})

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **fields)


def is_header_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII))
