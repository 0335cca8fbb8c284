"""What runs in place of a protected operation's `run`."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponseBase
from ninja.operation import AsyncOperation, Operation

from ... import scopes
from ..._text import dotted_name
from ..guard import guarding
from ..marks import MARKS, policy_for
from .hooks import is_our_wrapper
from .testing import complete_test_request
from .views import OperationView


def require_ordinary(operation: Any) -> None:
    name, written = dotted_name(operation.view_func), inspect.unwrap(operation.view_func)
    if getattr(operation.view_func, MARKS)[-1].exempt:
        return
    if type(operation).run not in (Operation.run, AsyncOperation.run):
        raise ImproperlyConfigured(
            f"{name} cannot be made idempotent: {dotted_name(operation)} has its own run(). "
            "Register it on one of django-ninja's own routers."
        )
    generates = inspect.isgeneratorfunction(written) or inspect.isasyncgenfunction(written)
    if generates or getattr(operation, "stream_format", None):
        raise ImproperlyConfigured(
            f"{name} streams, so its code would run after the key was settled. "
            "Do the work in an operation that returns its result."
        )


def protected_run(function: Callable[..., Any], run: Any) -> Callable[..., Any]:
    operation = run.__self__

    @wraps(run)
    def sync_run(request: Any, **path_values: Any) -> HttpResponseBase:
        if not (view := _view(function, operation, request)):
            return run(request, **path_values)
        return operation._run_checks(request) or _respond(view, partial(view.call, path_values))

    @wraps(run)
    async def async_run(request: Any, **path_values: Any) -> HttpResponseBase:
        if not (view := _view(function, operation, request)):
            return await run(request, **path_values)
        refusal = await operation._run_checks(request)
        return refusal or await _arespond(view, partial(view.call, path_values))

    return async_run if isinstance(operation, AsyncOperation) else sync_run


def _view(function: Callable[..., Any], operation: Any, request: Any) -> OperationView | None:
    """None if the request is exempt, or of a method that the policy ignores."""
    view = OperationView(function, operation, request)
    if policy_for(view, request.method) is None:
        return None
    complete_test_request(request)
    setattr(request, scopes._AUTH_NAMES_CALLER, bool(operation.auth_callbacks))
    return view


def _respond(view: OperationView, call: Callable[[], Any]) -> HttpResponseBase:
    request = view.request
    try:
        with guarding(view, request) as guard:
            return view.render(guard.call(request, call) if _claims_first(view) else call())
    except Exception as error:
        return view.handle(error)


async def _arespond(view: OperationView, call: Callable[[], Any]) -> HttpResponseBase:
    request = view.request
    try:
        with guarding(view, request) as guard:
            return view.render(
                await (guard.acall(request, call) if _claims_first(view) else call())
            )
    except Exception as error:
        return view.handle(error)


def _claims_first(view: OperationView) -> bool:
    """Whether the key can be claimed before validation, which the first request may have upset.

    Not if another decorator is above ours. It may check permissions, so it must run before a
    replay, and it needs the validated arguments. Ours then claims the key when it is reached.
    """
    return is_our_wrapper(view.operation.view_func)
