"""Small helpers for text, which every layer uses."""

from functools import lru_cache
from typing import Any


def storable(value: Any) -> Any:
    """Text or JSON data, with what databases refuse (NUL, unpaired surrogates) spelled out."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode().replace("\0", r"\x00")
    if isinstance(value, dict):
        return {storable(name): storable(item) for name, item in value.items()}
    if isinstance(value, list):
        return [storable(item) for item in value]
    return value


def dotted_name(thing: Any) -> str:
    """The dotted path of a class or a function, or of an instance's class."""
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return f"{named.__module__}.{named.__qualname__}".removeprefix("builtins.")


@lru_cache(maxsize=64)
def is_json(media_type: str) -> bool:
    bare = media_type.partition(";")[0].strip().lower()
    return bare == "application/json" or bare.endswith("+json")
