"""A DRF view's handler as work, between the view's own checks and the rest of its dispatch."""

import copy
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from rest_framework.exceptions import APIException
from rest_framework.generics import GenericAPIView

from ..._core.work import Ending
from ..._http import errors, wording
from ..._http.dialect import Refusal
from ..._http.responses import COMMAND_ID_HEADER
from ..authorisation import AuthorisingWork
from . import browsable, parsing
from .views import is_anonymous


class RefusalError(APIException):
    def __init__(self, refusal: Refusal) -> None:
        self.status_code = refusal.status
        self.default_code = refusal.code
        super().__init__(wording.default_body(refusal))


class DrfWork(AuthorisingWork):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._finalised: HttpResponseBase | None = None
        self._data_behind_page: HttpResponseBase | None = None
        # The exception handler has seen it already, or might make a 4xx of it.
        self._not_for_handler: Exception | None = None

    def pass_through(self) -> Any:
        self.view.headers.update(self.id_headers())
        return self.handler()

    def respond(self) -> HttpResponseBase:
        # DRF's dispatch goes on after us, and has no way to be told that its part is done. So the
        # step that it would repeat is shadowed on this request's own instance of the view.
        view = self.view
        try:
            finished = super().respond()
        except Exception as error:
            view.headers.update(self.id_headers())
            if error is self._not_for_handler:
                view.handle_exception = _raising(error, view.handle_exception)
            raise
        view.finalize_response = _passing(finished, view.finalize_response)
        return finished

    @property
    def http_request(self) -> HttpRequest:
        return self.request._request

    def caller(self) -> tuple[Any, Any]:
        # Without a key only `key_missing` asks, and that must not get a stale token refused.
        if self.attempt.key is None and is_anonymous(self.request):
            return None, None
        return super().caller()

    def call_key_from(self, key_from: Callable[[Any], object], request: Any) -> object:
        return parsing.call_key_from(key_from, request)

    def fingerprint(self, key_is_taken: Callable[[], bool]) -> str:
        return parsing.fingerprint(self.request, self.policy.fingerprint, key_is_taken)

    def call_handler(self) -> HttpResponseBase:
        response = super().call_handler()
        # Some projects' finalize_response makes the response; DRF's own explains the mistake.
        return response if isinstance(response, HttpResponseBase) else self._finalise(response)

    def run(self) -> Ending:
        ending = super().run()
        if self.policy.mode != "receipt":  # A receipt may first have to roll back.
            self.response = self._finalise(self.response)
        return ending

    def rendered(self) -> HttpResponseBase:
        if not self.left_to_django:
            self.response = self._finalise(self.response)
        if not browsable.is_browsable_page(self.response):
            return super().rendered()
        self._data_behind_page = browsable.data_behind(self.response)
        return self._data_behind_page

    def fresh_response(self) -> HttpResponseBase:
        response = self._finalise(super().fresh_response())
        if (stored := self._data_behind_page) and stored.has_header(COMMAND_ID_HEADER):
            response[COMMAND_ID_HEADER] = stored[COMMAND_ID_HEADER]
        return response

    def is_client_error(self, error: Exception) -> bool:
        return _is_4xx(error) or super().is_client_error(error)

    def answer(self, client_error: Exception) -> bool:
        try:
            self.response = self._handle(client_error)
        except errors.BAD_REQUESTS as unhandled:
            self.left_to_django = unhandled
        return not self.left_to_django

    def as_failure(self, error: Exception) -> Exception:
        self._not_for_handler = super().as_failure(error)
        return self._not_for_handler

    def refusal_response(self, refusal: Refusal, cause: BaseException | None) -> HttpResponseBase:
        if self.policy.dialect.refusal_body or self.policy.dialect._refusal_template:
            return super().refusal_response(refusal, cause)
        error = RefusalError(refusal)
        error.__cause__ = cause
        return self._handle(error)

    def is_detail_route(self) -> bool:
        view = self.view
        return isinstance(view, GenericAPIView) and (
            (view.lookup_url_kwarg or view.lookup_field) in view.kwargs
            or getattr(view, "detail", None) is True
        )

    def copy_view(self) -> Any:
        fresh = super().copy_view()
        fresh.request = copy.copy(self.view.request)
        return fresh

    def object_is_hidden(self) -> bool:
        if self.unused_view is not None:
            # The body can be parsed only once. Take that from the handler, but nothing it added.
            own = vars(self.unused_view.request)
            own.update({name: value for name, value in vars(self.request).items() if name in own})
        return super().object_is_hidden()

    def denies_access(self, error: Exception) -> bool:
        return _is_4xx(error) or super().denies_access(error)

    def _finalise(self, response: Any) -> HttpResponseBase:
        if self._finalised is None or response is not self._finalised:
            view = self.view
            response = view.finalize_response(self.request, response, *view.args, **view.kwargs)
            self._finalised = view.response = response
        return response

    def _handle(self, error: Exception) -> HttpResponseBase:
        """The response of the project's exception handler. Raises if it has none."""
        try:
            return self._finalise(self.view.handle_exception(error))
        except Exception as unhandled:
            self._not_for_handler = unhandled
            raise


def _is_4xx(error: Exception) -> bool:
    return isinstance(error, APIException) and 400 <= error.status_code < 500


def _passing(finished: HttpResponseBase, finalize: Callable[..., Any]) -> Callable[..., Any]:
    return lambda request, response, *args, **kwargs: (
        response if response is finished else finalize(request, response, *args, **kwargs)
    )


def _raising(raised: Exception, handle: Callable[[Exception], Any]) -> Callable[[Exception], Any]:
    def handle_exception(error: Exception) -> Any:
        if error is raised:
            raise error
        return handle(error)

    return handle_exception
