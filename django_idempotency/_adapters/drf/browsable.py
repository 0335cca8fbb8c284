"""A page of the browsable API holds a CSRF token, so the data behind it is stored instead."""

from typing import Any

from django.http import HttpResponseBase
from rest_framework.renderers import BrowsableAPIRenderer, JSONRenderer

from ..._http.responses import FinalResponse


def is_browsable_page(response: HttpResponseBase) -> bool:
    return isinstance(getattr(response, "accepted_renderer", None), BrowsableAPIRenderer)


def data_behind(page: Any) -> FinalResponse:
    """The response that a page of the browsable API displays. The page stays unrendered."""
    negotiated = page.accepted_renderer, page.accepted_media_type
    view = page.renderer_context["view"]
    renderer = page.accepted_renderer.get_default_renderer(view) or JSONRenderer()
    page.accepted_renderer, page.accepted_media_type = renderer, renderer.media_type
    response = FinalResponse(page.rendered_content, status=page.status_code, headers=page.headers)
    if not page.has_header("Content-Type"):
        del response["Content-Type"]
    page.accepted_renderer, page.accepted_media_type = negotiated
    return response
