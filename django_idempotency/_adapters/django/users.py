from typing import Any

from django.http import HttpRequest

from ..._http.threads import run_handler


def load_user(request: Any) -> None:
    """Scopes read `request.user`, but an async view's middleware may have given only `auser`."""
    if not isinstance(request, HttpRequest) or not hasattr(request, "auser"):
        return
    if not getattr(getattr(request, "user", None), "is_authenticated", False):
        user = run_handler(request.auser)
        if getattr(user, "is_authenticated", False):
            request.user = user
