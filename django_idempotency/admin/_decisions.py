"""Which records an operator may decide about. Each must come from `with_phase()`."""

from .._phases import FINISHED_PHASES, IN_DOUBT, Phase, State
from ..models import Record, Reservation


def has_finished(record: Record) -> bool:
    return record.phase in FINISHED_PHASES


def can_be_settled(record: Record) -> bool:
    if record.phase == Phase.INTERRUPTED:
        # A retry would resume it, but its caller may never come back. An interrupted step is
        # settled with its operation.
        return not record.is_step
    return record.phase in IN_DOUBT


def may_be_running(record: Record) -> bool:
    """Its time has run out, but its worker may only be slow."""
    has_reported = record.failed_at or record.failure or record.state != State.RUNNING
    return record.phase != Phase.RUNNING and not has_reported


def step_in_the_way(operation: Record) -> Reservation | None:
    return operation.steps.with_phase().in_the_way().first()
