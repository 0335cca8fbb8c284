"""What a view's classes and its scope say about its callers, before any request."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.http import HttpRequest

from ... import _settings, scopes
from .views import is_drf_view


def scope_parts(scope: Any) -> Iterator[Any]:
    """The scopes that this one is made of."""
    if scope is scopes._supplied_by_project:
        if _settings.scope_is_set():
            yield from scope_parts(_settings.scope())
    elif scope is scopes._per_visitor:
        yield from scope_parts(_settings.scope())
    elif isinstance(scope, scopes._Combined):
        for part in scope.parts:
            yield from scope_parts(part)
    else:
        yield scope


def is_built_in(scope: Any) -> bool:
    return getattr(scope, "__module__", None) == scopes.__name__


def uses_knox(view: Any) -> bool:
    return any(
        base.__module__ == "knox.auth"
        for authenticator in getattr(view, "authentication_classes", ())
        for base in _bases(authenticator)
    )


def api_key_header() -> str:
    """Where djangorestframework-api-key looks. Its setting is spelled as in `request.META`."""
    name = getattr(settings, "API_KEY_CUSTOM_HEADER", None) or "Authorization"
    return name.removeprefix("HTTP_").replace("_", "-").title()


def never_has_a_user(view: Any) -> bool:
    from rest_framework.permissions import IsAuthenticated

    guards = _guards(view)
    if not guards or IsAuthenticated in guards:
        return False
    return not view.authentication_classes or all(map(_is_api_key, guards))


def may_lack_a_user(view: Any) -> bool:
    """Whether the permissions let in a guest, or someone who has only an API key."""
    if not (guards := _guards(view)):
        return False
    guest, key_holder = (
        min(_admits(guard, has_api_key=has_api_key) for guard in guards)
        for has_api_key in (False, True)
    )
    return guest == _YES or key_holder > guest


def admits_anonymous(view: Any, method: str) -> bool:
    """Whether a write by this method needs no user. `view` is a stand-in, which this changes."""
    from rest_framework.request import Request
    from rest_framework.views import APIView

    if type(view).get_permissions is not APIView.get_permissions:
        request = HttpRequest()
        request.method = method
        view.request, view.args, view.kwargs = Request(request), (), {}
        view.action = view.action_map.get(method.lower())
        # If it needs more of a request than this, the class's list is the best guess.
        with suppress(Exception):
            view.permission_classes = [type(each) for each in view.get_permissions()]
    return not _guards(view) or never_has_a_user(view) or may_lack_a_user(view)


# So that `&` is min, `|` is max and `~` is the negative.
_NO, _UNKNOWN, _YES = -1, 0, 1


def _admits(guard: Any, *, has_api_key: bool) -> int:
    """What a permission says to a write by a caller who is no user."""
    from rest_framework import permissions

    if operator := getattr(guard, "operator_class", None):
        first = _admits(guard.op1_class, has_api_key=has_api_key)
        if operator is permissions.NOT:
            return -first
        second = _admits(guard.op2_class, has_api_key=has_api_key)
        return min(first, second) if operator is permissions.AND else max(first, second)
    if _is_api_key(guard):
        return _YES if has_api_key else _NO
    if guard is permissions.AllowAny:
        return _YES
    for_users = {
        permissions.DjangoModelPermissions,
        permissions.IsAdminUser,
        permissions.IsAuthenticated,
        permissions.IsAuthenticatedOrReadOnly,
    }
    return _NO if for_users.intersection(_bases(guard)) else _UNKNOWN


def _guards(view: Any) -> list[Any]:
    from rest_framework.permissions import AllowAny

    permissions = view.permission_classes if is_drf_view(type(view)) else ()
    return [guard for guard in permissions if guard is not AllowAny]


def _is_api_key(guard: Any) -> bool:
    # djangorestframework-api-key checks its keys in a permission and sets no user.
    return any(base.__name__ == "BaseHasAPIKey" for base in _bases(guard))


def _bases(cls: Any) -> tuple[type, ...]:
    return getattr(cls, "__mro__", ())
