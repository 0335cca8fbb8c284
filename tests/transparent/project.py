"""The parts that layers choose, and of which an adapter then builds a view."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rest_framework.parsers import JSONParser
from rest_framework.renderers import JSONRenderer
from rest_framework.response import Response
from rest_framework.views import exception_handler

from .stacks import Stack

CARD = "4242424242424242"
# Django does not compress a short body.
NOTE = "Thank you. " * 20


@dataclass
class Project:
    stack: Stack

    # The request
    content_type: str = "application/json"
    body: dict = field(default_factory=lambda: {"amount": 10})

    # The response. Each filler takes the data, and each finisher takes the response.
    make_data: Callable = dict
    fillers: list = field(default_factory=list)
    finishers: list = field(default_factory=list)
    response_class: type = Response
    uses_template: bool = False

    # The view
    base: type | None = None
    mixins: list = field(default_factory=list)
    last_mixins: list = field(default_factory=list)
    members: dict = field(default_factory=dict)
    class_keywords: dict = field(default_factory=dict)
    class_decorators: list = field(default_factory=list)
    actions: dict | None = None
    permissions: list = field(default_factory=list)
    parser: type = JSONParser
    renderer: type = JSONRenderer
    renderer_mixins: list = field(default_factory=list)
    exception_handler: Callable = exception_handler
    ninja_exception_handlers: dict = field(default_factory=dict)

    # Decorators: below `@idempotent`, between it and the framework, and in `urls.py`.
    inside: list = field(default_factory=list)
    above: list = field(default_factory=list)
    outside: list = field(default_factory=list)
    middleware: list = field(default_factory=list)
