"""A call's arguments as a key and a fingerprint. Both are stored, and may never change."""

import inspect
from collections.abc import Mapping
from datetime import date, datetime
from typing import Any
from uuid import UUID

from django.db.models import Model

from .. import _ids
from .._core.canonical import MAX_DEPTH, TooDeep, canonical, sha256


def key_parts(key: object) -> list[str]:
    return [_as_text(part) for part in (key if isinstance(key, tuple) and key else [key])]


def _as_text(part: object) -> str:
    if isinstance(part, str) and part:
        return _ids.normalised(str.__str__(part))  # An enum's value, and not its name.
    if isinstance(part, int) and not isinstance(part, bool):
        return str(int(part))
    if isinstance(part, UUID | date) and not isinstance(part, datetime):
        return str(part)
    raise ValueError(
        "key= must give a string that is not empty, an integer, a UUID or a date, or a tuple of "
        f"them. It gave {'an empty' if part in ('', ()) else 'a'} {type(part).__name__}."
    )


def by_name(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Without those at their default, so that a new optional parameter changes no fingerprint."""
    given = signature.bind(*args, **kwargs).arguments
    parameters = signature.parameters
    return {n: each for n, each in given.items() if not _is_default(each, parameters[n].default)}


def _is_default(value: object, default: object) -> bool:
    return value is default or (type(value) is type(default) and (value == default) is True)


def fingerprint(data: object) -> str:
    try:
        return "f1:" + sha256([canonical(_comparable(data, 0)).encode()])
    except (TypeError, TooDeep) as error:
        cause = str(error).partition(".")[0] or "They are nested too deeply"
        raise TypeError(
            f"This call's arguments cannot be compared. {cause}. "
            "Give once() a fingerprint=, a callable that gives plain data in their place."
        ) from None


def _comparable(value: object, depth: int) -> object:
    if depth > MAX_DEPTH:
        raise TooDeep
    if isinstance(value, Model):
        if value.pk is None:
            raise TypeError(f"An unsaved {type(value).__name__} has no primary key.")
        return [(value._meta.concrete_model or value)._meta.label_lower, value.pk]
    if isinstance(value, list | tuple):
        return [_comparable(item, depth + 1) for item in value]
    if isinstance(value, Mapping) and not hasattr(value, "lists"):
        return {name: _comparable(item, depth + 1) for name, item in value.items()}
    return value
