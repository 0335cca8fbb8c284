"""Finds a decorator that is in the wrong place. The request and the checks both ask here."""

import inspect
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from django.views import View

from .._http.access import is_projects_own
from .._http.policy import Fault
from .wrappers import MARKS, closure, layers, written_handler

ACCESS_CHECK_INSIDE = Fault(
    "E018",
    "login_required, permission_required or user_passes_test is inside the protection, so a "
    "replay would skip it.",
    "Put it above @idempotent. On a protected class, put it on dispatch, or use "
    "LoginRequiredMixin, PermissionRequiredMixin or UserPassesTestMixin.",
)
NOT_A_HANDLER = Fault(
    "E007",
    "The decorator is on a method that is not called with a request which has passed the view's "
    "checks.",
    "Decorate the view's class, or a handler such as post or create.",
)
RUNS_BEFORE_PROTECTION = Fault(
    "E025",
    "A method that is not idempotent calls one that is, and would run again on a retry.",
    "Put @idempotent on the class, or on the method that handles the request.",
)
NOT_BELOW_NINJA = Fault(
    "E021",
    "It is not protected as a django-ninja operation.",
    "Put @idempotent on the operation's own function, below @api.post or its like, and use "
    "functools.wraps in any decorator between them.",
)


def runs_before_protection(view: Any, names: Sequence[str]) -> bool:
    """Whether a request meets a handler of the project's own before any decorated one."""
    cls = view if isinstance(view, type) else type(view)
    for name in names:
        handler = written_handler(cls, getattr(view, name, None))
        # A decorator without `wraps` has the marks only in its closure.
        inner = closure(getattr(handler, "__func__", handler)).values()
        if any(hasattr(each, MARKS) for each in (handler, *inner)):
            return False
        if is_projects_own(handler):
            return True
    return False


def checks_access_inside(handlers: list[Any], *, is_lone: bool) -> bool:
    is_inside = not is_lone
    for handler in handlers:
        if (
            any(map(_checks_access, layers(handler)))
            if is_inside
            else has_access_check_inside(handler)
        ):
            return True
        is_inside = is_inside or protections(handler) > 0
    return False


def has_access_check_inside(function: Any) -> bool:
    """`wraps` copies marks outwards, so the layers inside the protection have fewer."""
    for layer in layers(function):
        # `method_decorator` stacks a list of decorators only when the method is called.
        if len(decorators := closure(layer).get("decorators", ())) > 1:
            stacked = reduce(lambda inner, wrap: wrap(inner), decorators, lambda request: None)
            if has_access_check_inside(stacked):
                return True
        if _checks_access(layer) and protections(layer) < protections(function):
            return True
    return False


def _checks_access(function: Any) -> bool:
    """Django's decorators leave these for LoginRequiredMiddleware."""
    return hasattr(function, "login_url") and hasattr(function, "redirect_field_name")


def protections(function: Any) -> int:
    return sum(not mark.exempt for mark in getattr(function, MARKS, ()))


def decorated_methods(cls: type) -> Iterator[tuple[str, Any]]:
    """With their names. Overridden ones too, which `super()` reaches."""
    for base in cls.__mro__:
        for name, member in vars(base).items():
            # Statically, or a lazy attribute would be evaluated.
            if inspect.getattr_static(member, MARKS, None) and not isinstance(member, type):
                yield name, member


def is_djangos_own_step(cls: type, name: str) -> bool:
    """Such a method comes before the view's checks, or is not given the request."""
    ancestors = (base for base in cls.__mro__ if base.__module__.startswith("django."))
    return name not in View.http_method_names and any(name in vars(base) for base in ancestors)
