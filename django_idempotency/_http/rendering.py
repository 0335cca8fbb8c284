"""Lets a response leave its view unrendered, though it has been rendered once to be stored.

Decorators and middleware then do with it what they always did. If they leave its data alone, Django
gets the bytes that were stored, and the renderer does not run again.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from django.http import HttpResponse
from django.template.response import SimpleTemplateResponse

# For each header that something changed, its new value, or None if it was deleted.
HeaderChanges = dict[str, str | None]


class Rendered(NamedTuple):
    """What rendering does to a response."""

    body: bytes
    status: int
    headers: HeaderChanges


class Rendering:
    """Takes the place of one response's `render()`. A subclass says what its state is."""

    def __init__(self, response: Any) -> None:
        self.response = response
        self._known: list[tuple[object, Rendered]] = []
        # Any that are added from now on belong to code outside the view.
        self._views_callbacks = len(response._post_render_callbacks)
        response.render = self._render
        response.rendering_attrs = [*response.rendering_attrs, "render"]  # It is not pickled.

    def remember(self, state: object, rendered: Rendered) -> None:
        self._known.append((state, rendered))

    def state(self) -> object:
        """All that the body depends on, in a form that later changes do not reach."""
        raise NotImplementedError

    def finish_body(self, body: bytes) -> bytes:
        raise NotImplementedError

    def reused(self) -> None:
        """The response has taken on a remembered rendering."""

    def rendered_otherwise(self, response: Any, headers: HeaderChanges, state: object) -> None:
        """The client gets something else than what was remembered."""

    def _render(self) -> Any:
        response = self.response
        if response.is_rendered:
            return response
        state = self.state()
        headers_before = dict(response.items())
        known = next((rendered for seen, rendered in self._known if seen == state), None)
        if known:
            _take_on(response, known)
            self.reused()
        else:
            response.content = self.finish_body(_body_of(response))
        callbacks = response._post_render_callbacks
        response = _call_back(callbacks[: self._views_callbacks], response)
        if self._views_callbacks or not known:
            self.rendered_otherwise(response, _changes(headers_before, response), state)
        return _call_back(callbacks[self._views_callbacks :], response)


def is_late(response: Any) -> bool:
    """Whether Django gives it to template-response middleware, and then renders it."""
    return callable(getattr(response, "render", None))


def has_djangos_render(response: Any) -> bool:
    return getattr(response.render, "__func__", None) is SimpleTemplateResponse.render


def has_callbacks(response: Any) -> bool:
    return bool(response._post_render_callbacks)


def draft_of(response: Any) -> Any:
    """A copy that can be rendered while the response stays as it is. They share their data."""
    draft = object.__new__(type(response))  # `copy.copy` refuses an unrendered response.
    vars(draft).update(vars(response))
    draft.headers = type(response.headers)(response.headers)
    draft._post_render_callbacks = []
    if hasattr(response, "renderer_context"):
        draft.renderer_context = copy.copy(response.renderer_context)
    return draft


def render_draft(draft: Any) -> Rendered:
    headers_before = dict(draft.items())
    body = _body_of(draft) if has_djangos_render(draft) else draft.render().content
    return Rendered(body, draft.status_code, _changes(headers_before, draft))


def discard(response: Any) -> None:
    """For a response that will not be sent. A decorator may have left its cleanup to a callback."""
    if isinstance(response, SimpleTemplateResponse) and not response.is_rendered:
        response.content = b""
        _call_back(response._post_render_callbacks, response)  # type: ignore[attr-defined]


def hide_from_middleware(page: Any) -> None:
    """Template-response middleware has had this page, and must not get it again.

    Django asks once for a response's `render` to decide that. So the page denies having one the
    first time that it is asked, and is of its own class again from then on.
    """
    own_class = type(page)

    def deny_once(self: Any) -> None:
        self.__class__ = own_class
        raise AttributeError("render")

    page.__class__ = type(own_class.__name__, (own_class,), {"render": property(deny_once)})


def with_changes(headers: dict[str, str], changes: HeaderChanges) -> dict[str, str]:
    merged = {**headers, **changes}
    return {name: value for name, value in merged.items() if value is not None}


def _body_of(response: Any) -> bytes:
    content = response.rendered_content
    if isinstance(content, bytes):
        return content
    return HttpResponse(content, charset=response.charset).content


def _take_on(response: Any, rendered: Rendered) -> None:
    response.status_code = rendered.status
    for name, value in rendered.headers.items():
        if value is None:
            del response[name]
        else:
            response[name] = value
    response.content = rendered.body


def _changes(headers_before: dict[str, str], response: Any) -> HeaderChanges:
    headers = dict(response.items())
    names = {**headers_before, **headers}
    return {
        name: headers.get(name) for name in names if headers.get(name) != headers_before.get(name)
    }


def _call_back(callbacks: Iterable[Callable[[Any], Any]], response: Any) -> Any:
    for callback in callbacks:
        replacement = callback(response)
        if replacement is not None:
            response = replacement
    return response
