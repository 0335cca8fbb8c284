"""A `once` function, and how its arguments become a key and a fingerprint.

Both are stored, so neither may ever change.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from .. import _ids
from .annotated import is_default
from .rules import Rules

GIVE_UP_AFTER = timedelta(days=3)
TIME_LIMIT = timedelta(minutes=30)


class Limits(NamedTuple):
    """Those of a function's queued calls."""

    time_limit: timedelta | None = TIME_LIMIT
    give_up_after: timedelta = GIVE_UP_AFTER


@dataclass(frozen=True, kw_only=True)
class Function:
    name: str
    body: Callable[..., Any]
    signature: inspect.Signature
    key: Callable[..., object]
    fingerprint: Callable[..., object] | None
    rules: Rules
    serial_by: Callable[..., object] | None
    limits: Limits
    # Empty if it names none.
    queue: str

    def require_fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Raises `TypeError` unless the function takes these arguments."""
        self.signature.bind(*args, **kwargs)

    def key_parts(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
        return _parts_of(self.key(*args, **kwargs), "key")

    def line_parts(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str] | None:
        if self.serial_by is None:
            return None
        return _parts_of(self.serial_by(*args, **kwargs), "serial_by")

    def compared(self, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """What a later call with the same key must agree in."""
        if self.fingerprint:
            return self.fingerprint(*args, **kwargs)
        given = self.signature.bind(*args, **kwargs).arguments
        parameters = self.signature.parameters
        # Defaults are left out, so that a new optional parameter changes no fingerprint.
        return {
            name: value
            for name, value in given.items()
            if not is_default(value, parameters[name].default)
        }


def _parts_of(key: object, option: str) -> list[str]:
    parts = key if isinstance(key, tuple) and key else [key]
    return [_as_text(part, option) for part in parts]


def _as_text(part: object, option: str) -> str:
    if isinstance(part, str) and part:
        return _ids.normalised(str.__str__(part))  # This gives an enum's value, and not its name.
    if isinstance(part, int) and not isinstance(part, bool):
        return str(int(part))
    if isinstance(part, UUID | date) and not isinstance(part, datetime):
        return str(part)
    article = "an empty" if part in ("", ()) else "a"
    raise ValueError(
        f"{option}= must give a string that is not empty, an integer, a UUID or a date, or a tuple "
        f"of them. It gave {article} {type(part).__name__}."
    )
