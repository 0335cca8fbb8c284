"""DRF's `Response`, which leaves the view unrendered, at first and on a replay."""

import hashlib
import json
from dataclasses import replace
from typing import Any, NamedTuple

from rest_framework.renderers import BrowsableAPIRenderer, JSONRenderer
from rest_framework.response import Response
from rest_framework.serializers import BaseSerializer, ListSerializer
from rest_framework.utils.serializer_helpers import ReturnDict, ReturnList

from .._http import contexts, rendering, stored_responses
from .._http.keeping import Keeper, with_meta
from .._http.rendering import HeaderChanges, Rendered, Rendering
from .._http.stored_responses import DATA_IN_BODY, StoredResponse
from .._text import dotted_name
from . import drf_data


class _State(NamedTuple):
    """All that a body depends on."""

    # A digest of the data and the status. None if the data cannot be written down.
    data: str | None
    renderer: type
    options: list[object]


def keep(response: Any, keeper: Keeper) -> Any:
    """Returns the response to send."""
    if not (isinstance(response, Response) and rendering.has_djangos_render(response)):
        return keeper.keep(response)
    data = drf_data.encode(response.data, response.status_code)
    if data and drf_data.is_too_large(data):
        # Tags, or another renderer, may make the body far smaller than this text.
        is_body_as_large = drf_data.is_plain(data) and _is_rendered_by_drf_alone(response)
        data = None
        if is_body_as_large and not response.is_rendered:
            _keep_only_status(response, keeper)
            return response
    if isinstance(response.accepted_renderer, BrowsableAPIRenderer):
        _keep_behind_page(response, data, keeper)
        return response
    # What a callback does with the rendered bytes could not be done again for a replay.
    if data is None or rendering.has_callbacks(response):
        return keeper.keep(response)
    _keep_data(response, data, keeper)
    return response


def _keep_only_status(response: Response, keeper: Keeper) -> None:
    """The draft only shows that the data can be rendered. Keeping it would cost its memory."""
    keeper.label(response)
    rendering.render_draft(rendering.draft_of(response))
    keeper.store_status(response.status_code)
    _UnstoredRendering(response, keeper.meta_id)


def _keep_behind_page(page: Any, data: str | None, keeper: Keeper) -> None:
    """A page of the browsable API holds a CSRF token, so the data that it displays is stored."""
    keeper.label(page)
    if data is None:
        keeper.store_status(page.status_code)
        return
    view = page.renderer_context["view"]
    draft = rendering.draft_of(page)
    draft.data = drf_data.decode(data) if page.is_rendered else page.data
    draft._is_rendered = False
    draft.accepted_renderer = page.accepted_renderer.get_default_renderer(view) or JSONRenderer()
    draft.accepted_media_type = draft.accepted_renderer.media_type
    _keep_data(draft, data, keeper)
    page.data = draft.data


def _keep_data(response: Any, data: str, keeper: Keeper) -> None:
    keeper.label(response)
    is_meta_ours = not (isinstance(response.data, dict) and "meta" in response.data)
    draft = rendering.draft_of(response)
    if response.is_rendered:
        rendered = Rendered(response.content, response.status_code, {})
    else:
        rendered = rendering.render_draft(draft)
    serializer = getattr(response.data, "serializer", None)
    data_after_rendering = _data_if_changed(draft, data, response.status_code)
    if data_after_rendering is not None:
        # The code around the view has yet to see the data, as it was before the renderer.
        response.data = _with_serializer(drf_data.decode(data), serializer)
    is_in_body = drf_data.parses_back(rendered.body, data) and (is_meta_ours or not keeper.meta_id)
    rendered = rendered._replace(body=with_meta(draft, rendered.body, keeper.meta_id))
    stored = StoredResponse(
        status=rendered.status,
        headers=stored_responses.headers_of(draft),
        body=rendered.body,
        class_name="" if type(response) is Response else dotted_name(response),
        attributes=stored_responses.attributes_of(response),
        data=DATA_IN_BODY if is_in_body else data,
        serializer=_class_name_of(serializer),
        data_after_rendering=data_after_rendering or "",
        meta=bool(keeper.meta_id),
        status_at_edge=0 if rendered.status == response.status_code else response.status_code,
        is_rendered=response.is_rendered,
    )
    keeper.store(stored)
    if response.is_rendered:
        response.content = rendered.body
    first = _FirstRendering(response, keeper, stored, data)
    first.remember(_state(response, data), rendered)


def _data_if_changed(draft: Any, data: str, status: int) -> str | None:
    """None unless the renderer has changed the data. Empty if it can no longer be written down."""
    if _is_rendered_by_drf_alone(draft):
        return None
    data_now = drf_data.encode(draft.data, status) or ""
    return None if data_now == data else data_now


def _is_rendered_by_drf_alone(response: Any) -> bool:
    return type(response) is Response and type(response.accepted_renderer) is JSONRenderer


def _class_name_of(serializer: Any) -> str:
    of_one = serializer.child if isinstance(serializer, ListSerializer) else serializer
    return dotted_name(of_one) if isinstance(of_one, BaseSerializer) else ""


def _with_serializer(data: Any, serializer: Any) -> Any:
    if serializer is None or not isinstance(data, dict | list):
        return data
    kind = ReturnDict if isinstance(data, dict) else ReturnList
    return kind(data, serializer=serializer)


def replay(stored: StoredResponse, command_id: str, view: Any, request: Any) -> Response:
    data = _data_of(stored)
    response: Any = Response(_with_serializer(data, _serializer_of(stored, data, view, request)))
    stored_responses.take_on(response, stored)
    response.status_code = stored.status_at_edge or stored.status
    set_renderer(response, view, request)
    _use_first_renderer(response, view)
    text = drf_data.encode(response.data, response.status_code, stored.data)
    again = _DataRendering(response, stored, text or "", command_id if stored.meta else None)
    state = _state(response, text)
    rendered = Rendered(stored.body, stored.status, {})
    again.remember(state, rendered)
    # Outer code changed the first response's data. If it does so again, the bytes are known too.
    if stored.changed_data and not stored.data_after_rendering:
        again.remember(state._replace(data=stored.changed_data), rendered)
    if stored.is_rendered:
        response.render()
    return response


def _serializer_of(stored: StoredResponse, data: Any, view: Any, request: Any) -> Any:
    """Middleware may ask the data's serializer what to mask. This one has no instance."""
    cls = stored.serializer and stored_responses.class_named(stored.serializer, BaseSerializer)
    if not cls:
        return None
    context = {"request": request, "view": view, "format": view.format_kwarg}
    serializer = object.__new__(cls)  # Its own `__init__` may need arguments that we do not know.
    BaseSerializer.__init__(serializer, context=context)
    if isinstance(data, list):
        return ListSerializer(child=serializer, context=context)
    return serializer


def set_renderer(response: Any, view: Any, request: Any) -> None:
    """As `finalize_response` does, for a response that is made after that has run."""
    response.accepted_renderer = request.accepted_renderer
    response.accepted_media_type = request.accepted_media_type
    response.renderer_context = view.get_renderer_context()


def _use_first_renderer(response: Any, view: Any) -> None:
    """A replay has the format of the first response, whatever the retry's `Accept` says."""
    media_type = response.get("Content-Type", "").partition(";")[0]
    if response.accepted_renderer.media_type == media_type:
        return
    renderers = [each for each in view.get_renderers() if each.media_type == media_type]
    if renderers or isinstance(response.accepted_renderer, BrowsableAPIRenderer):
        response.accepted_renderer = renderers[0] if renderers else JSONRenderer()
        response.accepted_media_type = response.accepted_renderer.media_type


def _data_of(stored: StoredResponse) -> Any:
    if stored.data != DATA_IN_BODY:
        return drf_data.decode(stored.data)
    data = json.loads(stored.body)
    if stored.meta and isinstance(data, dict):
        data.pop("meta", None)
    return data


def _state(response: Any, data: str | None) -> _State:
    options = [response.accepted_media_type, response.content_type, response.template_name]
    options.append(contexts.outline_of_renderer_context(response))
    if not _is_rendered_by_drf_alone(response):
        # A renderer can read these. Django's own mark is only for its middleware.
        attributes = stored_responses.attributes_of(response)
        attributes.pop("xframe_options_exempt", None)
        options.append(attributes)
    digest = None
    if data is not None:
        text = f"{response.status_code} {data}"
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return _State(digest, type(response.accepted_renderer), options)


class _UnstoredRendering(Rendering):
    def __init__(self, response: Any, meta_id: str | None) -> None:
        super().__init__(response)
        self._meta_id = meta_id

    def state(self) -> None:
        return None

    def finish_body(self, body: bytes) -> bytes:
        return with_meta(self.response, body, self._meta_id)


class _DataRendering(Rendering):
    def __init__(
        self, response: Any, stored: StoredResponse, data: str, meta_id: str | None
    ) -> None:
        super().__init__(response)
        self._stored = stored
        self._data = data
        self._meta_id = meta_id

    def reused(self) -> None:
        if self._stored.data_after_rendering:
            serializer = getattr(self.response.data, "serializer", None)
            data = drf_data.decode(self._stored.data_after_rendering)
            self.response.data = _with_serializer(data, serializer)

    def state(self) -> _State:
        response = self.response
        return _state(response, drf_data.encode(response.data, response.status_code, self._data))

    def finish_body(self, body: bytes) -> bytes:
        return with_meta(self.response, body, self._meta_id)


class _FirstRendering(_DataRendering):
    """If the data is changed, the bytes that go out are stored beside it.

    A replay's data has no model instance behind it, so middleware or the renderer may make
    something else of it. It then still gets these bytes.
    """

    def __init__(self, response: Any, keeper: Keeper, stored: StoredResponse, data: str) -> None:
        super().__init__(response, stored, data, keeper.meta_id)
        self._keeper = keeper
        self._status_at_edge = response.status_code
        self._renderer = type(response.accepted_renderer)

    def rendered_otherwise(self, response: Any, headers: HeaderChanges, state: object) -> None:
        assert isinstance(state, _State)
        if state.renderer is self._renderer:
            amended = replace(
                self._stored,
                status=response.status_code,
                status_at_edge=self._status_at_edge,
                headers=rendering.with_changes(self._stored.headers, headers),
                body=response.content,
                data=self._data,
                changed_data=state.data or "",
            )
            self._keeper.store(amended)
