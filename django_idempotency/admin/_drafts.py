"""An operator's note is kept until its decision is made, through a stale page or a new login."""

import re

from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.http import HttpRequest

from .._ids import UUID_PATTERN
from ._forms import LONGEST_NOTE

_SESSION_KEY = "django_idempotency.draft"
_MOST_SUBJECTS = 100


def keep(request: HttpRequest) -> None:
    note = request.POST.get("note")
    if note and hasattr(request, "session"):
        about = _subjects_of(request)[:_MOST_SUBJECTS]
        request.session[_SESSION_KEY] = {"note": note[:LONGEST_NOTE], "about": about}


def find(request: HttpRequest) -> str:
    """The note that was written about the same rows, if any."""
    draft = getattr(request, "session", {}).get(_SESSION_KEY)
    if draft and set(draft["about"]) & set(_subjects_of(request)):
        return draft["note"]
    return ""


def forget(request: HttpRequest) -> None:
    getattr(request, "session", {}).pop(_SESSION_KEY, None)


def _subjects_of(request: HttpRequest) -> list[str]:
    """The ids in the address and the form. A decision about a whole list has only its address."""
    ticks = [*request.GET.getlist("id"), *request.POST.getlist("id")]
    ticks += request.POST.getlist(ACTION_CHECKBOX_NAME)
    found = (re.search(UUID_PATTERN, text) for text in [request.path, *ticks])
    return [each[0] for each in found if each] or [request.get_full_path()]
