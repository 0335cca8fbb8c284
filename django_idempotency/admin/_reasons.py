"""Why a record is no longer as the operator saw it."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from uuid import UUID

from django.db.models import Q, QuerySet
from django.utils.text import Truncator
from django.utils.translation import gettext as _

from .. import _settings
from .._ids import is_uuid
from .._text import storable
from ..models import Reconciliation
from . import _display
from ._rows import visible

Action = Reconciliation.Action


def who_settled(
    command_id: UUID | str,
    actions: Sequence[str] = (Action.RELEASED, Action.COMPLETED),
    since: datetime | None = None,
) -> str:
    """Who made the latest of these decisions about an operation. Empty if nobody did since then."""
    for decisions in decisions_about([command_id], actions, since):
        latest = decisions.order_by("created_at").last()
        if latest:
            return _as_sentence(latest)
    return ""


def decisions_about(
    command_ids: Iterable[UUID | str] | None, actions: Sequence[str], since: datetime | None
) -> Iterator[QuerySet[Reconciliation]]:
    """Those in each database. Without ids, they may be about anything."""
    wanted = Q(action__in=actions)
    if command_ids is not None:
        wanted &= Q(command_id__in=[each for each in command_ids if is_uuid(str(each))])
    if since:
        wanted &= Q(created_at__gte=since)
    for alias in _settings.databases():
        yield visible(Reconciliation.objects.using(alias)).filter(wanted)


def _as_sentence(entry: Reconciliation) -> str:
    if entry.action == Action.ERASED:
        message = _("%(who)s already erased the response of %(key)s, at %(time)s.")
    else:
        message = _("%(who)s already settled %(key)s (%(action)s), at %(time)s.")
    return message % {
        "who": entry.operator or _("the reconciler"),
        "key": _display.name(entry),
        "action": entry.get_action_display().lower(),
        "time": _display.time(entry),
    }


def gone(object_id: str) -> str:
    message = _("there is no record of %(id)s. Its worker freed the key, or it was purged.")
    return message % {"id": Truncator(storable(object_id)).chars(40)}
