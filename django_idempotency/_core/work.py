"""What an adapter gives the core to run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum, auto

from .._db.rows import Result, Row
from .._db.transactions import Block


class Ending(Enum):
    SUCCESS = auto()
    CLIENT_ERROR = auto()
    FAILURE = auto()


class Work(ABC):
    """Runs the user's code and says what came of it. It keeps what its own caller is to get."""

    # The transactions that its caller has opened for it, and that the core may end.
    blocks: Mapping[str, Block] = {}
    # How the user's code returned, for an operator to read.
    summary = "returned"

    @abstractmethod
    def run(self) -> Ending: ...

    @abstractmethod
    def result(self) -> Result:
        """What a retry is to get."""

    def is_client_error(self, error: Exception) -> bool:
        return False

    def answer(self, client_error: Exception) -> bool:
        """Make a result of it. False if it propagates all the same, undoing `blocks`."""
        return False

    def as_failure(self, error: Exception) -> Exception:
        """The error in a form that no caller can take for "nothing happened"."""
        return error

    def authorise(self, row: Row) -> None:  # noqa: B027 (by default anyone may)
        """Raise if the caller may no longer have this record's result."""

    def object_is_hidden(self) -> bool:
        """Whether the work put out of reach the object that `authorise` would look for."""
        return False
