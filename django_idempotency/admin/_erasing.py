"""Erasing a stored response, from its record or from an audit entry."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.translation import gettext as _

from .. import reconciliation
from ..models import FINISHED, Record
from . import _display, _too_late
from ._forms import NoteForm, posted, posted_note
from ._too_late import Action

if TYPE_CHECKING:
    from ._pages import ConsoleAdmin


def is_erasable(row: Any) -> bool:
    """A step is erased only with its operation."""
    if isinstance(row, Record) and (row.state not in FINISHED or row.operation_id):
        return False
    if row.response_body is not None or row.notes:
        return True
    if not getattr(row, "step_names", None):
        return False
    return row.steps.filter(state__in=FINISHED).exclude(response_body=None, notes={}).exists()


def erase_view(console: ConsoleAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    console.require(request, "erase_response")
    if (row := console.get_object(request, object_id)) is None:
        _too_late.say(request, object_id, actions=[Action.ERASED])
        return console.back_to(request, object_id)
    form = NoteForm(posted(request))
    record = console.record_with_key_of(row)
    remains = _what_remains(console, request, row, record)
    if is_erasable(row) and not form.is_valid():
        is_used = record is not None and _display.condition(record) != "expired"
        title = _("Erase the response") if row.method else _("Erase the result")
        return console.confirmation(
            request,
            "erase",
            title,
            form,
            [row],
            remains=remains,
            key_is_used=is_used,
            record=record,
        )
    if _is_erased(request, row):
        messages.success(
            request, _("The response was erased.") if row.method else _("The result was erased.")
        )
        if remains:
            messages.warning(request, remains)
    else:
        _too_late.say(request, str(row.command_id), actions=[Action.ERASED])
    return console.back_to(request, object_id)


def _is_erased(request: HttpRequest, row: Any) -> bool:
    note = posted_note(request)
    if is_erasable(row):
        try:
            reconciliation.erase_response(row, by=request.user, note=note)
            return True
        except reconciliation.StateChanged:
            pass
    return bool(_too_late.just_done(request, str(row.command_id), Action.ERASED, note))


def _what_remains(console: ConsoleAdmin, request: HttpRequest, row: Any, record: Any) -> str:
    if record is None:
        return ""
    label = _("Open the record")
    if record.operation_id:
        notice = _("What the step's own record stores stays until its operation is erased.")
    elif record.command_id == row.command_id:
        if record.state in FINISHED:
            return ""
        notice = _("The operation has not completed. What it and its steps store stays.")
    elif _display.condition(record) == "expired":
        label = _("Open the newer record")
        notice = _("This key has a newer record. What that one stores stays until it is purged.")
    else:
        label = _("Open the newer record")
        notice = _(
            "This key has a newer record. What that one stores stays, and it answers retries."
        )
    if url := console.link_to(request, record):
        return format_html('{} <a href="{}">{}</a>', notice, url, label)
    return notice
