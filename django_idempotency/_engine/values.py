"""Results and arguments as JSON, from which each comes back with its type."""

import inspect
import json
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from types import AsyncGeneratorType
from typing import Any, NamedTuple
from uuid import UUID

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Choices, Model
from django.utils.datastructures import MultiValueDict

from .. import _settings
from .._text import dotted_name
from . import annotated
from .annotated import NO_ANNOTATION
from .fingerprints import TOO_DEEP
from .rows import Result

# The tag is part of the stored format, as in {"$type": "decimal", "value": "1.10"}.
_TAG = "$type"
# In place of its headers, a result that a person or a reconciler gave has this.
_GIVEN = "given"
_PLAIN_TYPES = frozenset(
    {type(None), bool, int, float, str, Decimal, UUID, datetime, date, list, tuple, dict}
)
# Their subclasses of those types, such as `SafeString` and `ReturnDict`, stand for the plain ones.
_STAND_IN_PACKAGES = ("django.", "rest_framework.", "freezegun.")
_LAZY_TYPES = (Awaitable, Future, AsyncGeneratorType)
# Their iterators, such as generators and `map`, work only when they are read.
_LAZY_MODULES = ("builtins", "itertools")


class NotDone(TypeError):
    """The value stands for work that has yet to be done."""


class _Leniency(Enum):
    """The classes that give their plain values, if no annotation names a class."""

    NONE = ()
    OF_ARGUMENTS = (Choices,)
    # A result is given back as it is stored, even to the first call.
    OF_RESULTS = (Choices, dict, list)


class _Annotated(NamedTuple):
    """JSON data that is to be read by an annotation. It names no class."""

    data: Any
    # By the place of each of Pydantic's models, the fields that were not given.
    unset: dict[str, list[str]]


_READERS: dict[str, Callable[[Any], object]] = {
    "decimal": Decimal,
    "uuid": UUID,
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "dict": dict,
    "annotated": lambda parts: _Annotated(*parts),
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


# Results


def encode_result(value: object, function: Callable[..., Any]) -> bytes:
    """Raises `TypeError` for what would not come back as it was."""
    return _as_json(_storable(value, lambda: annotated.of_result(function), _Leniency.OF_RESULTS))


def decode_result(result: Result, function: Callable[..., Any] | None) -> Any:
    """Without its function, a value that needs an annotation comes back as JSON data."""
    value = _from_json(result.body or b"")
    if function is None:
        return value.data if isinstance(value, _Annotated) else value
    if isinstance(value, _Annotated):
        return annotated.load(value.data, annotated.of_result(function), value.unset)
    if result.headers == _GIVEN:
        return annotated.load_if_it_fits(value, annotated.of_result(function))
    return value


def given_result(value: object) -> Result:
    """A result that an operator or a reconciler wrote, as it is to be stored."""
    if annotated.needs_annotation(type(value)):
        value = annotated.dump(value, type(value))
    encoded = encode_plain(value)
    if len(encoded) > _settings.max_response_bytes():
        raise ValueError("The result is larger than a stored one may be.")
    return Result(status=None, headers=_GIVEN, body=encoded)


# Arguments


def encode_arguments(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> bytes:
    """Raises `TypeError` for what would not come back as it was."""

    def storable(place: int | str, value: object) -> object:
        return _storable(
            value, lambda: annotated.of_argument(function, place), _Leniency.OF_ARGUMENTS
        )

    named = {name: storable(name, value) for name, value in kwargs.items()}
    return _as_json([[storable(*each) for each in enumerate(args)], _as_object(named)])


def decode_arguments(
    function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """They have been through `decode`."""

    def typed(place: int | str, value: object) -> object:
        if isinstance(value, _Annotated):
            return annotated.load(value.data, annotated.of_argument(function, place), value.unset)
        return value

    named = {name: typed(name, value) for name, value in kwargs.items()}
    return [typed(*each) for each in enumerate(args)], named


def encode_plain(value: object) -> bytes:
    return _as_json(_storable(value, lambda: NO_ANNOTATION, _Leniency.OF_RESULTS))


def decode(stored: str) -> Any:
    return _from_json(stored.encode())


def require_comparable(value: object) -> None:
    """Of a step's arguments, which are not stored, but must compare alike in every attempt."""
    if annotated.needs_annotation(type(value)):
        return
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            require_comparable(item)
    else:
        _plain_scalar(value)


# One value


def _as_json(storable: object) -> bytes:
    return json.dumps(storable, separators=(",", ":")).encode()


def _from_json(stored: bytes) -> Any:
    return json.loads(bytes(stored), object_hook=_typed)


def _storable(value: object, find_annotation: Callable[[], object], leniency: _Leniency) -> object:
    try:
        with suppress(TypeError):
            # The plain types pass through no adapter, whatever the annotation says.
            return _plain(value, _Leniency.NONE)
        _require_no_iterator(value)
        return _lenient_or_annotated(value, find_annotation(), leniency)
    except RecursionError:
        raise TypeError(f"These values cannot be compared or stored. {TOO_DEEP}.") from None


def _lenient_or_annotated(value: object, annotation: object, leniency: _Leniency) -> object:
    if annotation is NO_ANNOTATION or isinstance(value, Model):
        return _plain(value, leniency)
    if not annotated.mentions_a_class(annotation):
        with suppress(TypeError):
            return _plain(value, leniency)
    data = _plain(annotated.dump(value, annotation), _Leniency.NONE)
    return _tagged("annotated", [data, annotated.unset_fields(value)])


def _require_no_iterator(value: object) -> None:
    """An adapter would use one up."""
    members = [member for _place, member in annotated.walk(value)]
    iterators = [member for member in members if isinstance(member, Iterator)]
    for member in members:
        is_lazy = isinstance(member, Iterator) and type(member).__module__ in _LAZY_MODULES
        if is_lazy or isinstance(member, _LAZY_TYPES):
            raise NotDone(
                f"This {type(member).__name__} cannot be stored, since its work has not been done. "
                "Wait for it, and use what it gives."
            )
    if iterators:
        raise TypeError(f"This {type(iterators[0]).__name__} cannot be stored. Read it first.")


def _plain(value: object, leniency: _Leniency) -> object:
    if type(value) not in _PLAIN_TYPES:
        if not (isinstance(value, leniency.value) or _is_stand_in(type(value))):
            raise TypeError(_why_not(value))
        if isinstance(value, Choices):
            value = value.value
    if isinstance(value, list | tuple):
        return [_plain(item, leniency) for item in value]
    if not isinstance(value, dict):
        return _plain_scalar(value)
    if not all(isinstance(name, str) for name in value):
        raise TypeError("A dict can be stored only if all its keys are strings.")
    return _as_object(
        {_plain(name, leniency): _plain(item, leniency) for name, item in value.items()}
    )


def _as_object(members: dict[Any, object]) -> object:
    if _TAG in members:  # As a JSON object, it would be taken for a tagged value.
        return _tagged("dict", list(members.items()))
    return members


def _is_stand_in(kind: type) -> bool:
    if issubclass(kind, MultiValueDict) or annotated.needs_annotation(kind):
        return False
    return kind is OrderedDict or kind.__module__.startswith(_STAND_IN_PACKAGES)


def _plain_scalar(value: object) -> object:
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
    raise TypeError(_why_not(value))


def _why_not(value: object) -> str:
    name = type(value).__name__
    if isinstance(value, Model):
        return f"A {name} cannot be stored. Use its primary key."
    if isinstance(value, MultiValueDict):
        return f"A {name} cannot be stored. Use its dict(), or dict(it.lists())."
    if type(value) is dict:
        return "A dict can be stored only if all its keys are strings."
    if annotated.needs_annotation(type(value)):
        return f"This {name} cannot be stored without an annotation that names its type."
    return (
        f"This {name} cannot be stored. Results and arguments may be JSON data, a Decimal, UUID, "
        "date or datetime, or lists and dicts of these. Other types need an annotation."
    )


def _tagged(kind: str, value: object) -> dict[str, object]:
    return {_TAG: kind, "value": value}


def _typed(members: dict[str, Any]) -> object:
    if _TAG not in members:
        return members
    read = _READERS[members[_TAG]]
    return read(members["value"])
