from typing import Any

from django.contrib import admin
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from ._base import OperationAdmin
from ._filters import DatabaseFilter


class ReconciliationAdmin(OperationAdmin):
    id_field = "id"
    detail_template = "audit_entry"
    list_display = ("created_at", "action", "operator", "short_key", "endpoint", "short_note")
    list_filter = (DatabaseFilter, "action", "created_at")
    search_help_text = _("A whole key, command id or request id.")

    @admin.display(description=_("note"))
    def short_note(self, entry: Any) -> str:
        return Truncator(entry.note).chars(80)
