"""`idempotent`, `idempotency_exempt` and the mixin. Each leaves a mark for a view's table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from inspect import iscoroutine, unwrap
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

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

if TYPE_CHECKING:
    from .._http.exchange import Exchange

_Target = TypeVar("_Target", bound=Callable[..., Any])
# Marks are compared by identity, and `method_decorator` applies the decorator anew for each call.
_PLAIN = Mark()
_EXEMPT = Mark(exempt=True)
# Ninja sets the first of these on a function that it has routed, and django-ninja-extra the others.
_LEFT_BY_NINJA = ("_ninja_operation", "__route_function__", "OPERATION_ENDPOINT_KEY")
# Ninja calls each function in this list with the operation that it makes of a view.
_NINJAS_CALLBACKS = "_ninja_contribute_to_operation"


@overload
def idempotent(
    policy: Policy | None = None, /, **fields: Unpack[PolicyFields]
) -> Callable[[_Target], _Target]: ...
@overload
def idempotent(target: _Target, /) -> _Target: ...
def idempotent(policy: Any = None, /, **fields: Any) -> Any:
    """Make a view's writes happen once for each idempotency key.

    Put it on a view class, on one of its handlers or on a function view, bare or with arguments.

    Args:
        policy: How to protect the view. By default a handler takes its class's policy, and
            failing that the project's IDEMPOTENCY_POLICY.
        **fields: Fields of `Policy` to override. `mode="resumable"` without a policy also sets
            `required=True`.

    Returns:
        The class itself, or the protected function. Given arguments, a decorator that does so.

    Raises:
        TypeError: `policy` is not a `Policy`, or a keyword is not one of its fields.
        ValueError: A field has an unusable value.
        ImproperlyConfigured: The target cannot be protected. The message names the fix.
    """
    if callable(policy):  # The decorator was used without parentheses.
        return idempotent(**fields)(policy)
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(f"idempotent() takes a Policy, not {policy!r}.")
    if policy is None and fields.get("mode") == "resumable":
        fields.setdefault("required", True)  # The mode needs it, whichever policy is inherited.
    derived = (policy or Policy()).replace(**fields)  # A bad keyword fails here, at import.
    if policy:
        mark = Mark(derived)
    elif fields:
        mark = Mark(fields=fields)
    else:
        mark = _PLAIN
    return partial(_apply, mark)


def idempotency_exempt(target: _Target, /) -> _Target:
    """Ignore idempotency keys here, whatever the view's class or `protect` says.

    Args:
        target: A view class, one of its handlers or a function view.

    Returns:
        The class itself, or the exempt function. `idempotency_routes` lists it as exempt.

    Raises:
        ImproperlyConfigured: The target is not a view, or is the result of `as_view()`.
    """
    return _apply(_EXEMPT, target)


def _apply(mark: Mark, target: Any) -> Any:
    if isinstance(target, type):
        return _mark_class(mark, target)
    if hasattr(target, "cls") or hasattr(target, "view_class"):
        return _mark_api_view(mark, target)
    if _is_taken_by_ninja(target):
        # Ninja would never call a wrapper. An exemption needs none, so it can still be recorded.
        if not mark.exempt or hasattr(target, MARKS):
            raise placement.NOT_BELOW_NINJA.as_exception(dotted_name(target))
        vars(target)[TABLE] = tables.function_table(target, [mark])
        vars(target)[MARKS] = (mark,)
        return target
    return Decorated(target, mark)


def _is_taken_by_ninja(target: object) -> bool:
    """Whether ninja has routed this function already, or it is an operation's own `run`."""
    if any(hasattr(target, name) for name in _LEFT_BY_NINJA):
        return True
    # `decorate_view` gives a decorator the operation's `run`, which has yet to authenticate.
    owners = [getattr(layer, "__self__", None) for layer in layers(target)]
    return any(type(owner).__module__ == "ninja.operation" for owner in owners)


def _mark_class(mark: Mark, cls: type) -> type:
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
    protected = copier.copy(view) if is_function_view(cls) else view
    if protected is view:
        raise ImproperlyConfigured(
            f"The result of {cls.__name__}.as_view() cannot be made idempotent. Decorate the class."
        )
    setattr(protected, MARKS, marks)
    table = copier.tables[0]
    return classes.describe(classes.with_table(protected, table), table)


class IdempotentMixin:
    """Protects every write action of a view, as `@idempotent` on its class would.

    List it before the view class among the bases.

    Attributes:
        idempotency_policy: The view's policy, or None for the project's IDEMPOTENCY_POLICY.
            `as_view()` takes it as a keyword too. A decorated handler's own policy comes first.

    Raises:
        ImproperlyConfigured: A class lists it after the view class, or has an async handler that
            DRF would not await.
    """

    idempotency_policy: Policy | None = None
    _idempotency_marks = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls, View):
            classes.require_listed_first(cls, IdempotentMixin)
            classes.require_awaited(cls)


classes.protect_class(IdempotentMixin)
# Editors read the docstring from the source. At run time, schema generators would publish it as
# the description of every view that has none of its own.
IdempotentMixin.__doc__ = None


class Decorated:
    """A decorated function. It is an object so that it can learn which class it is a method of."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], mark: Mark) -> None:
        update_wrapper(self, function)
        marks = (*getattr(function, MARKS, ()), mark)
        setattr(self, MARKS, marks)
        setattr(self, TABLE, tables.function_table(self, marks))
        # Our callback comes first, so that `decorate_view` wraps the protection from outside.
        others = [each for each in getattr(self, _NINJAS_CALLBACKS, ()) if each is not _to_ninja]
        setattr(self, _NINJAS_CALLBACKS, [_to_ninja, *others])
        if iscoroutinefunction(function):
            markcoroutinefunction(self)
            take_over(self)  # Django would refuse an async view under ATOMIC_REQUESTS.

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
        # The request is a function's first argument, a method's second, or a keyword.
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

    def _exchange(self, *candidates: object) -> Exchange | None:
        """The exchange that is to claim the key, or None if the view's `dispatch` has done so."""
        from .._http.exchange import Exchange, serving  # These import the models.
        from . import django, drf

        view, request = self._view_and_request(candidates)
        http_request = getattr(request, "_request", request)
        outer = serving.get()
        if outer and outer.adapter.view is view and outer.adapter.http_request is http_request:
            if outer.waits_for_handler:
                return outer
            if self._is_covered_by(outer.adapter.entry):
                return None
        entry = getattr(self, TABLE).entries.get(request.method)
        if entry and isinstance(view, View):
            entry = self._entry_in(view, entry)
            if outer is None or not outer.has_claimed:
                table = tables.Table(type(view), getattr(view, "action_map", {}))
                if placement.runs_before_protection(view, table.handler_names(request.method)):
                    entry.faults.append(placement.RUNS_BEFORE_PROTECTION)
        if request is not http_request:  # Only DRF wraps Django's request.
            return drf.HandlerExchange(view, request, entry, self)
        if tables.is_routed_to_ninja(request):
            from . import ninja

            return ninja.CalledExchange(ninja.CalledAdapter(view, request, entry, self))
        return Exchange(django.DjangoAdapter(view, request, entry, self))

    def _is_covered_by(self, entry: Entry | None) -> bool:
        """Whether the entry that `dispatch` applied has our marks, or overrules them."""
        if entry is None or not entry.own_marks:
            return False
        return entry.own_marks[-1].exempt or set(getattr(self, MARKS)) <= set(entry.own_marks)

    def _entry_in(self, view: View, own: Entry) -> Entry:
        """This method's entry, with the marks of the view's class added.

        It is needed if the class has no table, or calls the method in a way of its own.
        """
        class_marks, class_faults = tables.class_marks(type(view), vars(view))
        entry = Entry(own.method, [*class_marks, *own.own_marks], own.own_marks)
        entry.secret_names = own.secret_names
        entry.faults += class_faults
        if not tables.is_drf_view(type(view)):
            entry.faults += own.faults
        return entry

    def _view_and_request(self, candidates: tuple[object, ...]) -> tuple[Any, Any]:
        """The view's instance, or else the function, and the request of the view's framework."""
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
