from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from . import _display, _filters, _lists
from ._base import OperationAdmin


class ReconciliationAdmin(OperationAdmin):
    id_field = "id"
    detail_template = "audit_entry"
    list_display = ("time", "action_and_operator", "key_and_endpoint", "short_note")
    list_filter = (
        _filters.DatabaseFilter,
        _filters.ActionFilter,
        _filters.OperatorFilter,
        ("created_at", _filters.DateFilter),
    )
    change_list_template = "django_idempotency/audit_list.html"
    search_help_text = _(
        "A whole key, command id, request id, caller, path or function name, or part of a note."
    )

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[_lists.AuditList]:
        return _lists.AuditList

    def detail_context(self, request: HttpRequest, operation: Any) -> dict[str, Any]:
        record = self.record_with_key_of(operation)
        return {"record": record, "record_url": record and self.link_to(request, record)}

    @admin.display(description=_("time"))
    def time(self, entry: Any) -> str:
        return _display.time(entry.created_at)

    @admin.display(description=_("action"))
    def action_and_operator(self, entry: Any) -> str:
        return format_html("{} <small>{}</small>", entry.get_action_display(), entry.operator)

    @admin.display(description=_("note"))
    def short_note(self, entry: Any) -> str:
        return Truncator(entry.note).chars(80)
