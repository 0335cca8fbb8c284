"""What the three admins share: they show and search, and never add, edit or delete."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import SEARCH_VAR
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.http import content_disposition_header
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from .. import _settings
from ..models import CommandReceipt, Reconciliation, Reservation
from . import (
    _display,
    _erasing,
    _filters,
    _lists,
    _ordering,
    _search,
    _sessions,
    _stored,
    _too_late,
)
from ._pages import ConsoleAdmin


class OperationAdmin(ConsoleAdmin):
    detail_template: str

    change_list_template = "django_idempotency/list.html"
    search_fields = ("key",)
    search_help_text = _("A whole key, command id, request id, caller, path or function name.")
    paginator = _lists.CappedPaginator
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    list_max_show_all = 0
    sortable_by = ()

    def get_urls(self) -> list[URLPattern]:
        patterns = [*self.own_urls(), *super().get_urls()]
        for each in patterns:
            each.callback = _sessions.telling_of_lost_forms(self.admin_site, each.callback)
        return patterns

    def own_urls(self) -> list[URLPattern]:
        return [
            self.route("<object_id>/erase/", "erase", _erasing.erase_view),
            self.route("<object_id>/body/", "body", type(self).body_view),
        ]

    # The list

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        # Django allows any column in the query string, which would let a viewer probe bodies.
        return lookup in _filters.PARAMETERS

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[_lists.OperationList]:
        return _lists.OperationList

    def get_queryset(self, request: HttpRequest) -> Any:
        rows = _ordering.rows_of(self.model, _filters.chosen_database(request))
        return _display.for_display(rows).defer("response_body", "response_headers", "notes")

    def get_search_results(self, request: Any, queryset: Any, search_term: str) -> Any:
        if search_term.strip():
            queryset, request.searched_back_to = _search.matching(
                queryset, search_term, _lists.MAX_LISTED
            )
        return queryset, False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        context = {
            "title": str(self.opts.verbose_name_plural).capitalize(),
            "matches_elsewhere": list(self._matches_elsewhere(request)),
            "max_listed": _lists.MAX_LISTED,
            **self.list_context(request),
        }
        return super().changelist_view(request, {**context, **(extra_context or {})})

    def list_context(self, request: HttpRequest) -> dict[str, Any]:
        return {}

    def _matches_elsewhere(self, request: HttpRequest) -> Iterator[dict[str, Any]]:
        if not (term := request.GET.get(SEARCH_VAR, "").strip()):
            return
        lists = {
            (other, alias): _ordering.rows_of(model, alias)
            for model in (Reservation, CommandReceipt, Reconciliation)
            if (other := self.visible_admin(request, model))
            for alias in _settings.databases()
        }
        here = self, _filters.chosen_database(request)
        found = [
            each for each, rows in lists.items() if _search.matching_id(rows, term, 1).exists()
        ]
        found = found or [
            each
            for each, rows in lists.items()
            if each != here and _search.matching(rows, term, 1).rows.exists()
        ]
        for other, alias in found:
            if (other, alias) != here:
                yield {
                    "name": other.opts.verbose_name_plural,
                    "database": _display.database(alias),
                    "url": other.list_url(alias, q=term),
                }

    @admin.display(description=_("key"))
    def key_and_endpoint(self, row: Any) -> str:
        key, endpoint = Truncator(row.key).chars(40), Truncator(_display.endpoint(row)).chars(70)
        return format_html("<code>{}</code> <small>{}</small>", key, endpoint)

    # One operation

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        if request.method == "POST" or not self.has_view_permission(request):
            raise PermissionDenied
        if (operation := self.get_object(request, object_id)) is None:
            _too_late.say(request, object_id)
            return self.redirect(request, self.list_url())
        response = _stored.read(operation) if self.may(request, "view_response") else None
        can_erase = _erasing.is_erasable(operation) and self.may(request, "erase_response")
        return self.page(
            request,
            self.detail_template,
            operation._state.db,
            title=_display.kind(operation) or str(self.opts.verbose_name).capitalize(),
            operation=operation,
            database=_display.database(operation._state.db),
            caller=_display.caller(operation.actor),
            notes=_display.notes(operation),
            has_body=operation.response_body is not None,
            stored=response and _display.stored(response),
            why_unreadable=_stored.why_unreadable(operation),
            body_url=self.url_of(operation, "body"),
            erase_url=can_erase and self.keeping_filters(request, self.url_of(operation, "erase")),
            **self.detail_context(request, operation),
        )

    def detail_context(self, request: HttpRequest, operation: Any) -> dict[str, Any]:
        return {}

    def history_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        """Django's log has nothing on these rows, and a record's own page has its history."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        return self.back_to(request, object_id)

    def body_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "view_response")
        operation = self.get_object(request, object_id)
        if not (response := operation and _stored.read(operation)):
            raise Http404
        # Never under its own type: a stored page would run its scripts in the admin's origin.
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": content_disposition_header(True, f"{operation.command_id}.body"),
            "X-Content-Type-Options": "nosniff",
        }
        return HttpResponse(response.body, headers=headers)
