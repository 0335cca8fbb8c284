"""Puts protection between a view class's own checks and its handler."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from inspect import getmembers_static, isfunction, ismethod
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest
from django.views import View

from .._http.atomic_requests import has_taken_over, take_request_blocks, with_request_blocks
from .._http.policy import WRITE_METHODS, Policy
from .drf.views import is_drf_view
from .guard import Guard
from .marks import MARKS, policy_for
from .wrappers import written_handler

_WRITE_HANDLERS = tuple(method.lower() for method in WRITE_METHODS)
_ENTRY_POINTS = {"create", "update", "partial_update", "destroy", *_WRITE_HANDLERS}
_GUARDED = "_idempotency_guarded"


def protect_class(cls: Any) -> None:
    """Give a class, and those derived from it, what `IdempotentMixin` gives.

    In place, since returning a subclass would send `super(TheClass, self)` into a loop.
    """
    as_view, init_subclass = _inherited(cls, "as_view"), _inherited(cls, "__init_subclass__")

    def protected_as_view(view_class: type, /, *args: Any, **initkwargs: Any) -> Any:
        view = as_view(view_class)(*args, **initkwargs)
        # A class may have several protected bases.
        return view if has_taken_over(view) else with_request_blocks(view)

    def guard_subclass(subclass: type, /, **kwargs: Any) -> None:
        init_subclass(subclass)(**kwargs)
        if issubclass(subclass, View):
            _require_listed_first(subclass, cls)
            _guard_dispatch(subclass)

    cls.as_view, cls.__init_subclass__ = classmethod(protected_as_view), classmethod(guard_subclass)
    if not hasattr(cls, "idempotency_policy"):
        cls.idempotency_policy = None  # `as_view()` takes only keywords that the class has.
    setattr(cls, MARKS, ())
    if issubclass(cls, View):
        _guard_dispatch(cls)


def is_protected_class(cls: type) -> bool:
    return hasattr(cls, MARKS)


def _inherited(cls: Any, name: str) -> Callable[[Any], Any]:
    """Binds to a subclass or an instance the method that `cls` has before we replace it."""
    own = cls.__dict__.get(name)

    def bind(target: Any) -> Any:
        if own is None:
            return getattr(super(cls, target), name)
        return own.__get__(None, target) if isinstance(target, type) else own.__get__(target)

    return bind


def _require_awaited(cls: Any) -> None:
    """DRF's own dispatch would drop an async handler's coroutine without running it."""
    if not is_drf_view(cls) or hasattr(cls, "async_dispatch") or iscoroutinefunction(cls.dispatch):
        return
    for name, member in getmembers_static(cls):
        is_entry_point = name in _ENTRY_POINTS or (callable(member) and hasattr(member, "mapping"))
        if is_entry_point and iscoroutinefunction(written_handler(cls, member)):
            raise ImproperlyConfigured(
                f"{cls.__name__}.{name} is async, and DRF does not await its handlers. "
                "Write it with def, or use one of adrf's views."
            )


def _require_listed_first(cls: type, protected: type) -> None:
    for base in cls.__mro__[: cls.__mro__.index(protected)]:
        if base is View or base.__module__ in ("rest_framework.views", "rest_framework.viewsets"):
            raise ImproperlyConfigured(
                f"{cls.__name__} lists {protected.__name__} after its view class. List it first."
            )


def _guard_dispatch(cls: Any) -> None:
    """Wrap the class's own `dispatch`, so that no override or base class can go around us."""
    _require_awaited(cls)
    inherited = _inherited(cls, "dispatch")

    @wraps(cls.dispatch)
    def dispatch(view: Any, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        begin_dispatch(view, request)
        return inherited(view)(request, *args, **kwargs)

    if iscoroutinefunction(cls.dispatch):
        markcoroutinefunction(dispatch)  # Decorators on `dispatch` go by this.
    cls.dispatch = dispatch


def begin_dispatch(view: Any, request: HttpRequest) -> None:
    if not Guard.has_begun(view):
        Guard.of(view, request).blocks = take_request_blocks(
            request, partial(policy_for, view, str(request.method))
        )
        if request.method not in ("GET", "HEAD", "OPTIONS"):
            _wrap_handlers(view)


def _wrap_handlers(view: Any) -> None:
    for name in _WRITE_HANDLERS:
        if handler := getattr(view, name, None):
            setattr(view, name, _guarded(view, handler))
    if is_drf_view(type(view)) and not iscoroutinefunction(view.initial):
        view.initial = partial(_initial, view, view.initial)


def _initial(view: Any, inherited: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """DRF looks up the handler next. By now the view may have put another method in its place."""
    result = inherited(*args, **kwargs)
    for name in _WRITE_HANDLERS:
        if _is_unguarded_method(handler := vars(view).get(name)) and not _set_ours_aside(view):
            setattr(view, name, _guarded(view, handler))
    return result


def _set_ours_aside(view: Any) -> bool:
    """A view keeps the handler under another name so that the method in its place can call it."""
    others = (each for name, each in vars(view).items() if name not in _WRITE_HANDLERS)
    return any(isfunction(each) and hasattr(each, _GUARDED) for each in others)


def _is_unguarded_method(handler: Any) -> bool:
    """Not a wrapper around ours: it may check access, which a replay must not skip."""
    if handler is None or hasattr(handler, _GUARDED) or hasattr(handler, MARKS):
        return False
    if isinstance(handler, partial):
        given = (*handler.args, *handler.keywords.values())
        holds_ours = any(hasattr(each, _GUARDED) for each in given)
        return not holds_ours and _is_unguarded_method(handler.func)
    return ismethod(handler) or _is_unguarded_method(getattr(handler, "__wrapped__", None))


def _guarded(view: Any, handler: Any) -> Callable[..., Any]:
    def protected(request: Any, *args: Any, **kwargs: Any) -> Any:
        guard = Guard.of(view, request)
        return guard.call(request, partial(handler, request, *args, **kwargs))

    async def async_protected(request: Any, *args: Any, **kwargs: Any) -> Any:
        guard = Guard.of(view, request)
        return await guard.acall(request, partial(handler, request, *args, **kwargs))

    guarded = wraps(handler)(async_protected if iscoroutinefunction(handler) else protected)
    setattr(guarded, _GUARDED, True)
    return guarded


class IdempotentMixin:
    # Protects every write action of a view. List it before the view class.
    # Not a docstring, which schema generators would publish as the view's description.

    idempotency_policy: Policy | None = None


protect_class(IdempotentMixin)
