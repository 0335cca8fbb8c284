"""Which records an operator may decide about. Each must come from `with_phase()`."""

from .._clock import UtcNow
from .._phases import IN_DOUBT, REPLAYABLE, STOPPED, Phase, in_phase
from ..models import Record, Reservation

FINISHED_PHASES = (*REPLAYABLE, Phase.EXPIRED)
UNFINISHED_PHASES = (Phase.RUNNING, *STOPPED)


def has_finished(record: Record) -> bool:
    return record.phase in FINISHED_PHASES


def can_be_settled(record: Record) -> bool:
    if record.phase == Phase.INTERRUPTED:
        # A retry would resume it, but its caller may never come back. An interrupted step is
        # settled with its operation.
        return record.operation_id is None
    return record.phase in IN_DOUBT


def step_in_the_way(operation: Record) -> Reservation | None:
    """The step that has to end, or be settled, before anyone decides about its operation."""
    unfinished = operation.steps.with_phase().filter(in_phase(*UNFINISHED_PHASES))
    # A step that may still be resumed shares its operation's fate, so it needs no decision.
    return unfinished.exclude(resume_until__gt=UtcNow()).first()
