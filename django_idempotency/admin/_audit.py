from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from . import _filters, _lists
from ._base import OperationAdmin


class ReconciliationAdmin(OperationAdmin):
    id_field = "id"
    detail_template = "audit_entry"
    list_display = ("created_at", "action", "operator", "short_key", "endpoint", "short_note")
    list_filter = (
        _filters.DatabaseFilter,
        _filters.ActionFilter,
        _filters.OperatorFilter,
        ("created_at", _filters.DateFilter),
    )
    change_list_template = "django_idempotency/audit_list.html"
    search_help_text = _("A whole key, command id, request id, caller or path, or part of a note.")

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[_lists.AuditList]:
        return _lists.AuditList

    @admin.display(description=_("note"))
    def short_note(self, entry: Any) -> str:
        return Truncator(entry.note).chars(80)
