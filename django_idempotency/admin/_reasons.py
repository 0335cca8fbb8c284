"""Why a record is no longer as the operator saw it."""

from collections.abc import Sequence
from uuid import UUID

from django.utils.text import Truncator
from django.utils.translation import gettext as _

from .. import _settings
from .._text import storable
from ..models import Reconciliation
from . import _display
from ._rows import visible

Action = Reconciliation.Action


def who_settled(
    command_id: UUID | str, actions: Sequence[str] = (Action.RELEASED, Action.COMPLETED)
) -> str:
    """Who made the latest of these decisions about an operation. Empty if nobody did."""
    try:
        command_id = UUID(str(command_id))
    except ValueError:
        return ""
    for alias in _settings.databases():
        entries = visible(Reconciliation.objects.using(alias))
        decisions = entries.filter(command_id=command_id, action__in=actions)
        latest = decisions.order_by("created_at").last()
        if latest:
            return _as_sentence(latest)
    return ""


def _as_sentence(entry: Reconciliation) -> str:
    if entry.action == Action.ERASED:
        message = _("%(who)s already erased the response of %(key)s, at %(time)s.")
    else:
        message = _("%(who)s already settled %(key)s (%(action)s), at %(time)s.")
    return message % {
        "who": entry.operator or _("the reconciler"),
        "key": entry.key,
        "action": entry.get_action_display().lower(),
        "time": _display.time(entry),
    }


def gone(object_id: str) -> str:
    message = _("there is no record of %(id)s. Its worker freed the key, or it was purged.")
    return message % {"id": Truncator(storable(object_id)).chars(40)}
