"""Lists, filters and searches that stay on their indexes however large the table is."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.http import HttpRequest

MAX_LISTED = 1000


class CappedPaginator(Paginator):
    @cached_property
    def count(self) -> int:
        rows: Any = self.object_list
        return len(rows.values_list("created_at")[:MAX_LISTED])


class OperationList(ChangeList):
    model_admin: Any

    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        # Django's own adds the primary key, and then no index gives the order.
        return list(queryset.query.order_by) or ["-created_at"]

    def url_for_result(self, result: Any) -> str:
        return self.model_admin.url_of(result)
