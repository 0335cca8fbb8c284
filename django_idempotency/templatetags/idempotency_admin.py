"""The template tag that shows the counts of unfinished work on an admin site."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from django import template
from django.contrib.admin.sites import all_sites
from django.db import DatabaseError
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import pgettext_lazy

from .. import _settings
from .._backlog import count_visible
from .._calls import lanes
from .._clock import UtcNow
from .._engine import tenants
from .._phases import CallPhase, in_call_phase
from ..models import QueuedCall, Reconciliation, Reservation

# Django imports every tag library, also in a project that has not installed the admin.
if TYPE_CHECKING:
    from ..admin._base import ConsoleAdmin
    from ..admin._display import Context, Text
    from ..admin._rows import Row

register = template.Library()

# Of each function. The page must open as quickly with a million.
_MOST_CALLS = 1000
_OVERDUE = timedelta(minutes=3)


class _Link(NamedTuple):
    """The list that shows a count's rows, and the choice in its state filter."""

    model: type[Row]
    state: str
    label: Text
    is_always_shown: bool = True


# By the names of the counts of `idempotency_status`.
_LINKS = {
    "indeterminate": _Link(Reservation, "indeterminate", pgettext_lazy("count", "Indeterminate")),
    "abandoned": _Link(Reservation, "abandoned", pgettext_lazy("count", "Abandoned")),
    "interrupted": _Link(Reservation, "interrupted", pgettext_lazy("count", "Interrupted")),
    "running": _Link(Reservation, "running", pgettext_lazy("count", "Running")),
    "late_results": _Link(Reconciliation, "attention", pgettext_lazy("count", "Late results")),
    "overdue_calls": _Link(QueuedCall, "due", pgettext_lazy("count", "Calls due")),
    "slow_calls": _Link(
        QueuedCall, "running", pgettext_lazy("count", "Calls running too long"), False
    ),
    "held_calls": _Link(
        QueuedCall, "waiting", pgettext_lazy("count", "Lines of held calls"), False
    ),
    "failing_calls": _Link(QueuedCall, "failing", pgettext_lazy("count", "Calls failing")),
    "given_up_calls": _Link(QueuedCall, "given_up", pgettext_lazy("count", "Calls given up")),
}


@register.inclusion_tag("django_idempotency/backlog.html", takes_context=True)
def idempotency_backlog(context: template.RequestContext) -> Context:
    """Render the counts of unfinished work, each linked to its list. Use it on an admin page.

    An operator sees only the counts of the lists that they may view. Nothing is rendered unless
    `ReservationAdmin` is registered on the page's site. A database that does not answer gets a
    notice in place of its counts, and raises nothing.

    Args:
        context: The template's context, which Django passes. It must have the request.

    Returns:
        The context of `backlog.html`, with one backlog for each database.
    """
    admins = _visible_admins(context.request)
    if not any(link.model in admins for link in _LINKS.values()):
        return {"backlogs": []}
    return {"backlogs": [_backlog_of(alias, admins) for alias in _settings.databases()]}


def _visible_admins(request: HttpRequest) -> dict[type[Row], ConsoleAdmin[Row]]:
    """The console's admins on the request's site that its user may view, by model."""
    admins = {}
    for site in all_sites:
        if site.name != request.current_app or not site.is_registered(Reservation):
            continue
        reservation_admin = site.get_model_admin(Reservation)
        # A project may have registered an admin of its own for the model.
        if hasattr(reservation_admin, "visible_admins"):
            admins = {admin.model: admin for admin in reservation_admin.visible_admins(request)}
    return admins


def _backlog_of(alias: str, admins: dict[type[Row], ConsoleAdmin[Row]]) -> Context:
    try:
        backlog = count_visible(alias, _MOST_CALLS)
        warning = _warning_about_workers(alias) if QueuedCall in admins else None
    except DatabaseError:
        # One shard that is down must not take the admin's front page with it.
        return {"database": alias}
    counts = []
    for name, link in _LINKS.items():
        tally = backlog.tallies[name]
        if link.model in admins and (tally.count or link.is_always_shown):
            url = admins[link.model].list_url(None, alias, state=link.state)
            since = timezone.now() - tally.longest_wait if tally.longest_wait else None
            counts.append({"link": link, "tally": tally, "url": url, "since": since})
    return {"database": alias, "counts": counts, "warning": warning}


def _warning_about_workers(alias: str) -> Context | None:
    """If a call has been due for some minutes, whether or not it has failed before."""
    calls = lanes.calls_in(alias).filter(tenants.seen_from_here(alias))
    overdue = calls.filter(due_at__lte=UtcNow() - _OVERDUE).order_by("due_at")
    times = [
        overdue.filter(name=lane.name, queue=lane.queue).values_list("due_at", flat=True).first()
        for lane in lanes.due_lanes(alias, "")
    ]
    earliest = min(filter(None, times), default=None)
    if earliest is None:
        return None
    return {"since": earliest, "is_busy": calls.filter(in_call_phase(CallPhase.RUNNING)).exists()}
