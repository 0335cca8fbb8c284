"""The arguments of `step()`, and what each may be."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from . import values
from .rules import DURATION, NAME, REQUIREMENTS, ModeName, optional, validate

_CALLABLE = (callable, "a callable, such as a function")
_REQUIREMENTS = {
    "name": NAME,
    "fn": _CALLABLE,
    "mode": REQUIREMENTS["mode"],
    "abandon_after": optional(DURATION),
    "lookup": optional(_CALLABLE),
    "settles_within": optional(REQUIREMENTS["wait"]),
}


class StepCall(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    mode: ModeName
    abandon_after: timedelta | None = None
    lookup: Callable[..., object] | None = None
    settles_within: timedelta | None = None

    def require_valid(self) -> None:
        validate(
            "step(): ",
            _REQUIREMENTS,
            name=self.name,
            fn=self.function,
            mode=self.mode,
            abandon_after=self.abandon_after,
            lookup=self.lookup,
            settles_within=self.settles_within,
        )
        values.require_plain(self.function)
        if self.lookup:
            self._require_valid_lookup(self.lookup)
        elif self.settles_within is not None:
            raise ValueError("step(): settles_within is for a step that has a lookup.")

    def _require_valid_lookup(self, lookup: Callable[..., object]) -> None:
        values.require_plain(lookup)
        if self.mode == "receipt":
            raise ValueError("step(): a receipt's outcome is always known, so it takes no lookup.")
        if self.mode == "reservation" and self.settles_within is None:
            raise ValueError(
                "step(): a lookup needs settles_within, the longest that the provider may take "
                "to act on a request after you have given up on it."
            )
