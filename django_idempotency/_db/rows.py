"""What goes into a record and what comes out of it, as plain data."""

from datetime import timedelta
from typing import Any, NamedTuple
from uuid import UUID


class Claim(NamedTuple):
    """What an attempt stores in order to own a key."""

    digest: str
    fingerprint: str
    key: str
    actor: str
    view_name: str
    method: str
    path: str
    mode: str
    command_id: str
    request_id: str
    retention: timedelta | None
    abandon_after: timedelta
    # Of a resumable operation or step.
    attempt: str | None = None
    resume_within: timedelta | None = None
    caller_id: str = ""


class Result(NamedTuple):
    """A function's has only a body."""

    status: int | None
    headers: str
    body: bytes | None

    def columns(self) -> dict[str, Any]:
        return {f"response_{name}": value for name, value in self._asdict().items()}


class Row(NamedTuple):
    """The record that has the key, as much of it as the answer to a duplicate needs."""

    state: str
    mode: str
    fingerprint: str = ""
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
    is_resumable: bool | None = None
