"""Django answers a form from an ended session with its login page, and forgets the form."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib import admin, messages
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils.encoding import escape_uri_path
from django.utils.translation import gettext as _

_MARK = "session_ended"


def telling_of_lost_forms(site: admin.AdminSite, view: Callable[..., Any]) -> Callable[..., Any]:
    """Leave a mark in the address that the login returns to, and explain it there."""

    @wraps(view)
    def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        path, query = escape_uri_path(request.path), request.GET.copy()
        logged_in = site.has_permission(request)
        if request.method == "POST" and not logged_in:
            query[_MARK] = "1"
            login_url = reverse("admin:login", current_app=site.name)
            return redirect_to_login(f"{path}?{query.urlencode()}", login_url)
        if logged_in and query.pop(_MARK, False):
            message = _("Your session had ended, so nothing was changed. Please do it again.")
            messages.error(request, message)
            return HttpResponseRedirect(f"{path}?{query.urlencode()}")
        return view(request, *args, **kwargs)

    return wrapper
