"""`idempotent`, `idempotency_exempt` and the mixin. Each leaves a mark for a view's table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from inspect import iscoroutine, unwrap
from types import MethodType
from typing import Any, TypeVar, Unpack, overload

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest
from django.views import View

from .._http.atomic_requests import take_over
from .._http.policy import Entry, Mark, Policy, PolicyFields
from .._text import dotted_name
from . import classes, placement, tables
from .copies import Copier
from .tables import TABLE
from .wrappers import MARKS, is_function_view, layers

_Target = TypeVar("_Target", bound=Callable[..., Any])
# One object, since `method_decorator` applies the decorator anew for each call.
_PLAIN, _EXEMPT = Mark(), Mark(exempt=True)
# What ninja, and then django-ninja-extra's versions, leave on a function that they have routed.
_LEFT_BY_NINJA = ("_ninja_operation", "__route_function__", "OPERATION_ENDPOINT_KEY")
_NINJAS_CALLBACKS = "_ninja_contribute_to_operation"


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
    if policy is None and fields.get("mode") == "resumable":
        fields.setdefault("required", True)  # The mode needs it, whichever policy is inherited.
    derived = (policy or Policy()).replace(**fields)  # A bad keyword fails here, at import.
    return partial(_apply, Mark(derived) if policy else Mark(fields=fields) if fields else _PLAIN)


def idempotency_exempt(target: _Target, /) -> _Target:
    """Ignore keys for this handler or view."""
    return _apply(_EXEMPT, target)


def _apply(mark: Mark, target: Any) -> Any:
    if isinstance(target, type):
        return _mark_class(mark, target)
    if hasattr(target, "cls") or hasattr(target, "view_class"):
        return _mark_api_view(mark, target)
    # Ninja keeps the function that it was given, and authenticates inside an operation's `run`.
    owners = (type(getattr(layer, "__self__", None)) for layer in layers(target))
    is_registered = any(hasattr(target, name) for name in _LEFT_BY_NINJA)
    if is_registered or "ninja.operation" in [owner.__module__ for owner in owners]:
        if not mark.exempt or hasattr(target, MARKS):
            raise placement.NOT_BELOW_NINJA.as_exception(dotted_name(target))
        vars(target).update({MARKS: (mark,), TABLE: tables.function_table(target, [mark])})
        return target
    return Decorated(target, mark)


def _mark_class(mark: Mark, cls: Any) -> type:
    if not issubclass(cls, View):
        raise ImproperlyConfigured(
            f"{cls.__name__} is not a view, so it cannot be made idempotent. "
            "Derive it from View or APIView."
        )
    classes.require_awaited(cls)
    classes.protect_class(cls)
    setattr(cls, MARKS, (*vars(cls).get(MARKS, ()), mark))
    return cls


def _mark_api_view(mark: Mark, view: Any) -> Any:
    cls = getattr(view, "cls", None) or view.view_class
    marks = (*getattr(view, MARKS, ()), mark)
    copier = Copier(partial(tables.class_table, marks=marks))
    if not is_function_view(cls) or (made := copier.copy(view)) is view:
        raise ImproperlyConfigured(
            f"The result of {cls.__name__}.as_view() cannot be made idempotent. Decorate the class."
        )
    setattr(made, MARKS, marks)
    return classes.describe(classes.with_table(made, copier.tables[0]), copier.tables[0])


class IdempotentMixin:
    # Protects every write action of a view. List it before the view class.
    # Not a docstring, which schema generators would publish as the view's description.

    idempotency_policy: Policy | None = None
    _idempotency_marks = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls, View):
            classes.require_listed_first(cls, IdempotentMixin)
            classes.require_awaited(cls)


classes.protect_class(IdempotentMixin)


class Decorated:
    """A decorated function. It is an object so that it can learn which class it is a method of."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], mark: Mark) -> None:
        update_wrapper(self, function)
        marks = (*getattr(function, MARKS, ()), mark)
        setattr(self, MARKS, marks)
        setattr(self, TABLE, tables.function_table(self, marks))
        # Only ninja calls these. Ours is first, so that `decorate_view` stays outside.
        others = [each for each in getattr(self, _NINJAS_CALLBACKS, ()) if each is not _to_ninja]
        setattr(self, _NINJAS_CALLBACKS, [_to_ninja, *others])
        if iscoroutinefunction(function):
            markcoroutinefunction(self)
            take_over(self)  # Django reads this only from a function that it routes.

    def __set_name__(self, owner: type, name: str) -> None:
        if not getattr(self, MARKS)[-1].exempt:
            classes.protect_class(owner)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        # Ninja evaluates annotations in `__globals__`, and `inspect` knows a coroutine by the rest.
        if name in ("__globals__", "__code__", "__defaults__", "__kwdefaults__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        handler = partial(self.__wrapped__, *args, **kwargs)
        exchange = self._exchange(*args[:2], kwargs.get("request"))
        if iscoroutinefunction(self):
            return exchange.arun(handler) if exchange else handler()
        result = exchange.run(handler) if exchange else handler()
        if iscoroutine(result):  # Ninja would render it as a 204, and that would be stored.
            result.close()
            raise ImproperlyConfigured(
                "An idempotent handler returned a coroutine, so its work has not run. Write each "
                "decorator between @idempotent and an async handler with async def."
            )
        return result

    def _exchange(self, *candidates: Any) -> Any:
        """The one that is to claim the key, or None if the view has seen to that."""
        from .._http.exchange import Exchange, serving  # These import the models.
        from . import django, drf

        view, request = self._view_and_request(candidates)
        http_request, marks = getattr(request, "_request", request), getattr(self, MARKS)
        outer = serving.get()
        if outer and outer.adapter.view is view and outer.adapter.http_request is http_request:
            if outer.waits_for_handler:
                return outer
            applied = outer.adapter.entry.own_marks if outer.adapter.entry else []
            if set(marks) <= set(applied) or (applied and applied[-1].exempt):
                return None
        entry = getattr(self, TABLE).entries.get(request.method)
        if entry and isinstance(view, View):
            entry = self._entry_in(view, entry)
            names = tables.Table(type(view), getattr(view, "action_map", {})).handler_names
            is_first = not (outer and outer.has_claimed)
            if is_first and placement.runs_before_protection(view, names(request.method)):
                entry.faults.append(placement.RUNS_BEFORE_PROTECTION)
        if request is not http_request:
            return drf.LoneExchange(view, request, entry, self)
        if tables.is_routed_to_ninja(request):
            from . import ninja

            return ninja.CalledExchange(ninja.CalledAdapter(view, request, entry, self))
        return Exchange(django.DjangoAdapter(view, request, entry, self))

    def _entry_in(self, view: View, own: Entry) -> Entry:
        """For a method whose class has no table, or reaches it by a way of its own."""
        of_class, faults = tables.class_marks(type(view), vars(view))
        entry = Entry(own.method, [*of_class, *own.own_marks], own.own_marks)
        entry.secret_names = own.secret_names
        entry.faults = faults + (own.faults if not tables.is_drf_view(type(view)) else [])
        return entry

    def _view_and_request(self, candidates: tuple[Any, ...]) -> tuple[Any, Any]:
        from rest_framework.request import Request

        for each in candidates:
            if isinstance(each, Request) and "view" in each.parser_context:
                return each.parser_context["view"], each
        # `method_decorator` passes no `self`: it decorates a partial of the bound method.
        methods = (getattr(layer, "func", layer) for layer in layers(self))
        owners = (candidates[0], *(getattr(method, "__self__", None) for method in methods))
        view = next((owner for owner in owners if isinstance(owner, View)), None)
        request = next((each for each in candidates if isinstance(each, HttpRequest)), None)
        is_too_early = view is not None and (
            tables.is_drf_view(type(view)) or self.__name__ in ("setup", "dispatch")
        )
        if request is None or is_too_early:
            raise placement.NOT_A_HANDLER.as_exception(dotted_name(self))
        return view or unwrap(self), request


def _to_ninja(operation: Any) -> None:
    from . import ninja

    ninja.protect(operation)
