"""Puts protection between a DRF view's own checks and its handler."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from inspect import getmembers_static
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest
from django.views import View

from .._http.atomic_requests import take_request_blocks, with_request_blocks
from .._http.policy import WRITE_METHODS, Policy
from .guard import Guard
from .marks import policy_for
from .wrappers import written_handler

_WRITE_HANDLERS = tuple(method.lower() for method in WRITE_METHODS)
_ENTRY_POINTS = {"dispatch", "create", "update", "partial_update", "destroy", *_WRITE_HANDLERS}


class IdempotentMixin:
    # Protects every write action of a DRF view. List it before the view class.
    # Not a docstring, which schema generators would publish as the view's description.

    idempotency_policy: Policy | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls, View):
            guard_class(cls)

    @classmethod
    def as_view(cls, *args: Any, **initkwargs: Any) -> Any:
        return with_request_blocks(super().as_view(*args, **initkwargs))  # type: ignore[misc]


def require_drf_view(cls: type) -> None:
    from rest_framework.views import APIView

    if not issubclass(cls, APIView):
        raise ImproperlyConfigured(
            f"{cls.__name__} is not a DRF view, so it cannot be made idempotent. "
            "Derive it from APIView."
        )


def require_sync(name: str, handler: object) -> None:
    if iscoroutinefunction(handler):
        raise ImproperlyConfigured(
            f"{name} is async, and Django has no transactions in async code. "
            "Write it with def; it then runs under ASGI too."
        )


def guard_class(cls: Any) -> None:
    """Wrap the class's own `dispatch`, so that no override or base class can go around us."""
    require_drf_view(cls)
    for base in cls.__mro__[: cls.__mro__.index(IdempotentMixin)]:
        if base.__module__ in ("rest_framework.views", "rest_framework.viewsets"):
            raise ImproperlyConfigured(
                f"{cls.__name__} lists IdempotentMixin after its view class. List it first."
            )
    for name, member in getmembers_static(cls):
        if name in _ENTRY_POINTS or (callable(member) and hasattr(member, "mapping")):
            require_sync(f"{cls.__name__}.{name}", written_handler(cls, member))
    if hasattr(cls, "get_extra_actions") and cls.view_is_async:
        raise ImproperlyConfigured(
            f"{cls.__name__} is async, and Django has no transactions in async code. "
            "Derive it from one of DRF's own viewsets, and write its actions with def."
        )
    own_dispatch = cls.__dict__.get("dispatch")

    @wraps(cls.dispatch)
    def dispatch(view: Any, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if not Guard.has_begun(view):
            Guard.of(view, request).blocks = take_request_blocks(
                request, partial(policy_for, view, str(request.method))
            )
            if request.method not in ("GET", "HEAD", "OPTIONS"):
                _wrap_handlers(view)
        if own_dispatch:
            return own_dispatch(view, request, *args, **kwargs)
        return super(cls, view).dispatch(request, *args, **kwargs)

    cls.dispatch = dispatch


def _wrap_handlers(view: Any) -> None:
    def wrap(handler: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(handler)
        def protected(request: Any, *args: Any, **kwargs: Any) -> Any:
            visit = Guard.of(view, request)
            return visit.call(request, partial(handler, request, *args, **kwargs))

        return protected

    for name in _WRITE_HANDLERS:
        if handler := getattr(view, name, None):
            setattr(view, name, wrap(handler))
