"""The audit trail, and noting a late result."""

import json

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from .. import _ids, reconciliation
from ..models import Reconciliation
from . import _display, _filters, _lists
from ._base import unquoted
from ._display import Context, Text
from ._forms import NoteForm, posted
from ._keys import KeyAdmin
from ._lists import Matches
from ._reasons import Action, who_settled
from ._rows import alias_of


class ReconciliationAdmin(KeyAdmin[Reconciliation]):
    """The audit trail: who decided what, and the results that came after a decision.

    Viewing it needs the permission `view_reconciliation`. With `reconcile` as well, an operator
    can note a late result. `view_response` shows stored responses, and `erase_response` erases
    them. It is on Django's default admin site. For another site::

        site.register(Reconciliation, ReconciliationAdmin)

    Args:
        model: `Reconciliation`.
        admin_site: The site that it is registered on.
    """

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

    @admin.display(description=_("time"))
    def time(self, entry: Reconciliation) -> str:
        return _display.time(entry)

    @admin.display(description=_("action"))
    def action_and_operator(self, entry: Reconciliation) -> str:
        return format_html("{} <small>{}</small>", entry.get_action_display(), entry.operator)

    @admin.display(description=_("note"))
    def short_note(self, entry: Reconciliation) -> str:
        return Truncator(_display.note(entry)).chars(80)

    def is_described_by(self, text: str) -> Q:
        in_a_note = Q(note__icontains=text) | Q(notes__icontains=text)
        # Some databases keep JSON as it was written, with an escape for each accented letter.
        in_a_note |= Q(notes__icontains=json.dumps(text).strip('"'))
        return super().is_described_by(text) | Q(operator=text) | in_a_note

    def search(self, rows: QuerySet[Reconciliation], term: str) -> Matches[Reconciliation]:
        """An operation's key also finds the entries of its steps."""
        recent, back_to = _lists.recent(rows)
        # A step's key is its operation's key, a slash and its own name.
        prefix = f"{_ids.normalised(unquoted(term))}/"
        of_steps = recent.filter(key__startswith=prefix, method="")
        return Matches([*super().search(rows, term).parts, of_steps], back_to)

    def detail_context(self, request: HttpRequest, row: Reconciliation) -> Context:
        record = self.current_record(row)
        other_entries = self.rows_in(alias_of(row)).filter(digest=row.digest).exclude(pk=row.pk)
        context: Context = {
            "note": _display.note(row),
            "record": record,
            "record_url": self.link_to(request, record),
            "history": self.history(request, other_entries),
        }
        if row.needs_attention and self.has_reconcile_permission(request):
            context["note_url"] = self.url_of(request, row, "note")
        return context

    def note_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "reconcile")
        entry = self.get_object(request, object_id)
        if entry is None or not entry.needs_attention:
            return self.unchanged(request, object_id, _why_not_noted(entry))
        form = NoteForm(posted(request))
        if not form.is_valid():
            context: Context = {"title": _("Note the late result"), "form": form}
            return self.confirmation(request, "note", [entry], context)
        try:
            reconciliation.acknowledge(entry, by=request.user, **form.cleaned_data)
        except reconciliation.StateChanged:
            return self.unchanged(request, object_id, _why_not_noted(entry))
        self.succeeded(request, _("The late result is noted."))
        return self.back_to(request, object_id)


def _why_not_noted(entry: Reconciliation | None) -> Text:
    who_noted = who_settled(entry.command_id, [Action.NOTED]) if entry else ""
    return who_noted or _("this entry needs no attention.")
