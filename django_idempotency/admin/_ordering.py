"""Taking the first rows of a list without sorting the table.

The index that gives the order begins with the mode and the kind, and gives it only for one pair of
those. A list covers several, so each is read by itself, and what they give is merged here.
"""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from ..models import CommandReceipt, Kind, Mode, Reconciliation

# SQLite compares times as text, and writes its own with fewer digits than Django does.
_MARGIN = timedelta(milliseconds=1)


def rows_of(model: Any, alias: str) -> Any:
    return model.objects.using(alias)


def by_mode(rows: Any) -> list[Any]:
    if rows.model is Reconciliation:
        return [rows]
    pairs = {(mode, kind) for mode in Mode for kind in Kind} - {(Mode.RECEIPT, Kind.REQUEST)}
    if rows.model is CommandReceipt:
        pairs = {(Mode.RECEIPT, kind) for kind in Kind}
    return [rows.filter(mode=mode, kind=kind) for mode, kind in sorted(pairs)]


def first(parts: Iterable[Any], order: str, limit: int, *columns: str) -> list[tuple[Any, ...]]:
    """The ordering column, and these others, of the first rows of all the parts together."""
    column = order.removeprefix("-")
    heads = (part.order_by(order).values_list(column, *columns)[:limit] for part in parts)
    return sorted((row for head in heads for row in head), reverse=order != column)[:limit]


def cut_short(records: Any, order: str, limit: int) -> Any:
    """The records up to the time of the last that fits, so that only those are left to sort."""
    parts = [records] if order == "expires_at" else by_mode(records)
    if not (found := first(parts, order, limit)):
        return records.none()
    (last,) = found[-1]
    if order.startswith("-"):
        return records.filter(**{f"{order[1:]}__gt": last - _MARGIN})
    return records.filter(**{f"{order}__lt": last + _MARGIN})
