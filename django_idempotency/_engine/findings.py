"""What a step's lookup may answer."""

from dataclasses import dataclass
from typing import Generic, TypeVar

_Result = TypeVar("_Result", covariant=True)


@dataclass(frozen=True)
class Happened(Generic[_Result]):
    """A lookup's answer that the provider did what the step asked. It completes the step.

    Attributes:
        result: What the step would have returned.
    """

    result: _Result


@dataclass(frozen=True)
class DidNotHappen:
    """A lookup's answer that the provider knows nothing of the step.

    The step may then run again, once `settles_within` has passed since its last try ended.
    """
