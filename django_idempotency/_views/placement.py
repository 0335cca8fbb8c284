"""Finds a decorator that is in the wrong place. The request and the checks both ask here."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from django.views import View

from .._http.access import is_projects_own
from .._http.policy import Fault
from .wrappers import MARKS, closure, layers, method_decorators, written_handler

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


def runs_before_protection(view: View | type[View], names: Sequence[str]) -> bool:
    """Whether a request meets a handler of the project's own before any decorated one."""
    cls = view if isinstance(view, type) else type(view)
    for name in names:
        handler = written_handler(cls, getattr(view, name, None))
        # A decorator without `wraps` does not copy the marks, so look in its closure too.
        inner = closure(getattr(handler, "__func__", handler)).values()
        if any(hasattr(each, MARKS) for each in (handler, *inner)):
            return False
        if is_projects_own(handler):
            return True
    return False


def checks_access_inside(handlers: Iterable[object], *, handler_claims_key: bool) -> bool:
    """Whether a replay would skip an access check on one of these methods, outermost first."""
    is_key_claimed = not handler_claims_key
    for handler in handlers:
        if is_key_claimed:
            if any(_checks_access(layer) for layer in layers(handler)):
                return True
        elif has_access_check_inside(handler):
            return True
        if protections(handler) > 0:
            is_key_claimed = True
    return False


def has_access_check_inside(function: object) -> bool:
    """Whether `login_required` or its like is below `@idempotent` on this function."""
    for layer in layers(function):
        decorators = method_decorators(layer)
        if len(decorators) > 1 and has_access_check_inside(_stacked(decorators)):
            return True
        # `wraps` copies marks outwards, so a layer inside the protection has fewer of them.
        if _checks_access(layer) and protections(layer) < protections(function):
            return True
    return False


def _stacked(decorators: Iterable[Any]) -> object:
    """The decorators around an empty view, as `method_decorator` will stack them for a call."""

    def view(request: object) -> None:
        pass

    for decorator in decorators:
        view = decorator(view)
    return view


def _checks_access(function: object) -> bool:
    """Django's access decorators set these attributes for LoginRequiredMiddleware."""
    return hasattr(function, "login_url") and hasattr(function, "redirect_field_name")


def protections(function: object) -> int:
    """How many times `@idempotent` was applied to this function, or to those that it wraps."""
    marks = getattr(function, MARKS, ())
    return len([mark for mark in marks if not mark.exempt])


def decorated_methods(cls: type) -> Iterator[tuple[str, Any]]:
    """Each decorated method with its name. Overridden ones count, since `super()` reaches them."""
    for base in cls.__mro__:
        for name, member in vars(base).items():
            # A plain `getattr` would evaluate a lazy object.
            if inspect.getattr_static(member, MARKS, None) and not isinstance(member, type):
                yield name, member


def is_djangos_own_step(cls: type, name: str) -> bool:
    """Whether this is a method of Django's that is no handler, such as `dispatch` or `form_valid`.

    Such a method runs before the view's checks, or is not given the request.
    """
    ancestors = (base for base in cls.__mro__ if base.__module__.startswith("django."))
    return name not in View.http_method_names and any(name in vars(base) for base in ancestors)
