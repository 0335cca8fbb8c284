"""What records and audit entries share: finding, showing and erasing one."""

from typing import TypeVar

from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _

from .. import _ids, reconciliation
from .._phases import FINISHED_PHASES, in_phase
from ..models import Reconciliation, Record
from . import _display, _lists, _stored
from ._base import ConsoleAdmin, as_uuid, unquoted
from ._decisions import has_finished
from ._display import Context
from ._forms import NoteForm, posted
from ._lists import Matches
from ._reasons import Action, gone, who_settled
from ._rows import alias_of, records_with_digest

_Keyed = TypeVar("_Keyed", bound=Record | Reconciliation)


class KeyAdmin(ConsoleAdmin[_Keyed]):
    """For rows that have a key, a caller and perhaps a response."""

    detail_template: str
    routes = {"erase": "<object_id>/erase/", "body": "<object_id>/body/"}
    search_help_text = _("A whole key, command id, request id, caller, name or path. Case matters.")

    def is_named(self, text: str) -> Q:
        named = Q(key__in={text, _ids.normalised(text)}) | Q(request_id=text)
        command_id = as_uuid(text)
        if command_id:
            named |= Q(command_id=command_id)
        return named

    def is_described_by(self, text: str) -> Q:
        """What a search also finds. No index serves it, so only recent rows are read."""
        caller = "anonymous" if text == str(_("anonymous")) else text
        # A caller is stored as a name, and then perhaps a comma and the credential.
        is_by_caller = Q(actor=caller) | Q(actor__startswith=f"{caller},")
        method, _space, path = text.partition(" ")
        return is_by_caller | Q(view_name=text) | Q(path=text) | Q(method=method, path=path)

    def search(self, rows: QuerySet[_Keyed], term: str) -> Matches[_Keyed]:
        named = self.named_by(rows, term)
        if named.exists():
            return Matches([named])
        recent, back_to = _lists.recent(rows)
        described = recent.filter(self.is_described_by(unquoted(term)))
        return Matches(_lists.in_index_order(described), back_to)

    def detail_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        row = self.get_object(request, object_id)
        if row is None:
            return self.unchanged(request, object_id, who_settled(object_id) or gone(object_id))
        contents = _stored.read(row)
        context: Context = {
            "title": str(self.opts.verbose_name).capitalize(),
            "has_body": row.response_body is not None,
            "why_unreadable": contents.why_unreadable,
            "body_url": self.url_of(None, row, "body"),
            **_display.describe(row),
        }
        if self.may(request, "view_response"):
            context["stored"] = _stored.shown(contents.result)
        if _is_erasable(row) and self.may(request, "erase_response"):
            context["erase_url"] = self.url_of(request, row, "erase")
        context.update(self.detail_context(request, row))
        return self.page(request, self.detail_template, alias_of(row), context)

    def detail_context(self, request: HttpRequest, row: _Keyed) -> Context:
        """What a subclass adds to the row's page."""
        raise NotImplementedError

    def current_record(self, row: _Keyed) -> Record | None:
        """The record that has the row's key now, whichever attempt it belongs to."""
        return records_with_digest(alias_of(row), row.digest).defer(*self.large_fields).first()

    def body_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "view_response")
        row = self.get_object(request, object_id)
        if row is None:
            raise Http404
        result = _stored.read(row).result
        if result is None:
            raise Http404
        # Served under its own content type, a stored page would run its scripts as the operator.
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": f'attachment; filename="{row.command_id}.body"',
            "X-Content-Type-Options": "nosniff",
        }
        return HttpResponse(result.body, headers=headers)

    def erase_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "erase_response")
        row = self.get_object(request, object_id)
        if row is None:
            return self.unchanged(request, object_id, gone(object_id))
        if not _is_erasable(row):
            return self.unchanged(request, object_id, _why_not_erasable(row))
        form = NoteForm(posted(request))
        if not form.is_valid():
            return self._ask_to_erase(request, row, form)
        try:
            reconciliation.erase_response(row, by=request.user, **form.cleaned_data)
        except reconciliation.StateChanged:
            return self.unchanged(request, object_id, _why_not_erasable(row))
        done = _("The response was erased.") if row.method else _("The result was erased.")
        self.succeeded(request, done)
        return self.back_to(request, object_id)

    def _ask_to_erase(self, request: HttpRequest, row: _Keyed, form: NoteForm) -> HttpResponse:
        record = self.current_record(row)
        context: Context = {
            "title": _("Erase the response") if row.method else _("Erase the result"),
            "form": form,
            "record": record,
            "record_url": self.link_to(request, record),
            "record_is_spared": record is not None and not _is_erased_with(record, row),
        }
        return self.confirmation(request, "erase", [row], context)


def _is_erasable(row: Record | Reconciliation) -> bool:
    has_contents = row.response_body is not None or bool(row.notes)
    if isinstance(row, Reconciliation):
        return has_contents
    # A step is erased only with its operation.
    if row.operation_id or not has_finished(row):
        return False
    return has_contents or _has_step_with_contents(row)


def _has_step_with_contents(operation: Record) -> bool:
    if not operation.step_names:
        return False
    finished = operation.steps.filter(in_phase(*FINISHED_PHASES))
    return finished.exclude(response_body=None, notes={}).exists()


def _is_erased_with(record: Record, row: Record | Reconciliation) -> bool:
    """Whether erasing the row reaches the record, and not only the key's audit entries."""
    is_same_attempt = record.command_id == row.command_id
    return is_same_attempt and has_finished(record) and not record.operation_id


def _why_not_erasable(row: Record | Reconciliation) -> str:
    who_erased = who_settled(row.command_id, [Action.ERASED])
    return who_erased or _("%(key)s has no response to erase.") % {"key": row.key}
