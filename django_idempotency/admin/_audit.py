"""The audit trail, and noting a late result."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from django.contrib import admin, messages
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from .. import _ids, reconciliation
from ..models import Reconciliation
from . import _display, _filters, _lists
from ._base import bare
from ._forms import NoteForm, posted
from ._keys import KeyAdmin
from ._reasons import Action, who_settled


class ReconciliationAdmin(KeyAdmin):
    detail_template = "audit_entry"
    change_list_template = "django_idempotency/audit_list.html"
    list_display = ("time", "action_and_operator", "key_and_endpoint", "short_note")
    list_filter = (
        _filters.DatabaseFilter,
        _filters.AttentionFilter,
        "action",
        _filters.OPERATORS,
        _filters.DAYS,
    )
    filter_parameters = ("state", "action__exact", "operator")
    routes = {"note": "<object_id>/note/", **KeyAdmin.routes}
    search_help_text = _(
        "A whole key, command id, request id, caller, name or path, in which case matters, or "
        "part of a note."
    )

    def is_described_by(self, text: str) -> Q:
        in_a_note = Q(note__icontains=text) | Q(notes__icontains=text)
        return super().is_described_by(text) | Q(operator=text) | in_a_note

    def search(self, rows: Any, term: str) -> tuple[list[Any], datetime | None]:
        # A step's key is its operation's, a slash and its own name.
        recent, back_to = _lists.recent(rows)
        of_steps = recent.filter(key__startswith=f"{_ids.normalised(bare(term))}/", method="")
        return [*super().search(rows, term)[0], of_steps], back_to

    def detail_context(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        can_note = row.needs_attention and self.has_reconcile_permission(request)
        others = _lists.visible(Reconciliation, row._state.db).filter(digest=row.digest)
        return super().detail_context(request, row) | {
            "note_url": can_note and self.url_of(request, row, "note"),
            "history": self.history(request, others.exclude(pk=row.pk)),
        }

    def note_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "reconcile")
        entry, form = self.get_object(request, object_id), NoteForm(posted(request))
        if entry and entry.needs_attention:
            if not form.is_valid():
                title = _("Note the late result")
                return self.confirmation(request, "note", [entry], title=title, form=form)
            with suppress(reconciliation.StateChanged):
                reconciliation.acknowledge(entry, by=request.user, **form.cleaned_data)
                messages.success(request, _("The late result is noted."))
                return self.back_to(request, object_id)
        reason = entry and who_settled(entry.command_id, [Action.NOTED])
        return self.unchanged(request, object_id, reason or _("this entry needs no attention."))

    @admin.display(description=_("time"))
    def time(self, entry: Any) -> str:
        return _display.time(entry)

    @admin.display(description=_("action"))
    def action_and_operator(self, entry: Any) -> str:
        return format_html("{} <small>{}</small>", entry.get_action_display(), entry.operator)

    @admin.display(description=_("note"))
    def short_note(self, entry: Any) -> str:
        return Truncator(entry.note).chars(80)
