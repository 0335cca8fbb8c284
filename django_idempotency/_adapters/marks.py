"""Finds the policy that a view has for an HTTP method."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.views.generic.edit import ProcessFormView

from .. import _settings
from .._http.policy import Policy
from .drf.views import is_drf_view
from .wrappers import written_handler

MARKS = "_idempotency_marks"
# On an instance of a view: the policy that `protect` gave its route.
ROUTE_POLICY = "_idempotency_route_policy"

_FRAMEWORKS = ("rest_framework.", "adrf.", "django.views.")
# How DRF's generic views, and then adrf's, hand a request on.
_DELEGATES = {
    "post": ("create",),
    "put": ("update",),
    "patch": ("partial_update", "update"),
    "partial_update": ("update",),
    "delete": ("destroy",),
}
_ASYNC_DELEGATES = {
    "post": ("acreate",),
    "put": ("aupdate",),
    "patch": ("partial_aupdate", "aupdate"),
    "partial_aupdate": ("aupdate",),
    "delete": ("adestroy",),
}


@dataclass(frozen=True, eq=False)
class Mark:
    """What one decorator said."""

    policy: Policy | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    exempt: bool = False


class FunctionView:
    """Stands in for the instance that a function view does not have."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__module__ = function.__module__
        self.__name__ = getattr(function, "__name__", type(function).__name__)


def policy_for(view: Any, method: str, marks: Sequence[Mark] | None = None) -> Policy | None:
    """The policy, or None if the method is exempt or ignored.

    `marks` stands in for the look-up, for a method that the view reaches by a way of its own.
    """
    marks = [*_class_marks(view), *(handler_marks(view, method) if marks is None else marks)]
    if marks and marks[-1].exempt:
        return None
    policy = None if marks else getattr(view, ROUTE_POLICY, None)
    for mark in marks:
        policy = mark.policy or policy
        if mark.fields:
            policy = (policy or _settings.policy()).replace(**mark.fields)
    policy = policy or _settings.policy()
    return policy if method in policy.methods else None


def is_under_route_policy(view: Any, method: str) -> bool:
    """Whether it is `protect` that stands before this method's handler, and no decorator."""
    return hasattr(view, ROUTE_POLICY) and not handler_marks(view, method)


def handler_names(view: Any, method: str) -> tuple[str, ...]:
    """The view's methods that a request passes through, outermost first."""
    if not is_drf_view(type(view)):
        puts_by_post = method == "PUT" and getattr(type(view), "put", None) is ProcessFormView.put
        return ("put", "post") if puts_by_post else (method.lower(),)
    name = (getattr(view, "action_map", None) or {}).get(method.lower(), method.lower())
    is_async = iscoroutinefunction(getattr(type(view), name, None))
    return (name, *(_ASYNC_DELEGATES if is_async else _DELEGATES).get(name, ()))


def handler_marks(view: Any, method: str) -> list[Mark]:
    """The marks on those methods and on the ones that they override, weakest first."""
    if isinstance(view, FunctionView):
        return list(getattr(view.function, MARKS, ()))
    marks: list[Mark] = []
    for name in reversed(handler_names(view, method)):
        if marks and is_users_own(getattr(type(view), name, None)):
            # It may never call the exempt method, and would then be unprotected by accident.
            marks = [mark for mark in marks if not mark.exempt]
        for owner in reversed(type(view).__mro__):
            if name in owner.__dict__:
                marks += getattr(written_handler(owner, owner.__dict__[name]), MARKS, ())
    return marks


def is_users_own(handler: Any) -> bool:
    return handler is not None and not str(handler.__module__).startswith(_FRAMEWORKS)


def _class_marks(view: Any) -> list[Mark]:
    marks = []
    # The instance comes last: `as_view()` and `@action` can set the attribute on it.
    for owner in (*reversed(type(view).__mro__), view):
        attributes = owner.__dict__
        if (policy := attributes.get("idempotency_policy")) is not None:
            if not isinstance(policy, Policy):
                raise ImproperlyConfigured(
                    f"{type(view).__name__}.idempotency_policy must be a Policy, not {policy!r}."
                )
            marks.append(Mark(policy))
        if MARKS in attributes:
            marks += attributes[MARKS]
    return marks
