"""A DRF view's handler as work, between the view's own checks and the rest of its dispatch."""

from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from rest_framework.exceptions import APIException

from ... import _settings
from ..._core.attempt import Attempt
from ..._core.work import Ending
from ..._db.rows import Row
from ..._db.transactions import Block
from ..._http import errors, wording
from ..._http.dialect import Refusal
from ..._http.policy import Policy
from ..._http.responses import COMMAND_ID_HEADER
from ..._http.work import ViewWork
from . import authorisation, browsable, parsing


def respond(
    view: Any,
    request: Any,
    handler: Callable[[], Any],
    policy: Policy,
    attempt: Attempt,
    blocks: dict[str, Block],
) -> Any:
    match = request._request.resolver_match
    name = match.view_name if match else f"{view.__module__}.{type(view).__name__}"
    work = _DrfWork(view, request, handler, policy, attempt, blocks, name)
    if not policy._leaves_alone(request._request):
        return work.respond()
    work.announce_missing_key()
    id_header = policy.dialect.request_id_header or _settings.request_id_header()
    view.headers[id_header] = attempt.request_id
    return handler()


class RefusalError(APIException):
    def __init__(self, refusal: Refusal) -> None:
        self.status_code = refusal.status
        self.default_code = refusal.code
        super().__init__(wording.default_body(refusal))


class _DrfWork(ViewWork):
    def __init__(self, view: Any, *args: Any) -> None:
        super().__init__(*args)
        self._view = view
        self._object_view: Any = None
        self._finalised: HttpResponseBase | None = None
        self._data_behind_page: HttpResponseBase | None = None
        # The exception handler has seen it already, or might make a 4xx of it.
        self._not_for_handler: Exception | None = None

    def respond(self) -> HttpResponseBase:
        # DRF's dispatch goes on after us, and has no way to be told that its part is done. So the
        # step that it would repeat is shadowed on this request's own instance of the view.
        view = self._view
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
        return self.request.user, self.request.auth

    def call_key_from(self, key_from: Callable[[Any], object], request: Any) -> object:
        return parsing.call_key_from(key_from, request)

    def fingerprint(self, key_is_taken: Callable[[], bool]) -> str:
        return parsing.fingerprint(self.request, self.policy.fingerprint, key_is_taken)

    def call_handler(self) -> HttpResponseBase:
        self._object_view = authorisation.object_view(self._view)
        response = self.handler()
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
        return authorisation.is_4xx(error) or super().is_client_error(error)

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
        if self.policy.dialect.refusal_body:
            return super().refusal_response(refusal, cause)
        error = RefusalError(refusal)
        error.__cause__ = cause
        return self._handle(error)

    def authorise(self, row: Row) -> None:
        authorisation.authorise_replay(self._view, self.alias, hidden=row.object_hidden)

    def object_is_hidden(self) -> bool:
        return self._object_view is not None and authorisation.object_is_hidden(
            self._object_view, self.request, self.alias, self.policy.client_errors
        )

    def _finalise(self, response: Any) -> HttpResponseBase:
        if self._finalised is None or response is not self._finalised:
            view = self._view
            response = view.finalize_response(self.request, response, *view.args, **view.kwargs)
            self._finalised = view.response = response
        return response

    def _handle(self, error: Exception) -> HttpResponseBase:
        """The response of the project's exception handler. Raises if it has none."""
        try:
            return self._finalise(self._view.handle_exception(error))
        except Exception as unhandled:
            self._not_for_handler = unhandled
            raise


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
