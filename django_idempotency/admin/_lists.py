"""Lists that stay on their indexes however large the table is."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from uuid import UUID

from django.conf import settings
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.db.models import Q
from django.http import HttpRequest

from ..models import Reconciliation
from . import _filters, _ordering, _search

MAX_LISTED = 1000


class CappedPaginator(Paginator):
    @cached_property
    def count(self) -> int:
        rows: Any = self.object_list
        return len(rows.values_list("created_at")[:MAX_LISTED])


class OperationList(ChangeList):
    model_admin: Any
    ignores_filters = False
    searched_back_to: datetime | None = None
    unfiltered_url = earlier_url = ""

    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        # Django's own adds the primary key, and then no index gives the order.
        return list(queryset.query.order_by) or ["-created_at"]

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        self.request = request
        rows = super().get_queryset(request, exclude_parameters)
        if self.query.strip():
            return self._explained(request, rows)
        if self.model is Reconciliation or _filters.shows_few(self):
            return rows
        return _ordering.cut_short(rows, str(rows.query.order_by[0]), MAX_LISTED)

    def _explained(self, request: HttpRequest, shown: Any) -> Any:
        """No filter hides a match in silence, and none hides the only match of an id."""
        self.searched_back_to = getattr(request, "searched_back_to", None)
        if self.searched_back_to:
            self.earlier_url = self.get_query_string(
                {"created_at__lt": self.searched_back_to.isoformat()}
            )
        if not _filters.narrow(request):
            return shown
        if not shown.exists():
            by_id = _search.matching_id(self.root_queryset, self.query, MAX_LISTED)
            if by_id.exists():
                self.ignores_filters = True
                return by_id
        everything = _search.matching(self.root_queryset, self.query, MAX_LISTED).rows
        if everything.exclude(pk__in=list(shown.values_list("pk", flat=True))).exists():
            self.unfiltered_url = self.model_admin.list_url(everything.db, q=self.query)
        return shown

    def url_for_result(self, result: Any) -> str:
        return self.model_admin.keeping_filters(self.request, self.model_admin.url_of(result))


class AuditList(OperationList):
    """Pages by time, so that it reaches any entry, and new ones shift no page."""

    older_url = newest_url = ""

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        # Like a page number, the place is no filter, and no link to another list carries it.
        self.params.pop("before", None)
        self.filter_params.pop("before", None)
        entries = super().get_queryset(request, exclude_parameters)
        if self.query.strip():
            return entries
        if place := request.GET.get("before"):
            self.newest_url = self.get_query_string()
            entries = entries.filter(_before(place))
        return entries.order_by("-created_at", "-id")

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        if self.multi_page and not self.query.strip():
            last = list(self.result_list)[-1]
            place = f"{last.created_at.isoformat()}_{last.id}"
            self.older_url = self.get_query_string({"before": place})


def _before(place: str) -> Q:
    time, _underscore, entry_id = place.partition("_")
    try:
        moment, last_id = datetime.fromisoformat(time), UUID(entry_id)
        moment = moment.astimezone(UTC) if settings.USE_TZ else moment.replace(tzinfo=None)
        # SQLite compares times as text, in which its own spelling of a time never equals Django's.
        just_before, just_after = moment - moment.resolution, moment + moment.resolution
    except (ValueError, OverflowError) as error:
        raise IncorrectLookupParameters(error) from error
    # Entries can share a time, and a page can end among them.
    return Q(created_at__lt=just_after) & (Q(created_at__lte=just_before) | Q(id__lt=last_id))
