"""The template tag that shows the counts of unfinished work on an admin site."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from django import template
from django.contrib.admin.sites import all_sites
from django.db import DatabaseError
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import pgettext_lazy

from .. import _settings
from .._backlog import count_visible
from ..models import QueuedCall, Reconciliation, Reservation

# Django imports every tag library, also in a project that has not installed the admin.
if TYPE_CHECKING:
    from ..admin._base import ConsoleAdmin
    from ..admin._display import Context, Text
    from ..admin._rows import Row

register = template.Library()


class _Link(NamedTuple):
    """The list that shows a count's rows, and the choice in its state filter."""

    model: type[Row]
    state: str
    label: Text


# By the names of the counts of `idempotency_status`.
_LINKS = {
    "indeterminate": _Link(Reservation, "indeterminate", pgettext_lazy("count", "Indeterminate")),
    "abandoned": _Link(Reservation, "abandoned", pgettext_lazy("count", "Abandoned")),
    "interrupted": _Link(Reservation, "interrupted", pgettext_lazy("count", "Interrupted")),
    "running": _Link(Reservation, "running", pgettext_lazy("count", "Running")),
    "late_results": _Link(Reconciliation, "attention", pgettext_lazy("count", "Late results")),
    "overdue_calls": _Link(QueuedCall, "due", pgettext_lazy("count", "Calls due")),
    "slow_calls": _Link(QueuedCall, "running", pgettext_lazy("count", "Calls running too long")),
    "held_calls": _Link(QueuedCall, "waiting", pgettext_lazy("count", "Lines of held calls")),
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
        backlog = count_visible(alias)
    except DatabaseError:
        # One shard that is down must not take the admin's front page with it.
        return {"database": alias}
    counts = []
    for name, link in _LINKS.items():
        if link.model in admins:
            url = admins[link.model].list_url(None, alias, state=link.state)
            counts.append((link.label, backlog.counts[name], link.state, url))
    context: Context = {"database": alias, "counts": counts}
    if backlog.longest_wait:
        context["since"] = timezone.now() - backlog.longest_wait
    return context
