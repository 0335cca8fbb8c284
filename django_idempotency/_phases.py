"""What a record stores of its state, and what the clock makes of that."""

from django.db import models
from django.db.models import Q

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
    """What is stored. "Abandoned", "interrupted" and "expired" are these plus the clock."""

    RUNNING = "running"
    INDETERMINATE = "indeterminate"
    COMPLETED = "completed"
    # A completed receipt, one of whose on_commit hooks then raised.
    HOOK_FAILED = "hook_failed"


UNRESOLVED = (State.RUNNING, State.INDETERMINATE)
FINISHED = (State.COMPLETED, State.HOOK_FAILED)

_OVERDUE = Q(state=State.RUNNING, abandon_at__lte=UtcNow())
ABANDONED = _OVERDUE & Q(resume_until=None)
FAILED = Q(state=State.INDETERMINATE) | _OVERDUE & Q(resume_until__lte=UtcNow())
INTERRUPTED = _OVERDUE & Q(resume_until__gt=UtcNow())
# No attempt is known to be running it, and it has no result.
STOPPED = Q(Q(state=State.INDETERMINATE) | _OVERDUE, state__in=UNRESOLVED)
EXPIRED = Q(state__in=FINISHED, expires_at__lte=UtcNow())
