"""What an operator may have meant by text that came through a chat, a log or a JSON document."""

import unicodedata
from contextlib import suppress
from uuid import UUID

from .._text import storable

_QUOTES = "\"'`()[]<>*\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"
_PUNCTUATION = ".,;:!?\u2026"
_MAX_LAYERS = 10


def readings(term: str) -> list[str]:
    """The text as it stands, then with one wrapping after another taken off.

    Each is kept, since a key may itself end in a stop or a quote.
    """
    found = [storable(term.strip())]
    text = "".join(each for each in found[0] if unicodedata.category(each) != "Cf").strip()
    for _layer in range(_MAX_LAYERS):
        if not text:
            break
        found.append(text)
        text = _unwrapped(text).strip()
    return list(dict.fromkeys(found))


def _unwrapped(text: str) -> str:
    if text[-1] in _PUNCTUATION:
        return text[:-1]
    return text[text[0] in _QUOTES : len(text) - (text[-1] in _QUOTES)]


def uuids(texts: list[str]) -> set[UUID]:
    found = set()
    for text in texts:
        with suppress(ValueError):
            found.add(UUID(text))
    return found


def spellings(texts: list[str]) -> set[str]:
    """The texts in either case, and a UUID with and without its dashes."""
    forms = {*texts, *(form for each in uuids(texts) for form in (str(each), each.hex))}
    return {spelt for form in forms for spelt in (form, form.lower(), form.upper())}
