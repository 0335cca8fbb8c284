"""What became of an attempt that an operator can no longer act on."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from django.contrib import messages
from django.utils.text import Truncator
from django.utils.translation import gettext as _

from .. import _settings
from .._http import keys
from .._text import storable
from ..models import FINISHED, Reconciliation, Record, UtcNow
from . import _attempts, _display, _steps

Action = Reconciliation.Action
SETTLING = (Action.RELEASED, Action.COMPLETED)
_DOUBLE_CLICK = timedelta(minutes=1)


def just_done(request: Any, attempt: str, action: str, note: str) -> Any:
    """The entry that this very form wrote a moment ago, if it was sent twice."""
    own = {"action": action, "operator": request.user.get_username(), "note": storable(note)}
    recent = _rows(Reconciliation, attempt, created_at__gte=UtcNow() - _DOUBLE_CLICK, **own)
    return next(filter(_still_stands, recent), None)


def say(
    request: Any, attempt: str, *, actions: Sequence[str] = SETTLING, alone: bool = True
) -> None:
    """`alone` is false where the action goes ahead for other rows."""
    message = _("Nothing was changed: %(reason)s") if alone else _("Left out: %(reason)s")
    messages.warning(request, message % {"reason": _reason(attempt, actions)})


def _reason(attempt: str, actions: Sequence[str]) -> str:
    if entry := next(
        filter(_still_stands, _rows(Reconciliation, attempt, action__in=actions)), None
    ):
        if entry.action == Action.ERASED:
            message = _("%(who)s already erased the response of %(key)s, at %(time)s.")
        else:
            message = _("%(who)s already settled %(key)s (%(action)s), at %(time)s.")
        return message % {
            "who": entry.operator or _("the reconciler"),
            "key": entry.key,
            "action": entry.get_action_display().lower(),
            "time": _display.time(entry.created_at),
        }
    if (record := next(_rows(Record, attempt), None)) is None:
        message = _("there is no record of %(id)s. Its worker freed the key, or it was purged.")
        return message % {"id": Truncator(storable(attempt)).chars(40)}
    if Action.ERASED in actions:
        message = _("%(key)s has no response to erase.")
    elif record.state in FINISHED and record.response_status:
        message = _("the worker of %(key)s finished by itself, with status %(status)s.")
    elif record.state in FINISHED:
        message = _("the worker of %(key)s finished by itself.")
    elif _display.condition(record) == "running":
        message = _("%(key)s is still running.")
    elif step := _steps.in_the_way(record):
        message = _("the step “%(step)s” of %(key)s has to end or be settled first.")
        return message % {"step": step.step_name, "key": record.key}
    elif not _display.can_be_settled(record):
        message = _("%(key)s is a step that the next retry of its operation will resume.")
    else:
        message = _("%(key)s has changed since you saw it. Look at it again.")
    return message % {"key": record.key, "status": record.response_status}


def _still_stands(entry: Any) -> bool:
    """A released resumable operation keeps its command id, and may have been tried again since."""
    record = Record.objects.using(entry._state.db).filter(command_id=entry.command_id)
    tried_since = record.filter(abandon_at__gt=entry.created_at)
    return entry.action != Action.RELEASED or not tried_since.exists()


def _rows(model: Any, attempt: str, **conditions: Any) -> Iterator[Any]:
    command_id = _attempts.command_id_in(attempt)
    for alias in _settings.databases() if keys.fits(command_id, keys.ANY_UUID) else ():
        rows = model.objects.using(alias).filter(command_id=command_id, **conditions)
        yield from _display.for_display(rows).order_by("-created_at")[:1]
