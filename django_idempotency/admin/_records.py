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
from django.utils.timesince import timesince
from django.utils.translation import gettext_lazy as _

from .. import _ids, _settings, reconciliation
from .._text import storable
from ..models import FINISHED, CommandReceipt, Kind, Mode, Reconciliation, Record, Reservation
from . import _display, _lists
from ._base import ConsoleAdmin, bare, database
from ._forms import NoteForm, posted

Action = Reconciliation.Action
_NO_EFFECT = "mark_no_effect()"


class KeyAdmin(ConsoleAdmin):
    """For rows that have a key, a caller and perhaps a response."""

    detail_template: str
    routes = {"erase": "<object_id>/erase/", "body": "<object_id>/body/"}
    search_help_text = _("A whole key, command id, request id, caller, name or path. Case matters.")

    def for_list(self, rows: Any) -> Any:
        return _display.annotated(rows).defer("response_body", "response_headers", "notes")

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

    @admin.display(description=_("key"))
    def key_and_endpoint(self, row: Any) -> str:
        key = Truncator(_display.key(row)).chars(40)
        endpoint = Truncator(_display.endpoint(row)).chars(70)
        return format_html("<code>{}</code> <small>{}</small>", key, endpoint)

    def link_to(self, request: HttpRequest, row: Any) -> str:
        """The page of any record or audit entry, or nothing if this operator may not see it."""
        for other in self.visible_admins(request) if row else ():
            if other.model in _lists_with(row):
                return other.url_of(None, row)
        return ""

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

    def steps(self, request: HttpRequest, operation: Any) -> list[dict[str, Any]]:
        """In the order in which they began. One that was released has left only its name."""
        if not getattr(operation, "step_names", None):
            return []
        digests = _ids.step_digests(operation.command_id, operation.step_names)
        late = _trail_of(operation).filter(action=Action.LATE_RESULT)
        late = {str(each) for (each,) in late.exclude(failure=_NO_EFFECT).values_list("digest")}
        steps = {
            name: {"name": name, "is_late": digest in late}
            for name, digest in zip(operation.step_names, digests, strict=True)
        }
        # Whoever finishes an operation by hand needs what its steps gave.
        with_results = operation.state not in FINISHED and self.may(request, "view_response")
        records = _display.annotated(operation.steps)
        for record in records if with_results else records.defer("response_body"):
            steps.setdefault(record.step_name, {"name": record.step_name}).update(
                _display.describe(record),
                url=self.link_to(request, record),
                mode=_display.MODES[record.mode],
                stored=with_results and _display.shown(_display.read(record)[0]),
                needs_a_person=_display.condition(record) in _display.WAITING,
            )
        return list(steps.values())

    def confirmation(
        self, request: HttpRequest, template: str, rows: Sequence[Any], **context: Any
    ) -> HttpResponse:
        context["subjects"] = [_display.describe(each) for each in rows]
        if len(rows) == 1:
            context |= {"row": rows[0], "back_url": self.url_of(request, rows[0])}
            context["steps"] = self.steps(request, rows[0])
        return self.page(request, template, rows[0]._state.db, **context)

    def unchanged(self, request: HttpRequest, object_id: str, reason: str) -> HttpResponse:
        messages.warning(request, _("Nothing was changed: %(reason)s") % {"reason": reason})
        return self.back_to(request, object_id)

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

    @admin.display(description=_("state"))
    def state_badge(self, record: Any) -> str:
        return _display.badge(record)

    @admin.display(description=_("age"))
    def age(self, record: Any) -> str:
        return timesince(record.created_at, record.now, depth=1)

    @admin.display(description=_("caller"))
    def caller(self, record: Any) -> str:
        return Truncator(_display.caller(record)).chars(60)

    def detail_context(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        trail = _trail_of(row)
        trail = trail if self.may(request, "view_reconciliation") else trail.none()
        context = {
            "condition": _display.condition(row),
            "is_overdue": row.now - row.created_at > _display.OVERDUE,
            "history": [
                (entry, self.link_to(request, entry))
                for entry in trail.order_by("created_at").defer("response_body")
            ],
            "steps": self.steps(request, row),
            "owner": (owner := row.operation),
            "owner_url": self.link_to(request, owner),
        }
        if row.operation_id or row.resume_within:
            context["title"] = _("Step") if row.operation_id else _("Resumable operation")
        return context


class CommandReceiptAdmin(RecordAdmin):
    list_filter = (_lists.DatabaseFilter, _lists.ReceiptStateFilter, _lists.DAYS)


class ReconciliationAdmin(KeyAdmin):
    detail_template = "audit_entry"
    change_list_template = "django_idempotency/audit_list.html"
    list_display = ("time", "action_and_operator", "key_and_endpoint", "short_note")
    list_filter = (_lists.DatabaseFilter, "action", _lists.OPERATORS, _lists.DAYS)
    filter_parameters = ("action__exact", "operator")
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
    return _lists.visible(Reconciliation, record._state.db).filter(digest__in=digests)


def _lists_with(row: Any) -> list[Any]:
    if not isinstance(row, Record):
        return [Reconciliation]
    if row.mode != Mode.RECEIPT:
        return [Reservation]
    return [CommandReceipt] if row.kind == Kind.REQUEST else [Reservation, CommandReceipt]


def _is_erasable(row: Any) -> bool:
    """A step is erased only with its operation."""
    if isinstance(row, Record) and (row.state not in FINISHED or row.operation_id):
        return False
    if row.response_body is not None or row.notes:
        return True
    if not getattr(row, "step_names", None):
        return False
    return row.steps.filter(state__in=FINISHED).exclude(response_body=None, notes={}).exists()
