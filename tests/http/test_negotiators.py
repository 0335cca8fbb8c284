"""A project's negotiator may have no answer for a view that never parses."""

import pytest
from rest_framework.negotiation import BaseContentNegotiation

from tests.support.api import replayed

pytestmark = pytest.mark.any_database


class RenderersOnly(BaseContentNegotiation):
    def select_renderer(self, request, renderers, format_suffix=None):
        return renderers[0], renderers[0].media_type


class FirstParser(RenderersOnly):
    def select_parser(self, request, parsers):
        return parsers[0]


@pytest.mark.parametrize("body", [b"", b"{}"])
@pytest.mark.parametrize("negotiator", [RenderersOnly, FirstParser])
def test_a_body_that_is_never_parsed_needs_no_parser(mode, serve, alice, negotiator, body):
    handler = serve(view={"content_negotiation_class": negotiator, "parser_classes": []})
    first, retry = alice.post(body), alice.post(body)
    assert (first.status_code, replayed(retry), handler.runs) == (201, True, 1)
