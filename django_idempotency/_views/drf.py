"""Django REST framework's views. The key is claimed at the end of `initial`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import rest_framework
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.http import QueryDict
from django.http.request import RawPostDataException
from django.utils.datastructures import MultiValueDict
from django.utils.version import get_version_tuple
from rest_framework import exceptions
from rest_framework.generics import GenericAPIView
from rest_framework.parsers import FormParser, JSONParser
from rest_framework.renderers import BrowsableAPIRenderer, JSONRenderer

from .._http import fingerprints, refusals
from .._http.exchange import Exchange
from .._http.responses import FinalResponse
from . import protection
from .tables import Table


class Protection(protection.Protection):
    """The key is claimed once `initial` has run all of the project's checks."""

    def __init__(self, view: Any) -> None:
        super().__init__(view)
        # None until `dispatch`, and a test may call the other hooks without that.
        self.exchange: DrfExchange | None = None
        self.own_initial = view.initial
        self.own_handle_exception = view.handle_exception
        self.own_finalize_response = view.finalize_response
        vars(view).update(
            initial=self.initial,
            handle_exception=self.handle_exception,
            finalize_response=self.finalize_response,
        )

    def serve(self, table: Table, request: Any, dispatch: Any) -> Any:
        entry = table.served.get(request.method)
        self.exchange = DrfExchange(self.view, request, entry, table.callback)
        return self.exchange.aserve(dispatch) if table.is_async else self.exchange.serve(dispatch)

    def initial(self, request: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self.own_initial(request, *args, **kwargs)
        name = request.method.lower()
        if self.exchange and name in self.view.http_method_names and hasattr(self.view, name):
            self._require_same_policy()
            self.exchange.request = request
            self.exchange.claim()
        return result

    def handle_exception(self, error: Exception) -> Any:
        if self.exchange is None:
            return self.own_handle_exception(error)
        return self.exchange.handle(error, self.own_handle_exception)

    def finalize_response(self, request: Any, response: Any, *args: Any, **kwargs: Any) -> Any:
        if self.exchange:
            self.exchange.returned(response)
        return self.own_finalize_response(request, response, *args, **kwargs)

    def _require_same_policy(self) -> None:
        assert self.table
        given = self.table.initkwargs.get("idempotency_policy")
        if vars(self.view).get("idempotency_policy", given) is not given:
            raise ImproperlyConfigured(
                f"{type(self.view).__name__} sets idempotency_policy during a request, which is "
                "too late. Set it on the class or in as_view(), or decorate the method."
            )


class DrfExchange(Exchange):
    # The exception handler's answer to `error`.
    _answer_to_error: Any = None
    _is_rolled_back = False

    def handle(self, error: Exception, handle_exception: Callable[[Exception], Any]) -> Any:
        alias = self.receipts_alias if self.mode == "receipt" and not self.is_async else None
        self.raised(error)
        self._answer_to_error = handle_exception(error)
        if alias:
            # The handler itself may have called this, and go on. Nothing more of it may commit.
            self._is_rolled_back = True
            self.transactions.enter_context(transaction.atomic(alias))
            transaction.set_rollback(True, alias)
        return self._answer_to_error

    def returned(self, response: Any) -> None:
        """Before `finalize_response`, which may change the status or use the database."""
        if response is self._answer_to_error:
            if self._is_rolled_back:
                self.transactions.close()
        elif self._is_rolled_back:
            raise transaction.TransactionManagementError(
                "The handler went on after handle_exception() or finalize_response() had rolled "
                "its receipt back. Raise the error, or return the response."
            )
        else:
            self.error, self.status = None, getattr(response, "status_code", 0)
            self.look_for_object_now()
            if self.mode == "receipt" and not (self.is_async or self.commits(self.status)):
                self._is_rolled_back = True
                self.roll_back_receipt(self.status)

    def caller(self) -> tuple[Any, Any]:
        # Without a key only `key_missing` asks, and that must not get a stale token refused.
        if self.attempt.key is None and "_user" not in vars(self.request):
            return None, None
        return self.request.user, self.request.auth

    def key_from(self, request: Any) -> object:
        _pick_and_guard_parser(request)
        return super().key_from(request)

    def fingerprinter(self) -> fingerprints.Fingerprinter:
        return Fingerprinter(self.request)

    def as_bad_request(self, error: fingerprints.UnusableBody) -> Exception:
        return exceptions.ParseError(str(error))

    def is_client_error(self, error: Exception) -> bool:
        is_4xx = isinstance(error, exceptions.APIException) and 400 <= error.status_code < 500
        return is_4xx or super().is_client_error(error)

    def rendered(self, response: Any) -> Any:
        if isinstance(getattr(response, "accepted_renderer", None), BrowsableAPIRenderer):
            return _data_behind(response)
        return super().rendered(response)

    def refusal_response(self, refusal: refusals.Refusal, cause: BaseException | None) -> Any:
        if self.policy.dialect.refusal_body or self.policy.dialect._refusal_template:
            return super().refusal_response(refusal, cause)
        error = exceptions.APIException(refusals.default_body(refusal), refusal.code)
        error.status_code, error.default_code = refusal.status, refusal.code
        error.__cause__ = cause
        self.steps, self.is_async = None, False
        self.transactions.shield_caller(self.atomic_aliases)
        return self._finalised(self.view.handle_exception(error))

    def _finalised(self, response: Any) -> Any:
        view = self.view
        view.response = view.finalize_response(self.request, response, *view.args, **view.kwargs)
        return view.response

    def looks_up_object(self) -> bool:
        view = self.view
        return isinstance(view, GenericAPIView) and (
            (view.lookup_url_kwarg or view.lookup_field) in view.kwargs
            or getattr(view, "detail", None) is True
        )

    def copy_of_view(self) -> Any:
        fresh = super().copy_of_view()
        fresh.request = copy.copy(self.request)
        return fresh

    def is_object_hidden(self, fresh_view: Any) -> bool:
        # The body can be parsed only once. Take that from the handler, but nothing it added.
        own = vars(fresh_view.request)
        own.update({name: value for name, value in vars(self.request).items() if name in own})
        return super().is_object_hidden(fresh_view)


class LoneExchange(DrfExchange):
    """For a decorated handler whose view's dispatch is not ours, as below `@api_view`.

    The response has to be finalised before it is stored, and DRF cannot be told that this is done.
    So the step that it would repeat is shadowed on this request's own instance of the view.
    """

    def __init__(self, view: Any, request: Any, *args: Any) -> None:
        super().__init__(view, request._request, *args)
        self.request = request

    def run(self, handler: Callable[[], Any]) -> Any:
        view = self.view
        if not self.policy or self.holder or self.is_left_alone():
            return super().run(handler)
        try:
            finished = super().run(partial(self._respond, handler))
        except Exception as error:
            view.headers.update(self.id_headers())
            if error is self.error or self.hides_effects(error):
                view.handle_exception = _reraise
            raise
        finalize = view.finalize_response
        view.finalize_response = lambda request, response, *args, **kwargs: (
            response if response is finished else finalize(request, response, *args, **kwargs)
        )
        return finished

    def _respond(self, handler: Callable[[], Any]) -> Any:
        try:
            response = handler()
        except Exception as error:
            if not self.is_final(error):
                raise
            response = self.handle(error, self.view.handle_exception)
        self.returned(response)
        return self._finalised(response)


def _reraise(error: Exception) -> None:
    raise error


def _data_behind(page: Any) -> FinalResponse:
    """A page of the browsable API holds a CSRF token, so the data that it displays is stored."""
    negotiated = page.accepted_renderer, page.accepted_media_type
    view = page.renderer_context["view"]
    renderer = page.accepted_renderer.get_default_renderer(view) or JSONRenderer()
    page.accepted_renderer, page.accepted_media_type = renderer, renderer.media_type
    response = FinalResponse(page.rendered_content, status=page.status_code, headers=page.headers)
    if not page.has_header("Content-Type"):
        del response["Content-Type"]
    page.accepted_renderer, page.accepted_media_type = negotiated
    return response


# What DRF's parsers mean for a body and its fingerprint

# Earlier versions hand these parsers the stream, to which Django applies no limit.
_PARSERS_OBEY_SIZE_LIMIT = get_version_tuple(rest_framework.VERSION) >= (3, 17, 2)
# The methods through which DRF's generic views get from an HTTP method to `request.data`.
_GENERIC_STEPS = {
    "POST": ("post", "create"),
    "PUT": ("put", "update"),
    "PATCH": ("patch", "partial_update", "update"),
}


def _pick_and_guard_parser(request: Any) -> object:
    """The parser that DRF will pick, if any. The request gets a copy that refuses deep nesting."""
    try:
        picked = request.negotiator.select_parser(request, request.parsers)
    except Exception:
        return None  # A handler that parses meets the same error. One that does not is spared it.
    if picked is not None:
        guarded = _refusing_too_deep(picked)
        request.parsers = [guarded if each is picked else each for each in request.parsers]
    return picked


def _refusing_too_deep(parser: Any) -> Any:
    """A copy that raises ParseError where the parser would raise RecursionError.

    The fingerprint does not foresee them all: the handler parses with less stack left, and in
    other formats. A wrapper would not do, since DRF looks at the parser's class.
    """

    def parse(*args: Any, **kwargs: Any) -> Any:
        try:
            return parser.parse(*args, **kwargs)
        except RecursionError:
            raise exceptions.ParseError(str(fingerprints.nested_too_deeply())) from None

    guarded = copy.copy(parser)
    guarded.parse = parse
    return guarded


class Fingerprinter(fingerprints.Fingerprinter):
    def __init__(self, request: Any) -> None:
        super().__init__(request._request, request.content_type)
        self.drf_request, self.method = request, request.method
        self.parser = _pick_and_guard_parser(request)
        self.parses_json = isinstance(self.parser, JSONParser)

    def refuse_unread(self) -> None:
        if _PARSERS_OBEY_SIZE_LIMIT and isinstance(self.parser, JSONParser | FormParser):
            fingerprints.require_within_limit(self.request)
        has_body = fingerprints.announced_length(self.request)
        if has_body and self.parser is None and self._handler_is_generic():
            self.drf_request.data  # noqa: B018 (it raises DRF's own 415)

    def _handler_is_generic(self) -> bool:
        """Only DRF's own handlers surely parse. A project's may take any body, or ignore it."""
        view = self.drf_request.parser_context.get("view")
        names = _GENERIC_STEPS.get(str(self.method), ())
        return bool(names) and all(
            getattr(step, "__module__", "") in ("rest_framework.generics", "rest_framework.mixins")
            and getattr(step, "__name__", "") in names
            for step in (getattr(view, name, None) for name in names)
        )

    def describe_consumed_body(self) -> str:
        request = self.drf_request
        try:
            data, files = request.data, request.FILES
        except RawPostDataException as error:
            raise fingerprints.stream_is_gone() from error
        if self.media_type == fingerprints.MULTIPART:
            if isinstance(request.POST, QueryDict) and isinstance(files, MultiValueDict):
                return fingerprints.describe_upload(request.POST, files)
            return fingerprints.describe_data([request.POST, files])  # As a project shaped it.
        if list(data if files else ()) == ["file"]:  # FileUploadParser: the file is the body.
            return fingerprints.describe_file(files["file"])
        if isinstance(data, QueryDict) and data and isinstance(self.parser, FormParser):
            return fingerprints.describe_form(data.urlencode().encode())
        return fingerprints.describe_data(data)
