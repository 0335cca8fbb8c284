"""What records and audit entries share: finding, showing and erasing one."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _

from .. import _ids, reconciliation
from .._phases import in_phase
from ..models import Record
from . import _decisions, _display, _lists, _stored
from ._base import ConsoleAdmin, database
from ._forms import NoteForm, posted
from ._reasons import Action, gone, who_settled


class KeyAdmin(ConsoleAdmin):
    """For rows that have a key, a caller and perhaps a response."""

    detail_template: str
    routes = {"erase": "<object_id>/erase/", "body": "<object_id>/body/"}
    search_help_text = _("A whole key, command id, request id, caller, name or path. Case matters.")

    def is_named(self, text: str) -> Q:
        named = Q(key__in={text, _ids.normalised(text)}) | Q(request_id=text)
        with suppress(ValueError):
            named |= Q(command_id=UUID(text))
        return named

    def is_described_by(self, text: str) -> Q:
        caller = "anonymous" if text == str(_("anonymous")) else text
        # A caller is stored as a name, and then perhaps a comma and the credential.
        is_by = Q(actor=caller) | Q(actor__startswith=f"{caller},")
        method, _space, path = text.partition(" ")
        return is_by | Q(view_name=text) | Q(path=text) | Q(method=method, path=path)

    def detail_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if (row := self.get_object(request, object_id)) is None:
            return self.unchanged(request, object_id, who_settled(object_id) or gone(object_id))
        result, why_unreadable = _stored.read(row)
        can_erase = _is_erasable(row) and self.may(request, "erase_response")
        context = {
            "title": str(self.opts.verbose_name).capitalize(),
            "database": database(row._state.db),
            "has_body": row.response_body is not None,
            "stored": self.may(request, "view_response") and _stored.shown(result),
            "why_unreadable": why_unreadable,
            "body_url": self.url_of(None, row, "body"),
            "erase_url": can_erase and self.url_of(request, row, "erase"),
        }
        context |= _display.describe(row) | self.detail_context(request, row)
        return self.page(request, self.detail_template, row._state.db, **context)

    def detail_context(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        """The record that has the row's key now, whichever attempt it belongs to."""
        record = self.for_list(_lists.visible(Record, row._state.db)).filter(pk=row.digest).first()
        return {
            "record": record,
            "record_url": self.link_to(request, record),
        }

    def body_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "view_response")
        row = self.get_object(request, object_id)
        if not (result := row and _stored.read(row)[0]):
            raise Http404
        # Never under its own type: a stored page would run its scripts in the admin's origin.
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": f'attachment; filename="{row.command_id}.body"',
            "X-Content-Type-Options": "nosniff",
        }
        return HttpResponse(result.body, headers=headers)

    def erase_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "erase_response")
        row, form = self.get_object(request, object_id), NoteForm(posted(request))
        if row and _is_erasable(row):
            if not form.is_valid():
                title = _("Erase the response") if row.method else _("Erase the result")
                context = KeyAdmin.detail_context(self, request, row)
                return self.confirmation(request, "erase", [row], title=title, form=form, **context)
            with suppress(reconciliation.StateChanged):
                reconciliation.erase_response(row, by=request.user, **form.cleaned_data)
                done = _("The response was erased.") if row.method else _("The result was erased.")
                messages.success(request, done)
                return self.back_to(request, object_id)
        if row is None:
            return self.unchanged(request, object_id, gone(object_id))
        reason = who_settled(row.command_id, [Action.ERASED])
        reason = reason or _("%(key)s has no response to erase.") % {"key": row.key}
        return self.unchanged(request, object_id, reason)


def _is_erasable(row: Any) -> bool:
    """A step is erased only with its operation."""
    if isinstance(row, Record) and (not _decisions.has_finished(row) or row.operation_id):
        return False
    if row.response_body is not None or row.notes:
        return True
    if not getattr(row, "step_names", None):
        return False
    return (
        row.steps.filter(in_phase(*_decisions.FINISHED_PHASES))
        .exclude(response_body=None, notes={})
        .exists()
    )
