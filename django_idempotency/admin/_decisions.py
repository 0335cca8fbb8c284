"""Which records an operator may decide about."""

from typing import Any

from .._clock import UtcNow
from .._phases import UNRESOLVED
from ._display import WAITING, annotated, condition


def can_be_settled(record: Any) -> bool:
    """A retry would resume an interrupted operation, but its caller may never come back."""
    now = condition(record)
    return now in WAITING or (now == "interrupted" and not record.operation_id)


def step_in_the_way(operation: Any) -> Any:
    """The step that has to end, or be settled, before anyone decides about its operation."""
    unresolved = annotated(operation.steps).filter(state__in=UNRESOLVED)
    # A resumable step that may still be resumed goes wherever its operation goes.
    return unresolved.exclude(resume_until__gt=UtcNow()).first()
