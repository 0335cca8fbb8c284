"""What a page is rendered from: a copy for its draft, and a way to tell that it has changed."""

from collections import OrderedDict
from typing import Any

# A `TemplateResponse` has the first, and DRF's `Response` the second.
_DATA = ("context_data", "data")
_SETTINGS = ("status_code", "template_name", "using", "accepted_renderer", "content_type")
# Data may hold a cycle, or the whole request.
_MAX_DEPTH = 20


def detach(draft: Any) -> None:
    """Give it containers of its own, so that what is done to the draft does not reach the page."""
    for name in (*_DATA, "template_name"):
        if name in vars(draft):
            setattr(draft, name, _copied(getattr(draft, name), _MAX_DEPTH))


def outline(page: Any) -> object:
    """Two outlines are equal only if no item, and no attribute of an object among them, differs."""
    return [_outline(getattr(page, name, None), _MAX_DEPTH) for name in (*_DATA, *_SETTINGS)]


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
    if depth and issubclass(kind, dict):
        return [(name, _outline(item, depth - 1)) for name, item in dict.items(value)]
    if depth and issubclass(kind, list | tuple):
        return [_outline(item, depth - 1) for item in value]
    return _Leaf(value, {name: _Leaf(item, {}) for name, item in _attributes(value).items()})


def _attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


class _Leaf:
    """Compares without calling the project's `__eq__`, which may run a query."""

    def __init__(self, value: object, attributes: dict[str, "_Leaf"]) -> None:
        self._value = value
        self._attributes = attributes

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Leaf) or self._attributes != other._attributes:
            return False
        kind = type(self._value)
        if issubclass(kind, str | int | float):
            return kind is type(other._value) and self._value == other._value
        return self._value is other._value
