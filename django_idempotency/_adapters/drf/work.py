"""All that the two modes need from a DRF view, for one request."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from django.core import exceptions as django_exceptions
from django.db import Error
from django.dispatch import Signal
from django.http import Http404, HttpResponseBase
from django.http.multipartparser import MultiPartParserError
from django.urls import get_resolver, get_urlconf
from rest_framework.exceptions import APIException
from rest_framework.request import Request

from ... import signals
from ..._core.context import Attempt
from ..._db.errors import is_transient
from ..._db.hooks import raised_by_commit_hook
from ..._db.rows import Row
from ..._db.transactions import Block
from ..._http import refusals, responses, wording
from ..._http.policy import Policy
from ..._http.refusals import Refused
from ..._text import dotted_name
from . import authorisation


class Exchange:
    def __init__(
        self,
        view: Any,
        request: Request,
        handler: Callable[[], Any],
        policy: Policy,
        attempt: Attempt,
        blocks: dict[str, Block],
    ) -> None:
        self.request = request
        self.policy = policy
        self.attempt = attempt
        self.alias = ""
        self.original_request_id: str | None = None
        self.blocks = blocks
        match = request._request.resolver_match
        self.view_name = match.view_name if match else f"{view.__module__}.{type(view).__name__}"
        self._view = view
        self._handler = handler
        self._finalised: HttpResponseBase | None = None
        self._unhandled: Exception | None = None
        self._left_to_django: Exception | None = None
        self._page: HttpResponseBase | None = None
        self._object_view = authorisation.object_view(view)

    def run_handler(self) -> HttpResponseBase:
        self.original_request_id = self.attempt.request_id
        result = self._handler()
        # Some projects' finalize_response makes the response; DRF's own explains the mistake.
        return result if isinstance(result, HttpResponseBase) else self.finalise(result)

    def finalise(self, response: Any) -> HttpResponseBase:
        if self._finalised is None or response is not self._finalised:
            view = self._view
            response = view.finalize_response(self.request, response, *view.args, **view.kwargs)
            self._finalised = view.response = response
        return response

    def render(self, response: HttpResponseBase) -> HttpResponseBase:
        """The response to store."""
        final: Any = self.finalise(response)
        if responses.is_browsable_page(final):  # It holds a CSRF token, and is no use to a retry.
            self._page, final = final, responses.data_behind(final)
        return final.render() if hasattr(final, "render") else final

    def answer(self, error: Exception) -> HttpResponseBase:
        """The response of the project's exception handler. Raises if it has none."""
        self._shield_outer_transactions()
        try:
            return self.finalise(self._view.handle_exception(error))
        except Exception as unhandled:
            self._unhandled = unhandled
            raise

    def is_client_error(self, error: Exception) -> bool:
        classes = _DJANGO_400 + self.policy.client_errors
        is_callers_fault = authorisation.is_4xx(error) or isinstance(error, classes)
        return is_callers_fault and not raised_by_commit_hook(error)

    def answer_client_error(self, error: Exception) -> HttpResponseBase:
        """The response to store for it."""
        try:
            return self.answer(error)
        except _DJANGO_400 as unhandled:
            for block in self.blocks.values():
                block.rollback()
            self._left_to_django = unhandled
            self._finalised = _bad_request(self.request._request, unhandled)
            return self._finalised

    def for_caller(self, response: HttpResponseBase) -> HttpResponseBase:
        """What this attempt's own caller gets, which is not always what was stored."""
        if self._left_to_django:
            raise self._left_to_django  # Django logs it, and shows it to middleware.
        if self._page is None:
            return response
        if command_id := response.get(responses.COMMAND_ID_HEADER):
            self._page[responses.COMMAND_ID_HEADER] = command_id
        return self._page

    def refuse(self, refused: Refused) -> HttpResponseBase:
        dialect = self.policy.dialect
        refusal = wording.word(refused, dialect, self.attempt.request_id, self.request.headers)
        self.original_request_id = refusal.original_request_id or self.original_request_id
        self.announce(signals.refused, None, refusal.status, refusal.code)
        if dialect.refusal_body:
            response: HttpResponseBase = wording.vendor_response(refusal, dialect)
        else:
            error = wording.RefusalError(refusal)
            error.__cause__ = refused.__cause__
            response = self.answer(error)
        for name, value in wording.headers(refusal, dialect).items():
            response[name] = value
        return response

    def replay(self, row: Row) -> HttpResponseBase:
        authorisation.authorise_replay(self._view, self.alias, hidden=row.object_hidden)
        self.original_request_id = row.request_id
        if row.response_body is None and not self.policy._status_suffices:
            raise refusals.response_gone(row.response_status)
        response = responses.Replay(row)
        response[self.policy.dialect.replay_header] = "true"
        self.announce(signals.replayed, row.command_id, response.status_code)
        return response

    def object_is_hidden(self) -> bool:
        view = self._object_view
        return view is not None and authorisation.object_is_hidden(
            view, self.request, self.alias, self.policy.client_errors
        )

    def announce(
        self, signal: Signal, command_id: UUID | str | None, status: int | None, reason: str = ""
    ) -> None:
        event = signals.Event(
            mode=self.policy.mode,
            key=self.attempt.key,
            command_id=UUID(str(command_id)) if command_id else None,
            request_id=self.attempt.request_id,
            view_name=self.view_name,
            database=self.alias or None,
            status=status,
            reason=reason,
        )
        signal.send_robust(signals.Event, event=event)

    def id_headers(self, id_header: str) -> dict[str, str]:
        dialect, key = self.policy.dialect, self.attempt.key
        headers = {id_header: self.attempt.request_id}
        if dialect.original_request_header and self.original_request_id:
            headers[dialect.original_request_header] = self.original_request_id
        if dialect.echo_key and dialect.key_header and key:
            sent = self.request.headers.get(dialect.key_header, "")
            headers[dialect.key_header] = sent if sent.lower() == key else key  # A UUID's own case.
        return headers

    def let_through(self, finished: HttpResponseBase) -> None:
        """Keep DRF's dispatch from finalising it again, which would wrap an envelope twice."""
        finalize = self._view.finalize_response
        self._view.finalize_response = lambda request, response, *args, **kwargs: (
            response if response is finished else finalize(request, response, *args, **kwargs)
        )

    def let_raise(self, raised: Exception) -> None:
        """Keep it from the exception handler if that has seen it, or might make a 4xx of it."""
        self._shield_outer_transactions()
        if raised is not self._unhandled and not raised_by_commit_hook(raised):
            return
        handle = self._view.handle_exception

        def handle_exception(error: Exception) -> Any:
            if error is raised:
                raise error
            return handle(error)

        self._view.handle_exception = handle_exception

    def _shield_outer_transactions(self) -> None:
        # DRF's exception handler dooms whichever transaction is open. It must not be a TestCase's.
        for block in self.blocks.values():
            if block.connection.in_atomic_block:
                block.begin()


_DJANGO_400 = (
    MultiPartParserError,
    django_exceptions.BadRequest,
    django_exceptions.SuspiciousOperation,
)
_DJANGO_4XX = (*_DJANGO_400, Http404, django_exceptions.PermissionDenied)
_FORM_TOO_LARGE = (
    django_exceptions.RequestDataTooBig,
    django_exceptions.TooManyFieldsSent,
    django_exceptions.TooManyFilesSent,
)


def _bad_request(request: Any, error: Exception) -> HttpResponseBase:
    """The response of the project's `handler400`."""
    if isinstance(error, _FORM_TOO_LARGE):
        request._mark_post_parse_error()  # As Django does: reading the form would raise again.
    handler400: Any = get_resolver(get_urlconf()).resolve_error_handler(400)
    return handler400(request, exception=error)


def as_server_error(hook_error: Exception) -> Exception:
    """A hook runs after the commit, and a 4xx would tell the client that nothing happened."""
    if not isinstance(hook_error, (APIException, *_DJANGO_4XX)):
        return hook_error
    error = RuntimeError(f"An on_commit hook raised {dotted_name(hook_error)} after the commit.")
    error.__cause__ = hook_error
    return error.with_traceback(hook_error.__traceback__)


@contextmanager
def unavailable_if_transient() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if is_transient(error) and not raised_by_commit_hook(error):
            raise refusals.unavailable() from error
        raise
