"""What the core is told, and how it says no."""

from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from .._db.rows import Row


class Operation(NamedTuple):
    """What one key names. All but the first two fields are labels for the console."""

    digest: str
    fingerprint: str
    key: str
    actor: str
    view_name: str
    method: str = ""
    path: str = ""
    caller_id: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Rules:
    mode: str
    database: str
    retention: timedelta | None = None
    wait: timedelta = timedelta(0)
    abandon_after: timedelta = timedelta(minutes=5)
    resume_within: timedelta = timedelta(hours=12)
    commit_client_errors: bool = False
    # Replay a completed operation even if its result is gone.
    status_suffices: bool = False
    # If not, its steps' results last only until the operation completes.
    keeps_result: bool = True


class TurnedAway(Exception):
    """This operation's own refusal, for its adapter to word. `row` is the record in the way."""

    def __init__(self, code: str, row: Row | None = None) -> None:
        super().__init__(code)
        self.code = code
        self.row = row
