"""What the engine stores for a retry, and what it reads of a record that is in its way."""

from typing import NamedTuple
from uuid import UUID


class Result(NamedTuple):
    """What a retry is to get. A function's has only a body."""

    status: int | None
    headers: str
    body: bytes | None


class Row(NamedTuple):
    """The record that has the key, as much of it as the answer to a duplicate needs."""

    state: str
    mode: str
    fingerprint: str = ""
    keyed_fingerprint: str | None = None
    schema_name: str | None = ""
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
    is_interrupted: bool | None = None
