"""Taking the first rows of a list without sorting the table.

The indexes that give an order begin with the mode or the state, and give it only for one value of
that. A list covers several, so each is read by itself, and what they give is merged here.
"""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from django.db.models.functions import Lower
from django.db.models.lookups import In

from ..models import COMPLETED, CommandReceipt, Reconciliation, RecordQuerySet, Reservation

_MODES = {*Reservation.only_modes, *CommandReceipt.only_modes}
# SQLite compares times as text, and writes its own with fewer digits than Django does.
_MARGIN = timedelta(milliseconds=1)


def rows_of(model: Any, alias: str) -> Any:
    """The same rows as `model.objects`, under a condition that no planner takes into account.

    Given the plain one, SQLite reads the index of modes even to look for one key, and PostgreSQL
    multiplies its rarity by that of a part's own mode, expects few rows, and sorts them all.
    """
    if model is Reconciliation:
        return model.objects.using(alias)
    others = sorted(_MODES - set(model.only_modes))
    return RecordQuerySet(model, using=alias).exclude(In(Lower("mode"), others))


def by_mode(rows: Any) -> list[Any]:
    if rows.model is Reconciliation:
        return [rows]
    return [rows.filter(mode=mode) for mode in rows.model.only_modes]


def first(parts: Iterable[Any], order: str, limit: int, *columns: str) -> list[tuple[Any, ...]]:
    """The ordering column, and these others, of the first rows of all the parts together."""
    column = order.removeprefix("-")
    heads = (part.order_by(order).values_list(column, *columns)[:limit] for part in parts)
    return sorted((row for head in heads for row in head), reverse=order != column)[:limit]


def cut_short(records: Any, order: str, limit: int) -> Any:
    """The records up to the time of the last that fits, so that only those are left to sort."""
    parts, records = by_mode(records), records.filter(mode__in=records.model.only_modes)
    if order == "expires_at":
        parts = [records.filter(state=state) for state in COMPLETED]
    if not (found := first(parts, order, limit)):
        return records.none()
    (last,) = found[-1]
    if order.startswith("-"):
        return records.filter(**{f"{order[1:]}__gt": last - _MARGIN})
    return records.filter(**{f"{order}__lt": last + _MARGIN})
