"""Why a record is no longer as the operator saw it."""

from collections.abc import Sequence
from contextlib import suppress
from uuid import UUID

from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from .. import _settings
from .._text import storable
from ..models import Reconciliation
from . import _display, _lists

Action = Reconciliation.Action


def who_settled(
    command_id: object, actions: Sequence[str] = (Action.RELEASED, Action.COMPLETED)
) -> str:
    """The latest of these decisions about an operation, if there is one."""
    with suppress(ValueError):
        for alias in _settings.databases():
            entries = _lists.visible(Reconciliation, alias).filter(command_id=UUID(str(command_id)))
            if entry := entries.filter(action__in=actions).order_by("created_at").last():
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
    return ""


def gone(object_id: str) -> str:
    message = _("there is no record of %(id)s. Its worker freed the key, or it was purged.")
    return message % {"id": Truncator(storable(object_id)).chars(40)}
