"""django-ninja's operations. The key is claimed after their checks, and before validation."""

import copy
import inspect
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from io import BytesIO
from typing import Any, get_args

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest
from ninja import decorators
from ninja.errors import HttpError, ValidationError
from ninja.operation import AsyncOperation, Operation

from .. import scopes
from .._http import bodies, fingerprints, openapi
from .._http.adapter import DJANGOS_CLIENT_ERRORS, Adapter, Surroundings
from .._http.exchange import Exchange, Stage
from .._http.keeping import Keeper
from .._http.policy import Entry
from .._http.threads import load_user
from .._text import dotted_name, is_json
from . import tables

_PROTECTED = "_idempotency_ninja_saw_it"
_OUR_RUN = "_idempotency_run"


def missing_hooks() -> list[str]:
    needed = [(decorators, "_apply_decorators"), (Operation, "_run_checks")]
    return [name for owner, name in needed if not hasattr(owner, name)]


def is_protected(operation: Any) -> bool:
    return any(hasattr(layer, _PROTECTED) for layer in tables.layers(operation.view_func))


def protect(operation: Any) -> None:
    """Ninja calls this when it makes an operation of a decorated function."""
    if missing_hooks():
        return  # A system check fails, and so does the request.
    function = operation.view_func
    table = tables.table_of(function)
    if not getattr(function, tables.MARKS)[-1].exempt:
        _require_ordinary(operation)
    # Unlike an assignment to `run`, this carries over to the copy that each router's mount makes.
    decorators._apply_decorators((partial(_serving, table),), operation)
    _describe(operation, table)
    setattr(function, _PROTECTED, True)


def _require_ordinary(operation: Any) -> None:
    name = dotted_name(operation.view_func)
    written = inspect.unwrap(operation.view_func)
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


def _serving(table: tables.Table, run: Any) -> Callable[..., Any]:
    def sync_run(request: Any, **path_values: Any) -> Any:
        exchange = NinjaExchange(run.__self__, request, table)
        return exchange.serve(partial(exchange.operation.run, request, **path_values))

    async def async_run(request: Any, **path_values: Any) -> Any:
        exchange = NinjaExchange(run.__self__, request, table)
        return await exchange.aserve(partial(exchange.operation.run, request, **path_values))

    our_run = wraps(run)(async_run if isinstance(run.__self__, AsyncOperation) else sync_run)
    setattr(our_run, _OUR_RUN, our_run)  # A mere flag would be copied by a decorator's `wraps`.
    return our_run


class NinjaExchange(Exchange):
    def __init__(self, operation: Any, request: Any, table: tables.Table) -> None:
        entry = table.entries.get(request.method)
        if entry:
            _complete_test_request(request)
        super().__init__(NinjaAdapter(operation, request, entry, table.callback))
        # Such a decorator needs the validated arguments, so ninja validates before the claim.
        self.waits_for_handler = not tables.is_outermost(operation.view_func)
        # Ninja has no hooks at our two points, so this request gets copies that do.
        self.operation = copy.copy(operation)
        del self.operation.run
        self.operation.api = copy.copy(operation.api)
        self.operation.api.on_exception = partial(self._handle, operation.api.on_exception)
        if not self.waits_for_handler:
            is_async = isinstance(operation, AsyncOperation)
            run_checks = self._arun_checks if is_async else self._run_checks
            self.operation._run_checks = partial(run_checks, operation._run_checks)

    def _run_checks(self, checks: Callable[[Any], Any], request: Any) -> Any:
        refusal = checks(request)
        if refusal:
            return refusal
        try:
            return self.claim()
        except Exception as error:
            return self.operation.api.on_exception(request, error)

    async def _arun_checks(self, checks: Callable[[Any], Awaitable[Any]], request: Any) -> Any:
        refusal = await checks(request)
        if refusal:
            return refusal
        try:
            return await self.aclaim()
        except Exception as error:
            return self.operation.api.on_exception(request, error)

    def claim(self) -> None:
        if self.adapter.is_on_loop:
            load_user(self.adapter.request)
        self.waits_for_handler = False
        super().claim()

    def run(self, handler: Callable[[], Any]) -> Any:
        self.claim()
        return handler()

    async def arun(self, handler: Callable[[], Awaitable[Any]]) -> Any:
        await self.aclaim()
        return await handler()

    def _handle(self, on_exception: Callable[..., Any], request: Any, error: Exception) -> Any:
        response = self.handle_error(error, partial(on_exception, request))
        is_traceback = settings.DEBUG and response.status_code == 500
        is_final = self.protected and self.protected.is_final(error)
        if is_traceback and is_final and isinstance(error, DJANGOS_CLIENT_ERRORS):
            raise error  # Without DEBUG, ninja would have left it to Django.
        return response


class NinjaAdapter(Adapter):
    def __init__(self, operation: Any, request: Any, entry: Entry | None, function: Any) -> None:
        super().__init__(inspect.unwrap(function), request, entry, None)
        self.operation = operation
        self.auth_names_caller = bool(operation.auth_callbacks)

    def find_surroundings(self) -> Surroundings:
        if not tables.is_ninja_route(self.routed):
            return Surroundings.CALLER
        # Ours is the first of the decorators that `decorate_view` and routers add to.
        run = self.operation.run
        has_decorators = getattr(run, _OUR_RUN, None) is not run
        if has_decorators or hasattr(self.routed, "__wrapped__"):
            return Surroundings.DECORATORS
        return Surroundings.ONLY_DJANGO

    def caller(self) -> tuple[Any, Any]:
        if not self.auth_names_caller:
            return super().caller()
        auth = self.request.auth
        return (auth, None) if scopes._is_user(auth) else (None, auth)

    def fingerprinter(self) -> fingerprints.Fingerprinter:
        has_body = any(each.__ninja_param_source__ == "body" for each in self.operation.models)
        if has_body and is_json(self.request.META.get("CONTENT_TYPE", "")):
            bodies.require_within_limit(self.request)
        return super().fingerprinter()

    def as_bad_request(self, error: bodies.UnusableBody) -> Exception:
        return HttpError(400, str(error))

    def is_client_error(self, error: Exception) -> bool:
        is_4xx = isinstance(error, HttpError) and 400 <= error.status_code < 500
        return is_4xx or isinstance(error, ValidationError) or super().is_client_error(error)

    def has_own_meta(self, response: Any) -> bool:
        models = self.operation.response_models
        model = models.get(response.status_code, models.get(...))
        if not hasattr(model, "model_fields"):
            return False
        declared = model.model_fields["response"].annotation
        schemas = get_args(declared) or [declared]
        return any("meta" in getattr(schema, "model_fields", ()) for schema in schemas)

    def hooks_shape_refusals(self) -> bool:
        return False


class CalledAdapter(Adapter):
    def find_surroundings(self) -> Surroundings:
        return Surroundings.CALLER

    def keep(self, response: Any, keeper: Keeper) -> Any:
        return response  # It is the function's own result, which its caller makes a response of.


class CalledExchange(Exchange):
    """A decorated function on a ninja route that is not the operation's own."""

    def claim(self) -> None:
        if self.adapter.policy is None:
            return
        if not (self.outer and self.outer.has_claimed):
            raise tables.NOT_BELOW_NINJA.as_exception(dotted_name(self.adapter.view))
        self.stage = Stage.UNPROTECTED
        self.join_caller()


def _complete_test_request(request: Any) -> None:
    """Ninja's own test client hands over a request with parts missing."""
    if not issubclass(type(request), HttpRequest):
        raise ImproperlyConfigured(
            "This version of django-ninja's TestClient sends a mock, which has no fingerprint. "
            "Test an idempotent operation with django.test.Client, or upgrade django-ninja."
        )
    if hasattr(request, "_stream"):
        return
    request.META = {
        "SERVER_NAME": "testserver",
        "SERVER_PORT": "80",
        "QUERY_STRING": request.GET.urlencode(),
        "CONTENT_TYPE": fingerprints.FORM if request.POST else "application/json",
        **{name.upper(): value for name, value in request.META.items()},
    }
    request._body = request._body or request.POST.urlencode().encode()
    request._stream = BytesIO(request._body)
    request._read_started = True


def _describe(operation: Any, table: tables.Table) -> None:
    """Show the key and the refusals in ninja's document, which merges in `openapi_extra`."""
    policies = [policy for policy in map(table.policy, operation.methods) if policy]
    if not policies:
        return
    policy = policies[0]
    # The project's own dictionary may be shared with other operations.
    extra = copy.deepcopy(operation.openapi_extra or {})
    operation.openapi_extra = extra
    if str(policy.dialect.key_header).lower() not in _declared_headers(operation):
        openapi.add_key(extra, policy)
    if len(policies) < len(operation.methods):  # Ninja gives all its methods one description.
        for parameter in extra.get("parameters", ()):
            if parameter.get("name") == policy.dialect.key_header:
                parameter["required"] = False

    declared = [str(status) for status in operation.response_models if status is not ...]
    responses = {str(status): each for status, each in extra.get("responses", {}).items()}
    left_to_ninja = [
        responses.setdefault(status, {}) for status in declared if status not in responses
    ]
    for status, response in responses.items():
        if "$ref" not in response and openapi.is_stored(status, policy):
            openapi.add_replay_headers(response, policy)
    openapi.add_refusals(responses, policy, lambda schema: schema)
    for response in left_to_ninja:
        for content in response.get("content", {}).values():
            del content["schema"]  # Ninja would blend it with the declared one.
    extra["responses"] = {
        int(status) if status.isdigit() else status: each for status, each in responses.items()
    }


def _declared_headers(operation: Any) -> set[str]:
    return {
        (field.alias or name).lower()
        for model in operation.models
        if model.__ninja_param_source__ == "header"
        for name, field in model.model_fields.items()
    }
