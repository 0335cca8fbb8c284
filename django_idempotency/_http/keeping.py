"""Takes from a first response what a retry is to get.

    a plain response   is stored as it leaves the view
    DRF's data         is stored as it leaves the view, and is rendered again only if it changes
    a page             is stored as it is rendered, since its context cannot be had again

The record has to commit at the view's edge, before the decorators around the view have had their
turn. So if they change what is rendered, the record is amended when Django renders it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from django.core.exceptions import PermissionDenied
from django.core.signals import got_request_exception
from django.dispatch import receiver
from django.http import Http404, QueryDict
from django.template.response import SimpleTemplateResponse
from django.urls import get_resolver, get_urlconf

from .. import _settings
from .._engine.rows import Result
from .._text import dotted_name, is_json
from . import contexts, middleware, pages, rendering, splicing, stored_responses, threads
from .adapter import Adapter, Surroundings
from .rendering import HeaderChanges, Rendering
from .stored_responses import COMMAND_ID_HEADER, StoredResponse

_ENDED_IN_500 = "_idempotency_ended_in_500"


@receiver(got_request_exception)
def _mark_failed_request(request: Any = None, **kwargs: Any) -> None:
    if request is not None:
        setattr(request, _ENDED_IN_500, True)


class Keeper:
    def __init__(
        self,
        adapter: Adapter,
        command_id: str | None = None,
        amend: Callable[[Result], None] | None = None,
    ) -> None:
        """Only a receipt's response shows its `command_id`. Without a key, nothing is amended."""
        self._adapter = adapter
        self._policy = adapter.required_policy
        self._command_id = command_id
        self._amend = amend
        self.result: Result | None = None
        # The id for `meta.command_id`, if this response is to have one.
        self.meta_id: str | None = None

    def keep(self, response: Any) -> Any:
        """Returns the response to send."""
        self.label(response)
        if not rendering.is_late(response):
            self._keep_bytes(response, class_name=dotted_name(response))
            return response
        can_wait = isinstance(response, SimpleTemplateResponse) and not response.is_rendered
        if can_wait and self._adapter.surroundings is not Surroundings.ONLY_DJANGO:
            return self._keep_draft(response)
        return self._render_now(response)

    def keep_error(self, error: Exception) -> None:
        """For one that Django is about to answer with a 4xx."""
        status = _status_of(error)
        is_left_to_django = self._adapter.surroundings is Surroundings.ONLY_DJANGO
        if is_left_to_django and not middleware.hooks_named("process_exception"):
            page = _error_page(self._adapter.http_request, error, status)
            if rendering.is_late(page):
                self._keep_bytes(page.render())
            else:
                self._keep_bytes(page, class_name=dotted_name(page))
        else:
            # The project's code may answer it in its own way, so a replay raises it again.
            described = stored_responses.describe_error(error)
            self.store(StoredResponse(status=status, headers={}, body=b"", error=described))

    def label(self, response: Any) -> None:
        if self._command_id is None:
            return
        response[COMMAND_ID_HEADER] = self._command_id
        if self._policy.dialect.meta_command_id and not self._adapter.has_own_meta(response):
            self.meta_id = self._command_id

    def store(self, stored: StoredResponse) -> None:
        if self._may_store(stored):
            self._set_result(pages.with_nonce(stored, self._adapter.http_request).as_result())
        else:
            self.store_status(stored.status)

    def store_status(self, status: int) -> None:
        """The key stays used, but a retry is told that the response is gone."""
        self._set_result(Result(status, "", None))

    def _set_result(self, result: Result) -> None:
        earlier = self.result
        if earlier and earlier.body is None:
            return  # A retry may have been told already that the response is gone.
        self.result = result
        if earlier and earlier != result and self._amend:
            self._amend(result)

    def _may_store(self, stored: StoredResponse) -> bool:
        if not (self._amend and self._policy.store_response):
            return False
        if stored.size > _settings.max_response_bytes():
            return False
        return not pages.repeats_secret(stored, self._adapter)

    # Bytes

    def _keep_bytes(self, response: Any, class_name: str = "") -> None:
        if response.streaming:
            self.store_status(response.status_code)
            return
        if self.meta_id and _is_json_success(response):
            self._add_meta(response)
        # Reading `content` would copy a body that was written in parts.
        if sum(map(len, response)) > _settings.max_response_bytes():
            self.store_status(response.status_code)
            return
        stored = self.as_stored(response, stored_responses.headers_of(response))
        self.store(replace(stored, class_name=class_name))

    def as_stored(self, response: Any, headers: dict[str, str]) -> StoredResponse:
        is_compressed = stored_responses.is_compressed_for_client(response)
        if is_compressed:
            headers = rendering.with_changes(headers, {"Content-Encoding": None})
        return StoredResponse(
            status=response.status_code,
            headers=headers,
            body=stored_responses.uncompressed(response),
            attributes=stored_responses.attributes_of(response),
            gzip=is_compressed,
        )

    def _add_meta(self, response: Any) -> None:
        body = with_meta(response, stored_responses.uncompressed(response), self.meta_id)
        is_compressed = stored_responses.is_compressed_for_client(response)
        response.content = stored_responses.compressed(body) if is_compressed else body
        if response.has_header("Content-Length"):
            response["Content-Length"] = len(response.content)

    # Pages

    def _render_now(self, page: Any) -> Any:
        """Do what Django would do next, before the record commits."""
        hooks = [] if getattr(page, "is_rendered", False) else self._template_hooks()
        page = self._through(hooks, page).render()
        self._keep_bytes(page)
        if rendering.is_late(page) and rendering.has_djangos_render(page):
            _PageRendering(page, self, stored_responses.headers_of(page))
        if hooks and rendering.is_late(page):
            rendering.hide_from_middleware(page)
        return page

    def _keep_draft(self, page: Any) -> Any:
        """A decorator may yet change the page, so only a draft of it is rendered now."""
        hooks = self._template_hooks()
        as_django_will_see_it = self._through(hooks, _detached(page)) if hooks else page
        draft = _detached(as_django_will_see_it)
        rendered = rendering.render_draft(draft)
        rendered = rendered._replace(body=with_meta(draft, rendered.body, self.meta_id))
        draft.content = rendered.body
        headers = stored_responses.headers_of(draft)
        self.store(self.as_stored(draft, headers))
        if rendering.has_djangos_render(page):
            later = _PageRendering(page, self, headers, draft)
            later.remember(contexts.outline(as_django_will_see_it), rendered)
        else:
            page.add_post_render_callback(partial(self._keep_as_rendered, headers))
        self._withdraw_unless_rendered(page)
        return page

    def _keep_as_rendered(self, headers: dict[str, str], page: Any) -> None:
        page.content = with_meta(page, page.content, self.meta_id)
        self.store(self.as_stored(page, headers))

    def _withdraw_unless_rendered(self, page: Any) -> None:
        """If outer code sends another response in the page's place, no client may see its draft."""
        request = self._adapter.http_request

        def withdraw() -> None:
            if not (page.is_rendered or hasattr(request, _ENDED_IN_500)):
                self.store_status(page.status_code)

        on_close = ExitStack()
        on_close.callback(request.close)
        on_close.callback(withdraw)
        request.close = on_close.close

    def _template_hooks(self) -> list[Callable[..., Any]]:
        return middleware.hooks_named("process_template_response") if self._adapter.routed else []

    def _through(self, hooks: list[Callable[..., Any]], page: Any) -> Any:
        for hook in hooks:
            page = threads.awaited(hook(self._adapter.http_request, page))
        return page


class _PageRendering(Rendering):
    def __init__(
        self, page: Any, keeper: Keeper, headers: dict[str, str], draft: Any = None
    ) -> None:
        """`headers` are those that were stored. Outer code adds its own to a replay by itself."""
        super().__init__(page)
        self._keeper = keeper
        self._headers = headers
        self._draft = draft

    def state(self) -> object:
        return contexts.outline(self.response)

    def finish_body(self, body: bytes) -> bytes:
        return with_meta(self.response, body, self._keeper.meta_id)

    def reused(self) -> None:
        contexts.take_data(self.response, self._draft)  # The renderer may have changed it.

    def rendered_otherwise(self, response: Any, headers: HeaderChanges, state: object) -> None:
        self._headers = rendering.with_changes(self._headers, headers | {"Content-Length": None})
        self._keeper.store(self._keeper.as_stored(response, self._headers))


def with_meta(response: Any, body: bytes, command_id: str | None) -> bytes:
    """The body with `meta.command_id`, if it is a successful JSON object's."""
    if not (command_id and _is_json_success(response)):
        return body
    is_small = len(body) <= _settings.max_response_bytes()
    return splicing.with_command_id(body, command_id, parse=is_small) or body


def _detached(page: Any) -> Any:
    draft = rendering.draft_of(page)
    contexts.detach(draft)
    return draft


def _is_json_success(response: Any) -> bool:
    return 200 <= response.status_code < 300 and is_json(response.get("Content-Type", ""))


def _status_of(error: Exception) -> int:
    if isinstance(error, Http404):
        return 404
    return 403 if isinstance(error, PermissionDenied) else 400


def _error_page(request: Any, error: Exception, status: int) -> Any:
    """The response of the project's `handler400`, `handler403` or `handler404`."""
    if status == 400:
        request.POST = QueryDict()  # A page that read a form past its limits would raise again.
    handler: Any = get_resolver(get_urlconf()).resolve_error_handler(status)
    return handler(request, exception=error)
