"""Lists that cost the same however large the table is."""

from datetime import datetime, timedelta
from itertools import product
from typing import Any

from django.contrib.admin.views.main import SEARCH_VAR, ChangeList
from django.http import HttpRequest

from .._engine.tenants import seen_from_here
from .._phases import (
    FINISHED,
    Kind,
    Mode,
)
from ..models import CommandReceipt, Record

MAX_LISTED = 1000
# How many rows of each mode and kind a search reads where no index helps.
STRETCH = 20_000
# SQLite compares times as text, and writes its own with fewer digits than Django does.
_MARGIN = timedelta(milliseconds=1)
_NOT_FILTERS = {SEARCH_VAR, "database"}


def visible(model: Any, alias: str) -> Any:
    """Every page starts here, so that a tenant's operator sees no other tenant's rows."""
    return model.objects.using(alias).filter(seen_from_here(alias))


def in_index_order(rows: Any) -> list[Any]:
    """The rows, in parts that an index gives by time. That of records begins with mode and kind."""
    if not issubclass(rows.model, Record):
        return [rows]
    receipts = set(product([Mode.RECEIPT], Kind))
    reservations = set(product(Mode, Kind)) - {(Mode.RECEIPT, Kind.REQUEST)}
    pairs = receipts if rows.model is CommandReceipt else reservations
    return [rows.filter(mode=mode, kind=kind) for mode, kind in pairs]


def recent(rows: Any) -> tuple[Any, datetime | None]:
    """The newest stretch of the rows, and where it ends if there are older ones."""
    times = rows.order_by("-created_at").values_list("created_at", flat=True)
    ends = [end for part in in_index_order(times) for end in part[STRETCH : STRETCH + 1]]
    back_to = max(ends, default=None)
    return rows.filter(created_at__gt=back_to) if back_to else rows, back_to


class CappedList(ChangeList):
    """Chooses its first rows along the indexes, and then lets Django page through those."""

    model_admin: Any
    is_capped = False
    older_url = unfiltered_url = ""
    searched_back_to: datetime | None = None

    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        # Django's own adds the primary key, and then no index gives the order.
        return list(queryset.query.order_by) or ["-created_at"]

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        self.request = request
        rows = super().get_queryset(request, exclude_parameters)
        order = str(rows.query.order_by[0])
        column = order.removeprefix("-")
        if self.query.strip():
            parts, self.searched_back_to = self.model_admin.search(rows, self.query)
            if {self.params[name] for name in self.params.keys() - _NOT_FILTERS} - {"", "all"}:
                self.unfiltered_url = self.model_admin.list_url(None, rows.db, q=self.query)
        elif column == "expires_at":
            parts = [rows.filter(state=state) for state in FINISHED]
        elif column != "created_at" or any(getattr(s, "is_rare", 0) for s in self.filter_specs):
            parts = [rows]
        else:
            parts = in_index_order(rows)
        heads = {row for part in parts for row in part.values_list(column, "pk")[: MAX_LISTED + 1]}
        first = sorted(heads, reverse=order != column)
        self.is_capped = len(first) > MAX_LISTED
        goes_on_at = first[MAX_LISTED][0] if self.is_capped else self.searched_back_to
        if goes_on_at and order == "-created_at":
            before = {"created_at__lt": (goes_on_at + _MARGIN).isoformat()}
            self.older_url = self.get_query_string(before)
        chosen: Any = type(rows)(self.model, using=rows.db)
        chosen = chosen.filter(pk__in=[pk for _time, pk in first[:MAX_LISTED]])
        return self.model_admin.for_list(chosen).order_by(order, "-pk")

    def url_for_result(self, result: Any) -> str:
        return self.model_admin.url_of(self.request, result)
