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
    limits: Limits
    # Empty if it names none.
    queue: str

    def require_fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Raises `TypeError` unless the function takes these arguments."""
        self.signature.bind(*args, **kwargs)

    def key_parts(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
        key = self.key(*args, **kwargs)
        parts = key if isinstance(key, tuple) and key else [key]
        return [_as_text(part) for part in parts]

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
            if not _is_default(value, parameters[name].default)
        }


def _as_text(part: object) -> str:
    if isinstance(part, str) and part:
        return _ids.normalised(str.__str__(part))  # This gives an enum's value, and not its name.
    if isinstance(part, int) and not isinstance(part, bool):
        return str(int(part))
    if isinstance(part, UUID | date) and not isinstance(part, datetime):
        return str(part)
    article = "an empty" if part in ("", ()) else "a"
    raise ValueError(
        "key= must give a string that is not empty, an integer, a UUID or a date, or a tuple of "
        f"them. It gave {article} {type(part).__name__}."
    )


def _is_default(value: object, default: object) -> bool:
    if value is default:
        return True
    # An array's `==` gives an array, and not a boolean.
    return type(value) is type(default) and (value == default) is True
