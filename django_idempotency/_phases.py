"""The phase of a record or a queued call: what its columns and the database's clock make of it.

The engine, the alert, the console and `status_of` all read these definitions. Only PostgreSQL's
store spells a record's phase out again, in its SQL, and a test holds that to this.
"""

from enum import StrEnum
from functools import reduce
from operator import or_

from django.db import models
from django.db.models import Case, Q, Value, When

from ._clock import UtcNow


class Kind(models.TextChoices):
    REQUEST = "request"
    FUNCTION = "function"
    STEP = "step"


class Mode(models.TextChoices):
    RESERVATION = "reservation"
    RECEIPT = "receipt"
    RESUMABLE = "resumable"


class State(models.TextChoices):
    """What a record stores. It changes only when somebody writes it."""

    RUNNING = "running"
    INDETERMINATE = "indeterminate"
    COMPLETED = "completed"
    # A completed receipt, one of whose on_commit hooks then raised.
    HOOK_FAILED = "hook_failed"
    # It was ended without a result: an operation by a person, or a step with its operation.
    DISCARDED = "discarded"


UNRESOLVED = (State.RUNNING, State.INDETERMINATE)
FINISHED = (State.COMPLETED, State.HOOK_FAILED, State.DISCARDED)


class Phase(StrEnum):
    # Its attempt still has time to report back.
    RUNNING = "running"
    # A reservation whose attempt has not reported back in time. Its worker may be alive.
    ABANDONED = "abandoned"
    # A resumable record that the next attempt takes over.
    INTERRUPTED = "interrupted"
    # An interrupted operation that cannot go on until one of its steps is settled.
    BLOCKED = "blocked"
    # Its attempt failed, or it was not resumed in time.
    INDETERMINATE = "indeterminate"
    COMPLETED = "completed"
    HOOK_FAILED = "hook_failed"
    DISCARDED = "discarded"
    # It is past its retention, so its key is free.
    EXPIRED = "expired"


# Nobody knows whether these had their effect, so they wait for a person or a reconciler.
IN_DOUBT = (Phase.ABANDONED, Phase.INDETERMINATE)
# No attempt is known to be running these, and they have no result.
STOPPED = (*IN_DOUBT, Phase.INTERRUPTED)
# A duplicate of these gets their result.
REPLAYABLE = (Phase.COMPLETED, Phase.HOOK_FAILED)
UNFINISHED_PHASES = (Phase.RUNNING, *STOPPED)
FINISHED_PHASES = (*REPLAYABLE, Phase.DISCARDED, Phase.EXPIRED)


def _conditions(is_open: Q) -> dict[Phase, Q]:
    """A record meets exactly one of them. `is_open` says that its attempt has reported no end."""
    is_overdue = is_open & Q(abandon_at__lte=UtcNow())
    is_kept = Q(expires_at=None) | Q(expires_at__gt=UtcNow())
    is_too_old = is_overdue & Q(resume_until__lte=UtcNow())
    return {
        Phase.RUNNING: is_open & (Q(abandon_at=None) | Q(abandon_at__gt=UtcNow())),
        Phase.ABANDONED: is_overdue & Q(resume_until=None),
        Phase.INTERRUPTED: is_overdue & Q(resume_until__gt=UtcNow()),
        Phase.INDETERMINATE: Q(state=State.INDETERMINATE) | is_too_old,
        Phase.COMPLETED: Q(state=State.COMPLETED, completed_at__isnull=False) & is_kept,
        Phase.HOOK_FAILED: Q(state=State.HOOK_FAILED) & is_kept,
        Phase.DISCARDED: Q(state=State.DISCARDED) & is_kept,
        Phase.EXPIRED: Q(state__in=FINISHED, expires_at__lte=UtcNow()),
    }


# PostgreSQL inserts a receipt in the state in which it will commit. Raw SQL may commit it halfway.
_UNFINISHED_RECEIPT = Q(state=State.COMPLETED, completed_at=None)
_INDEXED_CONDITIONS = _conditions(Q(state=State.RUNNING))
_EXACT_CONDITIONS = _conditions(Q(state=State.RUNNING) | _UNFINISHED_RECEIPT)

# A record's phase as a column. It is never `BLOCKED`, since that depends on other records.
OWN_PHASE = Case(
    *(When(condition, then=Value(phase.value)) for phase, condition in _EXACT_CONDITIONS.items())
)


def has_phase(*phases: Phase) -> Q:
    """A filter by `OWN_PHASE`, for a query that finds its records by something else."""
    return reduce(or_, (_EXACT_CONDITIONS[phase] for phase in phases))


def in_phase(*phases: Phase) -> Q:
    """A filter by `OWN_PHASE` that can use the index on the state.

    No index finds a receipt that was committed halfway on PostgreSQL, so this misses such a one
    until a retry has met it and rewritten its state.
    """
    condition = reduce(or_, (_INDEXED_CONDITIONS[phase] for phase in phases))
    if Phase.INDETERMINATE in phases or len(phases) > 1:
        # A database does not see by itself that the alternatives share these states.
        condition &= Q(state__in=_states_of(phases))
    return condition


def _states_of(phases: tuple[Phase, ...]) -> list[State]:
    states: list[State] = []
    if set(UNFINISHED_PHASES) & set(phases):
        states += UNRESOLVED
    if set(FINISHED_PHASES) & set(phases):
        states += FINISHED
    return states


class Wait(models.TextChoices):
    """What a worker has found that a queued call must wait for."""

    DUPLICATE = "duplicate"
    PERSON = "person"
    RETRY_AFTER = "retry_after"
    # An earlier call with the same value of `serial_by` has not finished.
    TURN = "turn"


class CallPhase(StrEnum):
    # It will not be tried again until a person says so.
    GIVEN_UP = "given_up"
    # An attempt has failed, and another will follow.
    FAILING = "failing"
    # An attempt is under way.
    RUNNING = "running"
    # It is not failing, and a worker may take it now.
    DUE = "due"
    # It is not failing, and waits for its delay or for what `waiting_for` says.
    WAITING = "waiting"


_IS_DUE = Q(due_at__lte=UtcNow())
_IS_PAUSED = Q(due_at__gt=UtcNow(), report_by=None)
_CALL_CONDITIONS = {
    CallPhase.GIVEN_UP: Q(due_at=None),
    CallPhase.FAILING: Q(failing_since__isnull=False) & (_IS_DUE | _IS_PAUSED),
    CallPhase.RUNNING: Q(due_at__gt=UtcNow(), report_by__isnull=False),
    CallPhase.DUE: Q(failing_since=None) & _IS_DUE,
    CallPhase.WAITING: Q(failing_since=None) & _IS_PAUSED,
}
CALL_PHASE = Case(
    *(When(condition, then=Value(phase.value)) for phase, condition in _CALL_CONDITIONS.items())
)


def in_call_phase(*phases: CallPhase) -> Q:
    return reduce(or_, (_CALL_CONDITIONS[phase] for phase in phases))
