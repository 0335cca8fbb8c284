"""What goes into a record and what comes out of it, as plain data."""

from datetime import timedelta
from typing import NamedTuple
from uuid import UUID

from .._sealing import Seal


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


class Sealed(NamedTuple):
    """The columns that a completion writes, encrypted if the project has keys."""

    response_status: int | None
    response_headers: str
    response_body: bytes | None
    fingerprint: str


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

    def opened(self, digest: object) -> "Row":
        """With what was sealed in the clear. Raises `CannotDecrypt`."""
        seal = Seal(digest, self.command_id)
        headers, body = seal.open_response(self.response_headers, self.response_body)
        fingerprint = seal.open_fingerprint(self.fingerprint)
        return self._replace(fingerprint=fingerprint, response_headers=headers, response_body=body)
