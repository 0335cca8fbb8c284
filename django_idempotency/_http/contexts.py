"""What a page is rendered from: a copy for its draft, and a way to tell that it has changed."""

from collections import OrderedDict
from types import ModuleType
from typing import Any

from django.db.models import Field
from django.http import HttpRequest
from django.views import View

# A `TemplateResponse` has the first, and DRF's `Response` the second.
_DATA = ("context_data", "data")
_SETTINGS = ("status_code", "template_name", "using", "accepted_renderer", "content_type")
# What DRF itself puts into a renderer's context.
_USUAL_CONTEXT = ("view", "args", "kwargs", "request", "response")
# These lead to the whole project.
_NOT_DATA = (type, ModuleType, Field, HttpRequest, View)
# Data may hold a cycle.
_MAX_DEPTH = 20
# An object counts for this many levels, since each leads to far more than a dictionary does.
_DEPTH_OF_OBJECT = 6


def detach(draft: Any) -> None:
    """Give it containers of its own, so that what is done to the draft does not reach the page."""
    for name in (*_DATA, "template_name"):
        if name in vars(draft):
            setattr(draft, name, _copied(getattr(draft, name), _MAX_DEPTH))


def take_data(page: Any, draft: Any) -> None:
    if "data" in vars(draft):
        page.data = draft.data


def outline(page: Any) -> object:
    """Two outlines are equal only if no item, and no attribute of an object among them, differs."""
    parts = [getattr(page, name, None) for name in (*_DATA, *_SETTINGS)]
    return [_outline(parts, _MAX_DEPTH), outline_of_renderer_context(page)]


def outline_of_renderer_context(response: Any) -> object:
    """Of what code outside DRF has added to it."""
    context = getattr(response, "renderer_context", {})
    added = {name: value for name, value in context.items() if name not in _USUAL_CONTEXT}
    return _outline(added, _MAX_DEPTH)


def _copied(value: Any, depth: int) -> Any:
    if not (depth and _is_plain_container(value)):
        return value
    items: Any
    if isinstance(value, dict):
        items = {name: _copied(item, depth - 1) for name, item in value.items()}
    else:
        items = [_copied(item, depth - 1) for item in value]
    if hasattr(value, "serializer"):
        return type(value)(items, serializer=value.serializer)
    return type(value)(items)


def _is_plain_container(value: Any) -> bool:
    # By its type, since `isinstance` would evaluate a lazy object.
    if type(value) in (dict, list, OrderedDict):
        return True
    return issubclass(type(value), dict | list) and hasattr(value, "serializer")


def _outline(value: Any, depth: int) -> object:
    kind = type(value)
    if issubclass(kind, str | int | float):
        return kind, value
    if depth <= 0 or issubclass(kind, _NOT_DATA):
        return _Same(value)
    if issubclass(kind, dict):
        return [(name, _outline(item, depth - 1)) for name, item in dict.items(value)]
    if issubclass(kind, list | tuple):
        return [_outline(item, depth - 1) for item in value]
    attributes = _attributes(value).items()
    depth -= _DEPTH_OF_OBJECT
    return _Same(value), [(name, _outline(item, depth)) for name, item in attributes]


def _attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


class _Same:
    """Compares by identity, since the project's own `__eq__` may run a query."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._value is other._value
