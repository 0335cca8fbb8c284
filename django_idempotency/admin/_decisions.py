"""Which records an operator may decide about. Each must come from `with_phase()`."""

from .._phases import FINISHED_PHASES, IN_DOUBT, Phase
from ..models import Record, Reservation


def has_finished(record: Record) -> bool:
    return record.phase in FINISHED_PHASES


def can_be_settled(record: Record) -> bool:
    if record.phase == Phase.INTERRUPTED:
        # A retry would resume it, but its caller may never come back. An interrupted step is
        # settled with its operation.
        return not record.is_step
    return record.phase in IN_DOUBT


def step_in_the_way(operation: Record) -> Reservation | None:
    return operation.steps.with_phase().in_the_way().first()
