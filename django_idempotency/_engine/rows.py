"""What the engine stores for a retry, and what it reads of a record that is in its way."""

from typing import NamedTuple
from uuid import UUID

from .._phases import UNFINISHED_PHASES, Phase


class Result(NamedTuple):
    """What a retry is to get. A function's has only a body."""

    status: int | None
    headers: str
    # None if it is not stored.
    body: bytes | None

    def without_body(self) -> "Result":
        return Result(self.status, "", None)


class Row(NamedTuple):
    """The record that has the key, as much of it as the answer to a duplicate needs."""

    # The text of a `Phase`. It is never `BLOCKED`.
    phase: str
    mode: str
    fingerprint: str = ""
    keyed_fingerprint: str | None = None
    schema_name: str | None = ""
    former_digest: UUID | str | None = None
    method: str = ""
    path: str = ""
    command_id: UUID | str = ""
    request_id: str = ""
    response_status: int | None = None
    response_headers: str = ""
    response_body: bytes | None = None
    object_hidden: bool = False
    failure: str = ""

    @property
    def is_unresolved(self) -> bool:
        return self.phase in UNFINISHED_PHASES

    @property
    def is_expired(self) -> bool:
        return self.phase == Phase.EXPIRED

    @property
    def is_erased(self) -> bool:
        """An erasure leaves no fingerprint to compare a retry with."""
        return not self.fingerprint

    @property
    def result(self) -> Result:
        return Result(self.response_status, self.response_headers, self.response_body)
