from typing import Any

from django import template
from django.contrib.admin.sites import all_sites

from ..models import Reservation

register = template.Library()


@register.inclusion_tag("django_idempotency/backlog.html", takes_context=True)
def idempotency_backlog(context: Any) -> dict[str, Any]:
    """How many reservations wait, on a page of an admin site, for those who may see them."""
    request = context.request
    for site in all_sites:
        if site.name == request.current_app and site.is_registered(Reservation):
            console: Any = site.get_model_admin(Reservation)
            if hasattr(console, "backlogs") and console.has_view_permission(request):
                return {"backlogs": console.backlogs()}
    return {}
