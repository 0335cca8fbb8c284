"""Walks a whole table by its primary key, in statements that each take a moment."""

from collections.abc import Iterator
from typing import Any


def in_ranges(rows: Any, size: int) -> Iterator[Any]:
    """Querysets of about `size` rows, which together hold them all."""
    rest = rows
    while last := list(rest.order_by("pk").values_list("pk", flat=True)[size - 1 : size]):
        yield rest.filter(pk__lte=last[0])
        rest = rows.filter(pk__gt=last[0])
    yield rest
