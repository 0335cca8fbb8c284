"""What a rule may be, whether a policy, a function or a step states it."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal

ModeName = Literal["receipt", "reservation", "resumable"]
Requirement = tuple[Callable[[Any], bool], str]

# Far longer and the sum with today's date overflows a database's timestamp.
_LONGEST = timedelta(days=36_500)
_DURATION = "a positive timedelta of at most 100 years"


def _is_duration(value: object) -> bool:
    return isinstance(value, timedelta) and timedelta(0) < value <= _LONGEST


def _is_name(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable()


NAME: Requirement = (_is_name, "1 to 200 printable characters")
RULES: dict[str, Requirement] = {
    "mode": (
        lambda value: value in ("reservation", "receipt", "resumable"),
        '"reservation", "receipt" or "resumable"',
    ),
    "retention": (lambda value: value is None or _is_duration(value), f"None or {_DURATION}"),
    "wait": (lambda value: value == timedelta(0) or _is_duration(value), f"zero or {_DURATION}"),
    "abandon_after": (_is_duration, _DURATION),
    "resume_within": (_is_duration, _DURATION),
    "using": (
        lambda value: value is None or isinstance(value, str) or callable(value),
        "None, a database alias or a callable that gives one",
    ),
}


def validate(owner: str, requirements: Mapping[str, Requirement], **values: object) -> None:
    for name, value in values.items():
        is_valid, expected = requirements[name]
        if not is_valid(value):
            raise ValueError(f"{owner}{name} must be {expected}, not {value!r}.")
