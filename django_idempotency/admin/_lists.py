"""Lists that cost the same however large the table is."""

from __future__ import annotations

from datetime import datetime, timedelta
from itertools import product
from typing import TYPE_CHECKING, Generic, NamedTuple
from uuid import UUID

from django.contrib.admin.views.main import SEARCH_VAR, ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest

from .._calls.lanes import all_lanes
from .._phases import FINISHED, Kind, Mode
from ..models import CommandReceipt, QueuedCallQuerySet, Record
from ._display import Text
from ._filters import StateFilter, chosen_phase, in_parts
from ._rows import Row, RowT, whole_table

if TYPE_CHECKING:
    from ._base import ConsoleAdmin

MAX_LISTED = 1000
# How many rows of each mode and kind a search reads where no index helps.
STRETCH = 20_000
# SQLite compares times as text, and writes its own with fewer digits than Django does.
_MARGIN = timedelta(milliseconds=1)
_NOT_FILTERS = {SEARCH_VAR, "database"}


class Matches(NamedTuple, Generic[RowT]):
    """What a search found."""

    # These together hold the matches. Each is a query of its own, so that it can use an index.
    parts: list[QuerySet[RowT]]
    # Older rows were searched only for keys and ids. None if no row was left out.
    back_to: datetime | None = None


def in_index_order(rows: QuerySet[RowT]) -> list[QuerySet[RowT]]:
    """Split the rows into parts, each of which an index gives in order of `created_at`."""
    if not issubclass(rows.model, Record):
        return [rows]
    # The records' index is on mode, kind and time, so each pair of mode and kind is a part.
    if rows.model is CommandReceipt:
        pairs = list(product([Mode.RECEIPT], Kind))
    else:
        pairs = list(product(Mode, Kind))
        pairs.remove((Mode.RECEIPT, Kind.REQUEST))
    return [rows.filter(mode=mode, kind=kind) for mode, kind in pairs]


def recent(rows: QuerySet[RowT]) -> tuple[QuerySet[RowT], datetime | None]:
    """The newest stretch of the rows, and where it ends if there are older ones."""
    ends: list[datetime] = []
    for part in in_index_order(rows):
        times = part.order_by("-created_at").values_list("created_at", flat=True)
        ends.extend(times[STRETCH : STRETCH + 1])
    if not ends:
        return rows, None
    back_to = max(ends)
    return rows.filter(created_at__gt=back_to), back_to


class _Position(NamedTuple):
    """Where a row stands in a list."""

    # The row's value in the column that orders the list.
    value: datetime | UUID | None
    pk: UUID


class CappedList(ChangeList):
    """Chooses its first rows along the indexes, and then lets Django page through those."""

    model_admin: ConsoleAdmin[Row]
    # All that the filters and the search match, however many.
    matching: list[QuerySet[Row]]
    # `list.html` reads these four.
    is_capped = False
    older_url = ""
    unfiltered_url = ""
    searched_back_to: datetime | None = None

    def get_ordering(self, request: HttpRequest, queryset: QuerySet[Row]) -> list:
        # Django would add the primary key, and then no index would give the order.
        return list(queryset.query.order_by) or ["-created_at"]

    def get_queryset(
        self, request: HttpRequest, exclude_parameters: list[str | None] | None = None
    ) -> QuerySet[Row]:
        self.request = request
        rows = super().get_queryset(request, exclude_parameters)
        ordering = str(rows.query.order_by[0])
        parts = self._search(rows) if self.query.strip() else self._split(rows, ordering)
        self.matching = parts
        positions = _first_positions(parts, ordering)
        self.is_capped = len(positions) > MAX_LISTED
        if ordering == "-created_at":
            self.older_url = self._older_url(positions)
        listed = [position.pk for position in positions[:MAX_LISTED]]
        chosen = whole_table(rows).filter(pk__in=listed)
        return self.model_admin.for_list(chosen).order_by(ordering, "-pk")

    @property
    def decisions_about_all(self) -> list[tuple[Text, str]]:
        """The label and the address of each decision that fits all that match."""
        if self.result_count < 2:
            return []
        return self.model_admin.decisions_about_all(self.request)

    def url_for_result(self, result: Row) -> str:  # type: ignore[override]
        return self.model_admin.url_of(self.request, result)

    def _search(self, rows: QuerySet[Row]) -> list[QuerySet[Row]]:
        matches = self.model_admin.search(rows, self.query)
        self.searched_back_to = matches.back_to
        if self._is_filtered():
            self.unfiltered_url = self.model_admin.list_url(None, rows.db, q=self.query)
        return matches.parts

    def _is_filtered(self) -> bool:
        choices = [value for name, value in self.params.items() if name not in _NOT_FILTERS]
        return any(choice not in ("", "all") for choice in choices)

    def _split(self, rows: QuerySet[Row], ordering: str) -> list[QuerySet[Row]]:
        """Split the rows into parts, each of which an index gives in the list's order."""
        column = ordering.removeprefix("-")
        if isinstance(rows, QueuedCallQuerySet) and column != "id":
            function = self.request.GET.get("function")
            its_lanes = [each for each in all_lanes(rows.db) if function in (None, "", each.name)]
            return [*in_parts(rows, chosen_phase(self.request), its_lanes)]
        if column == "expires_at":
            # The index is on the state and then the expiry.
            return [rows.filter(state=state) for state in FINISHED]
        if column == "created_at" and not self._shows_a_rare_state():
            return in_index_order(rows)
        return [rows]

    def _shows_a_rare_state(self) -> bool:
        return any(isinstance(spec, StateFilter) and spec.is_rare for spec in self.filter_specs)

    def _older_url(self, positions: list[_Position]) -> str:
        """The address at which the list goes on. Empty if it has left nothing out."""
        goes_on_at = positions[MAX_LISTED].value if self.is_capped else self.searched_back_to
        if not isinstance(goes_on_at, datetime):
            return ""
        return self.get_query_string({"created_at__lt": (goes_on_at + _MARGIN).isoformat()})


def _first_positions(parts: list[QuerySet[Row]], ordering: str) -> list[_Position]:
    """Merge the start of each part. One row too many is read, to see whether there are more."""
    column = ordering.removeprefix("-")
    positions = set()
    for part in parts:
        for value, pk in part.values_list(column, "pk")[: MAX_LISTED + 1]:
            positions.add(_Position(value, pk))
    # A call that is given up has no time at which it is due.
    return sorted(
        positions, key=lambda each: (each.value is None, each), reverse=ordering.startswith("-")
    )
