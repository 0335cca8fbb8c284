from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .. import _ids
from .._db.rows import Claim
from .operation import Rules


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

    @cached_property
    def command_id(self) -> str:
        return _ids.new_id()
