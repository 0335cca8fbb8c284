"""The choices that a policy, a function and a step have in common, and what each may be."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

ModeName = Literal["receipt", "reservation", "resumable"]
# A requirement is a test of a value, and the words that complete "It must be ...".
Requirement = tuple[Callable[[Any], bool], str]

# A much longer duration, added to today's date, would overflow a database's timestamp.
_LONGEST = timedelta(days=36_500)
# A record without a deadline is a reservation, so one that may always be resumed gets this one.
FOR_EVER = _LONGEST
_DURATION_IN_WORDS = "a positive timedelta of at most 100 years"


class DefaultRetention(timedelta):
    """A retention that the project did not choose, so that taking a downstream key extends it."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The choices that the engine reads. `Policy` explains each of them."""

    mode: ModeName = "reservation"
    retention: timedelta | None = None
    wait: timedelta = timedelta(0)
    abandon_after: timedelta = timedelta(minutes=5)
    resume_within: timedelta | None = timedelta(minutes=50)  # Mollie forgets a key after an hour.
    using: str | Callable[[Any], str] | None = None
    store_response: bool = True

    @property
    def doubt_may_last(self) -> timedelta:
        return self.resume_within or FOR_EVER


def _is_duration(value: object) -> bool:
    return isinstance(value, timedelta) and timedelta(0) < value <= _LONGEST


def optional(requirement: Requirement) -> Requirement:
    is_valid, expected = requirement
    return (lambda value: value is None or is_valid(value), f"None or {expected}")


DURATION: Requirement = (_is_duration, _DURATION_IN_WORDS)
FLAG: Requirement = (lambda value: isinstance(value, bool), "True or False")
NAME: Requirement = (
    lambda value: isinstance(value, str) and 0 < len(value) <= 200 and value.isprintable(),
    "1 to 200 printable characters",
)
REQUIREMENTS: dict[str, Requirement] = {
    "mode": (
        lambda value: value in ("reservation", "receipt", "resumable"),
        '"reservation", "receipt" or "resumable"',
    ),
    "retention": optional(DURATION),
    "wait": (
        lambda value: value == timedelta(0) or _is_duration(value),
        f"zero or {_DURATION_IN_WORDS}",
    ),
    "abandon_after": DURATION,
    "resume_within": optional(DURATION),
    "using": (
        lambda value: value is None or isinstance(value, str) or callable(value),
        "None, a database alias or a callable that gives one",
    ),
    "store_response": FLAG,
}


def validate(owner: str, requirements: Mapping[str, Requirement], **values: object) -> None:
    """Raise ValueError for the first unusable value. `owner` goes before its name."""
    for name, value in values.items():
        is_valid, expected = requirements[name]
        if not is_valid(value):
            raise ValueError(f"{owner}{name} must be {expected}, not {value!r}.")
