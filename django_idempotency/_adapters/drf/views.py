"""Recognises DRF's views and requests. Importing them needs the settings, so that waits."""

from typing import Any


def is_drf_view(cls: type) -> bool:
    from rest_framework.views import APIView

    return issubclass(cls, APIView)


def is_anonymous(request: Any) -> bool:
    """A client with a token of its own is authenticated, though it is no user."""
    from rest_framework.exceptions import AuthenticationFailed, PermissionDenied

    try:
        return request.auth is None and not getattr(request.user, "is_authenticated", False)
    except (AuthenticationFailed, PermissionDenied) as refusal:
        # The view put authentication off. If its handler asks, it must fail again: a second try
        # might succeed, and the user's write would then run unprotected.
        request.authenticators = [_Refusing(refusal)]
        for name in ("_authenticator", "_user", "_auth"):
            vars(request).pop(name, None)
        return True


class _Refusing:
    def __init__(self, refusal: Exception) -> None:
        self._refusal = refusal

    def authenticate(self, request: Any) -> None:
        raise self._refusal


def view_and_request(*candidates: object) -> tuple[Any, Any] | None:
    from rest_framework.request import Request

    request: Any = next((each for each in candidates if isinstance(each, Request)), None)
    if request is None or "view" not in request.parser_context:
        return None
    return request.parser_context["view"], request
