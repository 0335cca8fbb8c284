"""Finding rows from what an operator pasted."""

from __future__ import annotations

from typing import Any

from django.db.models import Q

from .._http import keys
from .._text import storable


def matching(queryset: Any, term: str) -> Any:
    """The rows whose key, command id or request id is exactly this."""
    term = storable(term.strip())
    found = Q()
    # Pasted from JSON or from an IETF header, it comes in quotes.
    for text in {term, term.removeprefix('"').removesuffix('"')}:
        key = keys.normalised(text)
        # `contains` minds case where MySQL's `=` does not.
        found |= Q(key=key, key__contains=key) | Q(request_id=text, request_id__contains=text)
        if keys.fits(text, keys.ANY_UUID):
            found |= Q(command_id=text)
    return queryset.filter(found)
