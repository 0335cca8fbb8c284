"""Dataclasses, enums, named tuples and Pydantic's models, which are stored by their annotations."""

import dataclasses
import inspect
import json
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from types import SimpleNamespace, UnionType
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder

NO_ANNOTATION = inspect.Parameter.empty
_NO_DEFAULT = object()


def needs_annotation(kind: object) -> bool:
    if not isinstance(kind, type):
        return False
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return issubclass(kind, Enum) or is_named_tuple or has_fields(kind)


def has_fields(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "model_fields")


def mentions_a_class(annotation: object) -> bool:
    """One that needs an annotation, at any depth: `list[Charge] | None` does."""
    if needs_annotation(typing.get_origin(annotation) or annotation):
        return True
    parts = list(typing.get_args(annotation))
    if typing.is_typeddict(annotation):
        parts += [part for part in annotation.__annotations__.values() if part is not annotation]
    return any(isinstance(part, Enum) or mentions_a_class(part) for part in parts)


# Finding an annotation


def of_result(function: Callable[..., Any]) -> object:
    if isinstance(function, type):
        return function
    try:
        return _resolved(inspect.signature(function).return_annotation, function)
    except ValueError:  # Some built-in functions have no signature.
        return NO_ANNOTATION


def of_argument(function: Callable[..., Any], place: int | str) -> object:
    """`place` is the argument's position or its keyword."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if isinstance(place, int):
            is_its = position == place or parameter.kind == parameter.VAR_POSITIONAL
        else:
            is_its = parameter.name == place or parameter.kind == parameter.VAR_KEYWORD
        if is_its:
            return _resolved(parameter.annotation, function)
    return NO_ANNOTATION


def _resolved(annotation: object, function: Callable[..., Any]) -> object:
    """Each is resolved alone, since another may name what is imported only for type checkers."""
    if annotation is NO_ANNOTATION:
        return annotation
    while isinstance(function, partial):
        function = function.func
    return _evaluated(annotation, getattr(inspect.unwrap(function), "__globals__", {}))


def _evaluated(annotation: object, names: dict[str, Any]) -> object:
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, names, include_extras=True)["value"]
    except NameError:
        return NO_ANNOTATION


# Storing and reading. Pydantic's messages quote the value, so none is passed on.


def dump(value: object, annotation: object) -> Any:
    """Raises `TypeError` unless it would come back equal, and of the same types."""
    adapter = _adapter(annotation)
    try:
        data = adapter.dump_python(
            value, mode="json", round_trip=True, by_alias=False, warnings="error"
        )
    except (AttributeError, TypeError, ValueError):
        raise TypeError(_cannot_store(value, f"it is not a {_name_of(annotation)}")) from None
    try:
        place = _difference(value, load(data, annotation), "it")
    except TypeError as error:
        raise TypeError(_cannot_store(value, f"it could not be read again. {error}")) from None
    if place:
        raise TypeError(_cannot_store(value, f"{place} would come back changed"))
    return data


def load(data: Any, annotation: object, unset: Mapping[str, list[str]] | None = None) -> Any:
    if annotation is NO_ANNOTATION:
        raise TypeError("A stored value needs the annotation that its function no longer has.")
    value = _validated(data, annotation)
    if unset:
        for place, member in walk(value):
            if place in unset and hasattr(member, "model_fields_set"):
                member.model_fields_set.difference_update(unset[place])
    return value


def _validated(data: Any, annotation: object) -> Any:
    adapter = _adapter(annotation)
    try:
        text = json.dumps(data, cls=DjangoJSONEncoder)
        return adapter.validate_json(text, by_alias=False, by_name=True)
    except ValueError as error:
        problems = error.errors() if hasattr(error, "errors") else []
        kinds = ", ".join(sorted({problem["type"] for problem in problems}))
    raise TypeError(f"A stored value does not fit {_name_of(annotation)} ({kinds}).")


def load_if_it_fits(data: Any, annotation: object) -> Any:
    """For a result that a person wrote. It stays as it is unless it fits exactly one class."""
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    choices = typing.get_args(annotation) if is_union else [annotation]
    fitting = []
    for choice in filter(mentions_a_class, choices):
        with suppress(TypeError):
            fitting.append(load(data, choice))
    return fitting[0] if len(fitting) == 1 else data


def unset_fields(value: object) -> dict[str, list[str]]:
    """All fields are stored, yet `model_dump(exclude_unset=True)` must still leave these out."""
    unset = {}
    for place, member in walk(value):
        if hasattr(type(member), "model_fields_set"):
            unset[place] = sorted(type(member).model_fields.keys() - member.model_fields_set)
    return {place: names for place, names in unset.items() if names}


def walk(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """The value and all that it holds, each with its place."""
    yield place, value
    members: Iterable[tuple[object, Any]] = ()
    if has_fields(type(value)):
        members = [(name, member) for name, member, _default in _fields(value)]
    elif isinstance(value, Mapping):
        members = enumerate(value.values())
    elif isinstance(value, list | tuple):
        members = enumerate(value)
    for name, member in members:
        yield from walk(member, f"{place}/{name}")


def _adapter(annotation: object) -> Any:
    try:
        hash(annotation)
    except TypeError:  # `Annotated` may hold anything.
        return _new_adapter(annotation)
    # `A | B` equals `B | A`, yet their adapters prefer different classes.
    return _cached_adapter(annotation, repr(annotation))


@lru_cache(maxsize=256)
def _cached_adapter(annotation: object, spelling: str) -> Any:
    return _new_adapter(annotation)


def _new_adapter(annotation: Any) -> Any:
    try:
        import pydantic
    except ImportError:
        raise TypeError(
            f"A {_name_of(annotation)} is stored through Pydantic. "
            "Install django-idempotency[pydantic]."
        ) from None
    try:
        return pydantic.TypeAdapter(annotation)
    except pydantic.PydanticUserError:
        raise TypeError(f"A {_name_of(annotation)} cannot be stored. Use plain data.") from None


def _cannot_store(value: object, why: str) -> str:
    return f"This {type(value).__name__} cannot be stored, since {why.removesuffix('.')}."


def _name_of(annotation: object) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


def _difference(given: Any, read: Any, place: str) -> str:
    """Where two values first differ, in type or in value. Empty if they do not."""
    if type(given) is not type(read):
        return place
    for name, given_part, read_part in _parts(given, read):
        found = _difference(given_part, read_part, f"{place}{name}")
        if found:
            return found.replace("it.", "its ", 1)
    is_compared_by_parts = dataclasses.is_dataclass(given)
    return "" if is_compared_by_parts or given == read else place


def _parts(given: Any, read: Any) -> Iterator[tuple[str, Any, Any]]:
    if has_fields(type(given)):
        read_fields = {name: value for name, value, _default in _fields(read)}
        for name, value, _default in _fields(given):
            yield f".{name}", value, read_fields.get(name)
    elif isinstance(given, Mapping):
        for pair in zip(given.items(), read.items(), strict=False):
            yield "[...]", *pair
    elif isinstance(given, list | tuple):
        for pair in zip(given, read, strict=False):
            yield "[...]", *pair
    elif isinstance(given, set | frozenset):
        equal_members = {member: member for member in read}
        for member in given:
            yield "[...]", member, equal_members.get(member)


# Comparing calls


def fields_not_at_default(value: Any) -> dict[str, Any]:
    """The others are left out of a fingerprint, so that a deploy may add a field."""
    kind: Any = type(value)
    return {
        name: field_value
        for name, field_value, default in _fields(value)
        if not is_default(field_value, default) or name in _tags_of(kind)
    }


@lru_cache(maxsize=256)
def _tags_of(kind: Any) -> set[str]:
    """The fields that can have only one value. They tell a charge from a refund."""
    if dataclasses.is_dataclass(kind):
        names = vars(sys.modules[kind.__module__]) if kind.__module__ in sys.modules else {}
        annotations = {each.name: _evaluated(each.type, names) for each in dataclasses.fields(kind)}
    else:
        annotations = {name: field.annotation for name, field in kind.model_fields.items()}
    return {
        name
        for name, annotation in annotations.items()
        if typing.get_origin(annotation) is typing.Literal and len(typing.get_args(annotation)) == 1
    }


def as_comparable(field: Any) -> Any:
    """A field may hold more types than an argument may: a set, say, or one of Pydantic's URLs."""
    if isinstance(field, set | frozenset):
        return sorted(field, key=repr)
    # A secret's text is a row of asterisks, which would make all secrets equal.
    if type(field).__module__.startswith("pydantic") and not hasattr(field, "get_secret_value"):
        return field if has_fields(type(field)) else str(field)
    return field


def is_default(value: object, default: object) -> bool:
    if value is default:
        return True
    # An array's `==` gives an array, and not a boolean.
    return type(value) is type(default) and (value == default) is True


def _fields(value: Any) -> Iterator[tuple[str, Any, object]]:
    """Each with its name, its value and its default."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield field.name, getattr(value, field.name), _default_of(field)
        return
    declared = type(value).model_fields
    for name, field_value in value:
        yield name, field_value, _default_of(declared[name]) if name in declared else _NO_DEFAULT


def _default_of(field: Any) -> object:
    # A class, such as `list`, gives the same each time. A function may give the time, or count.
    if isinstance(field.default_factory, type):
        return field.default_factory()
    return field.default
