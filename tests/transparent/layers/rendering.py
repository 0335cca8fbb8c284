"""Renderers and parsers."""

from itertools import count

from rest_framework.parsers import JSONParser
from rest_framework.renderers import TemplateHTMLRenderer

from tests.app.models import Entry

from ..handlers import Template
from ..trace import Hook, Place
from .registry import layer, on_drf, on_ninja

_nonces = count()


def next_nonce():
    return f"nonce-{next(_nonces):08}"


@layer(on_drf)
def renderer_wraps(project):
    class Mixin:
        def render(self, data, media_type=None, context=None):
            envelope = {"code": context["response"].status_code, "body": data}
            return super().render(envelope, media_type, context)

    project.renderer_mixins.append(Mixin)


@layer(on_drf)
def renderer_pops_data(project):
    class Mixin:
        def render(self, data, media_type=None, context=None):
            if isinstance(data, dict):
                data = {"message": data.pop("note", None), "rest": data}
            return super().render(data, media_type, context)

    project.renderer_mixins.append(Mixin)


@layer(on_drf)
def renderer_sets_status(project):
    class Mixin:
        def render(self, data, media_type=None, context=None):
            response = context["response"]
            envelope = {"succeeded": response.status_code < 400, "body": data}
            response.status_code = 200
            return super().render(envelope, media_type, context)

    project.renderer_mixins.append(Mixin)


@layer(on_drf)
def renderer_sets_header(project):
    class Mixin:
        def render(self, data, media_type=None, context=None):
            context["response"]["X-Rendered-For"] = type(context["view"]).__name__
            return super().render(data, media_type, context)

    project.renderer_mixins.append(Mixin)


@layer(on_drf)
def renderer_adds_nonce(project):
    class Mixin:
        def render(self, data, media_type=None, context=None):
            return super().render({"at": next_nonce(), "body": data}, media_type, context)

    project.renderer_mixins.append(Mixin)


@layer(on_ninja)
def ninja_renderer_adds_nonce(project):
    class Mixin:
        def render(self, request, data, *, response_status):
            envelope = {"at": next_nonce(), "body": data}
            return super().render(request, envelope, response_status=response_status)

    project.renderer_mixins.append(Mixin)


def add_model(data):
    data["entry"] = Entry(pk=7)


@layer(on_drf)
def template_renderer(project):
    class Renderer(TemplateHTMLRenderer):
        def get_template_names(self, response, view):
            return []

        def resolve_template(self, template_names):
            return Template()

        def get_template_context(self, data, renderer_context):
            return {"data": data}

    project.renderer = Renderer
    project.fillers.append(add_model)


@layer(lambda stack: stack.is_django)
def template_response(project):
    project.uses_template = True
    project.fillers.append(add_model)


@layer(on_drf)
def parser_converts(project):
    class Parser(JSONParser):
        def parse(self, stream, media_type=None, parser_context=None):
            Hook(Place.PARSER, "parser").note()
            parsed = super().parse(stream, media_type, parser_context)
            return {"amount": parsed["amount"] * 100}

    project.parser = Parser
