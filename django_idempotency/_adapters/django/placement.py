"""Refuses Django's access decorators inside the protection, where a replay would skip them."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured

from ..._text import dotted_name
from ..marks import MARKS, handler_names
from ..wrappers import layers


class AccessCheckInside(ImproperlyConfigured):
    problem = (
        "login_required, permission_required or user_passes_test is inside the protection, "
        "so a replay would skip it."
    )
    fix = (
        "Put it above @idempotent. On a protected class, put it on dispatch, or use "
        "LoginRequiredMixin, PermissionRequiredMixin or UserPassesTestMixin."
    )

    def __init__(self, handler: Any) -> None:
        super().__init__(f"{dotted_name(handler)}: {self.problem} {self.fix}")


def require_checks_outside(handler: Any) -> None:
    """For one decorated function. `wraps` copies marks outwards, so inner layers have fewer."""
    protections = _protections(handler)
    if any(_checks_access(each) and _protections(each) < protections for each in layers(handler)):
        raise AccessCheckInside(handler)


def require_class_checks_outside(view: Any, method: str) -> None:
    """For a class's handler, and those that it overrides or hands the request to."""
    is_inside = hasattr(type(view), MARKS)
    for name in handler_names(view, method):
        for handler in (vars(owner).get(name) for owner in type(view).__mro__):
            if is_inside and any(map(_checks_access, layers(handler))):
                raise AccessCheckInside(handler)
            is_inside = is_inside or _protections(handler) > 0


def _checks_access(function: Any) -> bool:
    """Django's decorators leave these for LoginRequiredMiddleware."""
    return hasattr(function, "login_url") and hasattr(function, "redirect_field_name")


def _protections(function: Any) -> int:
    return sum(not mark.exempt for mark in getattr(function, MARKS, ()))
