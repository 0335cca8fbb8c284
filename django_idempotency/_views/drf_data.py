"""A DRF response's data as text, from which it comes back as it was."""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.utils.functional import Promise
from rest_framework.exceptions import ErrorDetail

from .. import _settings

# Part of the stored format: {"$type": "decimal", "value": "1.10"}.
_TAG = "$type"
_READERS: dict[str, Callable[[Any], object]] = {
    "bytes": b64decode,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "decimal": Decimal,
    "dict": dict,
    "error": lambda parts: ErrorDetail(*parts),
    "time": time.fromisoformat,
    "timedelta": lambda parts: timedelta(*parts),
    "tuple": tuple,
    "uuid": UUID,
}
# As DRF's own renderer writes by default, so that the text is usually the body itself.
_as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def encode(data: object, status: int, earlier: str = "") -> str | None:
    """None if it holds what cannot come back, such as a model or a queryset.

    `earlier` is what this gave for the data before. The same text needs no second test, and
    neither does one that is too large to be stored.
    """
    # An error's messages are strings with a code, which only the slow way sees.
    if status < 400:
        with suppress(TypeError, ValueError, RecursionError):
            text = _as_json(data)
            needs_no_test = text == earlier or is_too_large(text)
            if is_plain(text) and (needs_no_test or json.loads(text) == data):
                return text
    try:
        return _as_json(_tagged(data))
    except (TypeError, ValueError, RecursionError):
        return None


def is_plain(text: str) -> bool:
    """Whether JSON has a type for each of its values."""
    return _TAG not in text


def is_too_large(text: str) -> bool:
    return len(text) > _settings.max_response_bytes()


def decode(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def parses_back(body: bytes, text: str) -> bool:
    """Whether the body, read as JSON, gives the data of this text."""
    if not is_plain(text):
        return False
    try:
        return body.decode() == text or _as_json(json.loads(body)) == text
    except (ValueError, RecursionError):
        return False


def _tagged(value: object) -> object:
    match value:
        case ErrorDetail():
            return _tag("error", [str(value), value.code])
        case None | str() | int() | float():
            return value
        case Promise():
            return str(value)
        case dict() if _TAG not in value and all(isinstance(name, str) for name in value):
            return {name: _tagged(item) for name, item in value.items()}
        case dict():
            return _tag("dict", [[_tagged(name), _tagged(item)] for name, item in value.items()])
        case list():
            return [_tagged(item) for item in value]
        case tuple():
            return _tag("tuple", [_tagged(item) for item in value])
        case Decimal():
            return _tag("decimal", str(value))
        case UUID():
            return _tag("uuid", str(value))
        case datetime():
            return _tag("datetime", value.isoformat())
        case date():
            return _tag("date", value.isoformat())
        case time():
            return _tag("time", value.isoformat())
        case timedelta():
            return _tag("timedelta", [value.days, value.seconds, value.microseconds])
        case bytes():
            return _tag("bytes", b64encode(value).decode())
    raise TypeError(f"A {type(value).__name__} would not come back.")


def _tag(kind: str, value: object) -> dict[str, object]:
    return {_TAG: kind, "value": value}


def _untagged(members: dict[str, Any]) -> object:
    return _READERS[members[_TAG]](members["value"]) if _TAG in members else members
