from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, Unpack, overload

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.views import View

from .._http.atomic_requests import take_over_atomic_requests, with_request_blocks
from .._http.policy import Policy, PolicyFields
from .classes import is_protected_class, protect_class
from .frameworks import view_and_request
from .guard import acall_guarded, guarding
from .marks import MARKS, Mark
from .ninja.hooks import offer_to_ninja, require_below_ninja
from .wrappers import is_function_view

_Target = TypeVar("_Target", bound=Callable[..., Any])


@overload
def idempotent(
    policy: Policy | None = None, /, **fields: Unpack[PolicyFields]
) -> Callable[[_Target], _Target]: ...
@overload
def idempotent(target: _Target, /) -> _Target: ...
def idempotent(policy: Any = None, /, **fields: Any) -> Any:
    """Protect a view: a class, one of its handlers, or a function.

    Keywords override the fields of `policy`, or else those of the enclosing policy.
    """
    if callable(policy):
        return idempotent(**fields)(policy)
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(f"idempotent() takes a Policy, not {policy!r}.")
    derived = (policy or Policy()).replace(**fields)  # A bad keyword fails here, at import.
    return partial(_apply, Mark(derived) if policy else Mark(fields=fields))


def idempotency_exempt(target: _Target, /) -> _Target:
    """Ignore keys for this handler or view."""
    return _apply(Mark(exempt=True), target)


def _apply(mark: Mark, target: Any) -> Any:
    if isinstance(target, type):
        return _mark_class(mark, target)
    if mark.exempt and hasattr(target, "_ninja_operation") and not hasattr(target, MARKS):
        setattr(target, MARKS, (mark,))  # Ninja has kept this very function.
        return target
    require_below_ninja(target)
    if hasattr(target, "cls") or hasattr(target, "view_class"):
        return _mark_view_function(mark, target)
    return _mark_handler(mark, target)


def _mark_class(mark: Mark, cls: type) -> type:
    if not issubclass(cls, View):
        raise ImproperlyConfigured(
            f"{cls.__name__} is not a view, so it cannot be made idempotent. "
            "Derive it from View or APIView."
        )
    if not is_protected_class(cls):
        protect_class(cls)
    setattr(cls, MARKS, (*cls.__dict__.get(MARKS, ()), mark))
    return cls


def _mark_view_function(mark: Mark, view: Any) -> Any:
    cls = getattr(view, "cls", None) or view.view_class
    if not is_function_view(cls):
        raise ImproperlyConfigured(
            f"The result of {cls.__name__}.as_view() cannot be made idempotent. Decorate the class."
        )
    already_protected = is_protected_class(cls)
    _mark_class(mark, cls)
    return view if already_protected else with_request_blocks(view)


def _mark_handler(mark: Mark, handler: Callable[..., Any]) -> Callable[..., Any]:
    marks = (*getattr(handler, MARKS, ()), mark)

    def sync_handler(*args: Any, **kwargs: Any) -> Any:
        view, request = view_and_request(protected, *args[:2], kwargs.get("request"))
        with guarding(view, request) as guard:
            return guard.call(request, partial(handler, *args, **kwargs), marks)

    async def async_handler(*args: Any, **kwargs: Any) -> Any:
        view, request = view_and_request(protected, *args[:2], kwargs.get("request"))
        return await acall_guarded(view, request, partial(handler, *args, **kwargs), marks)

    protected = wraps(handler)(async_handler if iscoroutinefunction(handler) else sync_handler)
    take_over_atomic_requests(protected)  # Django reads this only from a function that it routes.
    setattr(protected, MARKS, marks)
    offer_to_ninja(protected)
    return protected
