from contextlib import suppress
from typing import Any

from django import template
from django.contrib.admin.sites import all_sites
from django.db import DatabaseError
from django.utils import timezone
from django.utils.translation import pgettext_lazy

from .. import _settings
from .._backlog import _backlog
from ..models import QueuedCall, Reconciliation, Reservation

register = template.Library()

# The counts of `idempotency_status`, each with the list and the state that show its rows.
_COUNTS = {
    "indeterminate": (Reservation, "indeterminate", pgettext_lazy("count", "Indeterminate")),
    "abandoned": (Reservation, "abandoned", pgettext_lazy("count", "Abandoned")),
    "interrupted": (Reservation, "interrupted", pgettext_lazy("count", "Interrupted")),
    "running": (Reservation, "running", pgettext_lazy("count", "Running")),
    "late_results": (Reconciliation, "attention", pgettext_lazy("count", "Late results")),
    "overdue_calls": (QueuedCall, "due", pgettext_lazy("count", "Calls due")),
    "failing_calls": (QueuedCall, "failing", pgettext_lazy("count", "Calls failing")),
    "given_up_calls": (QueuedCall, "given_up", pgettext_lazy("count", "Calls given up")),
}


@register.inclusion_tag("django_idempotency/backlog.html", takes_context=True)
def idempotency_backlog(context: Any) -> dict[str, Any]:
    """What may be stuck, on a page of an admin site, for those who may see it."""
    request, consoles = context.request, {}
    for site in all_sites:
        if site.name == request.current_app and site.is_registered(Reservation):
            console: Any = site.get_model_admin(Reservation)
            if hasattr(console, "visible_admins"):
                consoles = {each.model: each for each in console.visible_admins(request)}
    shown = {name: count for name, count in _COUNTS.items() if count[0] in consoles}
    backlogs: list[dict[str, Any]] = []
    for alias in _settings.databases() if shown else ():
        backlogs.append({"database": alias})
        # One shard that is down must not take the admin's front page with it.
        with suppress(DatabaseError):
            found = _backlog([alias])
            backlogs[-1]["since"] = found.oldest and timezone.now() - found.oldest
            backlogs[-1]["counts"] = [
                (
                    label,
                    getattr(found, name),
                    state,
                    consoles[model].list_url(None, alias, state=state),
                )
                for name, (model, state, label) in shown.items()
            ]
    return {"backlogs": backlogs}
