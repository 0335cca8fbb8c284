"""Showing and erasing records and audit entries."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any
from uuid import UUID

from django.contrib import admin, messages
from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from .. import _ids, _settings, reconciliation
from .._phases import FINISHED, UNRESOLVED
from .._text import storable
from ..models import QueuedCall, Reconciliation, Record
from . import _display, _lists
from ._base import ConsoleAdmin, bare, database
from ._forms import NoteForm, posted

Action = Reconciliation.Action
_NO_EFFECT = "mark_no_effect()"
_MAX_SHOWN = 100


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
        result, why_unreadable = _display.read(row)
        can_erase = _is_erasable(row) and self.may(request, "erase_response")
        context = {
            "title": str(self.opts.verbose_name).capitalize(),
            "database": database(row._state.db),
            "has_body": row.response_body is not None,
            "stored": self.may(request, "view_response") and _display.shown(result),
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
            "condition": record and _display.condition(record),
        }

    def body_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "view_response")
        row = self.get_object(request, object_id)
        if not (result := row and _display.read(row)[0]):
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


class RecordAdmin(KeyAdmin):
    # Not the primary key: a freed key that is claimed again is another operation.
    id_field = "command_id"
    detail_template = "record"
    list_display = ("key_and_endpoint", "state_badge", "age", "caller")
    filter_parameters = ("state",)

    def is_named(self, text: str) -> Q:
        with suppress(ValueError):
            return super().is_named(text) | Q(parent_id=UUID(text))
        return super().is_named(text)

    @admin.display(description=_("caller"))
    def caller(self, record: Any) -> str:
        return Truncator(_display.caller(record)).chars(60)

    def detail_context(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        trail, calls = _trail_of(row), _lists.visible(QueuedCall, row._state.db)
        own_call = calls.filter(key=row.key, digest=row.digest).defer("arguments").first()
        context = {
            "condition": _display.condition(row),
            "is_overdue": row.now - row.created_at > _display.OVERDUE,
            "history": self.history(request, trail),
            "unnoted": [
                (entry, self.link_to(request, entry))
                for entry in trail.filter(needs_attention=True).defer("response_body")
            ],
            "steps": self.steps(request, row),
            "caused": self.caused_by(request, row.command_id),
            "owner": (owner := row.operation or row.parent),
            "owner_url": self.link_to(request, owner),
            "call_url": self.link_to(request, own_call),
        }
        if row.operation_id or row.resume_within:
            context["title"] = _("Step") if row.operation_id else _("Resumable operation")
        return context

    def steps(self, request: HttpRequest, operation: Any) -> dict[str, Any]:
        """In the order in which they began. One that was released has left only its name."""
        if not (names := operation.step_names):
            return {}
        records = _display.annotated(operation.steps)
        # Whoever finishes an operation by hand needs what its steps gave.
        with_results = operation.state not in FINISHED and self.may(request, "view_response")
        records = records if with_results else records.defer("response_body")
        telling = records.filter(Q(step_name__in=names) | Q(state__in=UNRESOLVED))
        found = {each.step_name: each for each in (*records[:_MAX_SHOWN], *telling)}
        # The names are those of the first steps and of the latest.
        names = [name for name in dict.fromkeys([*names[:-1], *found]) if name != names[-1]]
        names.append(operation.step_names[-1])
        late = _trail_of(operation).filter(action=Action.LATE_RESULT).exclude(failure=_NO_EFFECT)
        late = {str(digest) for digest in late.values_list("digest", flat=True)}
        steps = []
        for name, digest in zip(names, _ids.step_digests(operation.command_id, names), strict=True):
            steps.append({"name": name, "is_late": digest in late})
            if record := found.get(name):
                steps[-1].update(
                    _display.describe(record),
                    url=self.link_to(request, record),
                    mode=_display.MODES[record.mode],
                    stored=with_results and _display.shown(_display.read(record)[0]),
                    needs_a_person=_display.condition(record) in _display.WAITING,
                )
        return {"shown": steps, "left_out": records.count() - len(found)}

    def caused_by(self, request: HttpRequest, command_id: object) -> dict[str, Any]:
        """The calls that an operation queued, and the records of the functions that it ran."""
        found = []
        for alias in _settings.databases():
            calls = _lists.visible(QueuedCall, alias).defer("arguments")
            for rows in (calls, _lists.visible(Record, alias).defer("response_body")):
                found += _display.annotated(rows).filter(parent_id=command_id)[: _MAX_SHOWN + 1]
        return {
            "is_cut": len(found) > _MAX_SHOWN,
            "shown": [
                _display.describe(row) | {"url": self.link_to(request, row)}
                for row in sorted(found[:_MAX_SHOWN], key=lambda row: row.created_at)
            ],
        }


class CommandReceiptAdmin(RecordAdmin):
    list_filter = (_lists.DatabaseFilter, _lists.ReceiptStateFilter, _lists.DAYS)


class ReconciliationAdmin(KeyAdmin):
    detail_template = "audit_entry"
    change_list_template = "django_idempotency/audit_list.html"
    list_display = ("time", "action_and_operator", "key_and_endpoint", "short_note")
    list_filter = (
        _lists.DatabaseFilter,
        _lists.AttentionFilter,
        "action",
        _lists.OPERATORS,
        _lists.DAYS,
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


def who_settled(
    command_id: object, actions: Sequence[str] = (Action.RELEASED, Action.COMPLETED)
) -> str:
    """The latest of these decisions about an operation, if there is one."""
    with suppress(ValueError):
        for alias in _settings.databases():
            entries = _lists.visible(Reconciliation, alias).filter(command_id=UUID(str(command_id)))
            if entry := entries.filter(action__in=actions).order_by("created_at").last():
                if entry.action == Action.ERASED:
                    message = _("%(who)s already erased the response of %(key)s, at %(time)s.")
                else:
                    message = _("%(who)s already settled %(key)s (%(action)s), at %(time)s.")
                return message % {
                    "who": entry.operator or _("the reconciler"),
                    "key": entry.key,
                    "action": entry.get_action_display().lower(),
                    "time": _display.time(entry),
                }
    return ""


def gone(object_id: str) -> str:
    message = _("there is no record of %(id)s. Its worker freed the key, or it was purged.")
    return message % {"id": Truncator(storable(object_id)).chars(40)}


def _trail_of(record: Any) -> Any:
    """The audit entries of its key and of its steps."""
    digests = [record.digest, *_ids.step_digests(record.command_id, record.step_names or ())]
    digests += record.steps.values_list("digest", flat=True) if record.step_names else ()
    return _lists.visible(Reconciliation, record._state.db).filter(digest__in=digests)


def _is_erasable(row: Any) -> bool:
    """A step is erased only with its operation."""
    if isinstance(row, Record) and (row.state not in FINISHED or row.operation_id):
        return False
    if row.response_body is not None or row.notes:
        return True
    if not getattr(row, "step_names", None):
        return False
    return row.steps.filter(state__in=FINISHED).exclude(response_body=None, notes={}).exists()
