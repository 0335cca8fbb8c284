"""Results and arguments as JSON, from which each comes back with its type."""

import inspect
import json
import math
from collections.abc import Callable
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Model

from .. import _settings
from .._text import dotted_name
from .rows import Result

# The tag is part of the stored format, as in {"$type": "decimal", "value": "1.10"}.
_TAG = "$type"
_READERS: dict[str, Callable[[Any], object]] = {
    "decimal": Decimal,
    "uuid": UUID,
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "dict": dict,
}


def require_plain(function: Callable[..., Any]) -> None:
    """Refuse a function that would return before it has done its work."""
    if _is_lazy(function) or _is_lazy(inspect.unwrap(function)):
        raise ImproperlyConfigured(
            f"{dotted_name(function)} is async or a generator, so it would return before its work "
            "is done. Write it with def and return, and call async code with async_to_sync."
        )


def _is_lazy(function: Callable[..., Any]) -> bool:
    return (
        iscoroutinefunction(function)
        or inspect.isgeneratorfunction(function)
        or inspect.isasyncgenfunction(function)
    )


def encode(value: object) -> bytes:
    """Raises `TypeError` for what would not come back as it was."""
    return json.dumps(_plain(value), separators=(",", ":")).encode()


def given_result(value: object) -> Result:
    """A result that an operator or a reconciler wrote, as it is to be stored."""
    encoded = encode(value)
    if len(encoded) > _settings.max_response_bytes():
        raise ValueError("The result is larger than a stored one may be.")
    return Result(status=None, headers="", body=encoded)


def decode(stored: bytes) -> Any:
    return json.loads(bytes(stored), object_hook=_typed)


def _plain(value: object) -> object:
    match value:
        case None | str() | int():
            return value
        case float() if math.isfinite(value):
            return value
        case Decimal():
            return _tagged("decimal", str(value))
        case UUID():
            return _tagged("uuid", str(value))
        case datetime():
            return _tagged("datetime", value.isoformat())
        case date():
            return _tagged("date", value.isoformat())
        case list() | tuple():
            return [_plain(item) for item in value]
        case dict() if all(isinstance(name, str) for name in value):
            members = {name: _plain(item) for name, item in value.items()}
            if _TAG in members:  # As a JSON object, it would be taken for a tagged value.
                return _tagged("dict", list(members.items()))
            return members
    raise TypeError(_why_not(value))


def _why_not(value: object) -> str:
    if isinstance(value, Model):
        return f"A {type(value).__name__} cannot be stored. Use its primary key."
    if isinstance(value, dict):
        return "A dict can be stored only if all its keys are strings."
    return (
        f"This {type(value).__name__} cannot be stored. Results and arguments may be JSON data, a "
        "Decimal, UUID, date or datetime, or lists and dicts of these."
    )


def _tagged(kind: str, value: object) -> dict[str, object]:
    return {_TAG: kind, "value": value}


def _typed(members: dict[str, Any]) -> object:
    if _TAG not in members:
        return members
    read = _READERS[members[_TAG]]
    return read(members["value"])
