"""Showing and erasing records and audit entries."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.views.main import SEARCH_VAR
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.http import content_disposition_header
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from .. import _settings, reconciliation
from .._http import keys
from .._text import storable
from ..models import FINISHED, CommandReceipt, Reconciliation, Record, Reservation, State, UtcNow
from . import _base, _display, _lists
from ._base import ConsoleAdmin
from ._forms import NoteForm, posted, posted_note


def name_of(record: Any) -> str:
    """A freed key gets a new command id. A resumable record keeps its own, so it adds its token.

    The name also says how far its worker had got. One that has reported back or begun a step since
    was alive while the operator looked for its effect.
    """
    token = f".{record.lease}.{len(record.step_names or ())}" if record.lease else ""
    return f"{record.command_id}{token}" + (".running" if record.state == State.RUNNING else "")


def command_id_in(name: str) -> str:
    return name.partition(".")[0]


def is_current(record: Any, name: str) -> bool:
    is_only_attempt = not record.lease and name.lower() == str(record.command_id)
    return is_only_attempt or name.lower() == name_of(record)


Action = Reconciliation.Action
SETTLING = (Action.RELEASED, Action.COMPLETED)
_DOUBLE_CLICK = timedelta(minutes=1)


def just_done(request: Any, attempt: str, action: str, note: str) -> Any:
    """The entry that this very form wrote a moment ago, if it was sent twice."""
    own = {"action": action, "operator": request.user.get_username(), "note": storable(note)}
    recent = _rows(Reconciliation, attempt, created_at__gte=UtcNow() - _DOUBLE_CLICK, **own)
    return next(filter(_still_stands, recent), None)


def say(
    request: Any, attempt: str, *, actions: Sequence[str] = SETTLING, alone: bool = True
) -> None:
    """`alone` is false where the action goes ahead for other rows."""
    message = _("Nothing was changed: %(reason)s") if alone else _("Left out: %(reason)s")
    messages.warning(request, message % {"reason": _reason(attempt, actions)})


def _reason(attempt: str, actions: Sequence[str]) -> str:
    if entry := next(
        filter(_still_stands, _rows(Reconciliation, attempt, action__in=actions)), None
    ):
        if entry.action == Action.ERASED:
            message = _("%(who)s already erased the response of %(key)s, at %(time)s.")
        else:
            message = _("%(who)s already settled %(key)s (%(action)s), at %(time)s.")
        return message % {
            "who": entry.operator or _("the reconciler"),
            "key": entry.key,
            "action": entry.get_action_display().lower(),
            "time": _display.time(entry.created_at),
        }
    if (record := next(_rows(Record, attempt), None)) is None:
        message = _("there is no record of %(id)s. Its worker freed the key, or it was purged.")
        return message % {"id": Truncator(storable(attempt)).chars(40)}
    if Action.ERASED in actions:
        message = _("%(key)s has no response to erase.")
    elif record.state in FINISHED and record.response_status:
        message = _("the worker of %(key)s finished by itself, with status %(status)s.")
    elif record.state in FINISHED:
        message = _("the worker of %(key)s finished by itself.")
    elif _display.condition(record) == "running":
        message = _("%(key)s is still running.")
    elif step := _base.in_the_way(record):
        message = _("the step “%(step)s” of %(key)s has to end or be settled first.")
        return message % {"step": step.step_name, "key": record.key}
    elif not _display.can_be_settled(record):
        message = _("%(key)s is a step that the next retry of its operation will resume.")
    else:
        message = _("%(key)s has changed since you saw it. Look at it again.")
    return message % {"key": record.key, "status": record.response_status}


def _still_stands(entry: Any) -> bool:
    """A released resumable operation keeps its command id, and may have been tried again since."""
    record = Record.objects.using(entry._state.db).filter(command_id=entry.command_id)
    tried_since = record.filter(abandon_at__gt=entry.created_at)
    return entry.action != Action.RELEASED or not tried_since.exists()


def _rows(model: Any, attempt: str, **conditions: Any) -> Iterator[Any]:
    command_id = command_id_in(attempt)
    for alias in _settings.databases() if keys.fits(command_id, keys.ANY_UUID) else ():
        rows = model.objects.using(alias).filter(command_id=command_id, **conditions)
        yield from _display.for_display(rows).order_by("-created_at")[:1]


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
        say(request, object_id, actions=[Action.ERASED])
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
        say(request, str(row.command_id), actions=[Action.ERASED])
    return console.back_to(request, object_id)


def _is_erased(request: HttpRequest, row: Any) -> bool:
    note = posted_note(request)
    if is_erasable(row):
        try:
            reconciliation.erase_response(row, by=request.user, note=note)
            return True
        except reconciliation.StateChanged:
            pass
    return bool(just_done(request, str(row.command_id), Action.ERASED, note))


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


class OperationAdmin(ConsoleAdmin):
    detail_template: str

    change_list_template = "django_idempotency/list.html"
    search_fields = ("key",)
    search_help_text = _("A whole key, command id, request id, caller, path or function name.")
    paginator = _lists.CappedPaginator
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    list_max_show_all = 0
    sortable_by = ()

    def get_urls(self) -> list[URLPattern]:
        patterns = [*self.own_urls(), *super().get_urls()]
        for each in patterns:
            each.callback = _base.telling_of_lost_forms(self.admin_site, each.callback)
        return patterns

    def own_urls(self) -> list[URLPattern]:
        return [
            self.route("<object_id>/erase/", "erase", erase_view),
            self.route("<object_id>/body/", "body", type(self).body_view),
        ]

    # The list

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        # Django allows any column in the query string, which would let a viewer probe bodies.
        return lookup in _lists.PARAMETERS

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[_lists.OperationList]:
        return _lists.OperationList

    def get_queryset(self, request: HttpRequest) -> Any:
        rows = _lists.rows_of(self.model, _lists.chosen_database(request))
        return _display.for_display(rows).defer("response_body", "response_headers", "notes")

    def get_search_results(self, request: Any, queryset: Any, search_term: str) -> Any:
        if search_term.strip():
            queryset, request.searched_back_to = _lists.matching(
                queryset, search_term, _lists.MAX_LISTED
            )
        return queryset, False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        context = {
            "title": str(self.opts.verbose_name_plural).capitalize(),
            "matches_elsewhere": list(self._matches_elsewhere(request)),
            "max_listed": _lists.MAX_LISTED,
            **self.list_context(request),
        }
        return super().changelist_view(request, {**context, **(extra_context or {})})

    def list_context(self, request: HttpRequest) -> dict[str, Any]:
        return {}

    def _matches_elsewhere(self, request: HttpRequest) -> Iterator[dict[str, Any]]:
        if not (term := request.GET.get(SEARCH_VAR, "").strip()):
            return
        lists = {
            (other, alias): _lists.rows_of(model, alias)
            for model in (Reservation, CommandReceipt, Reconciliation)
            if (other := self.visible_admin(request, model))
            for alias in _settings.databases()
        }
        here = self, _lists.chosen_database(request)
        found = [each for each, rows in lists.items() if _lists.matching_id(rows, term, 1).exists()]
        found = found or [
            each
            for each, rows in lists.items()
            if each != here and _lists.matching(rows, term, 1).rows.exists()
        ]
        for other, alias in found:
            if (other, alias) != here:
                yield {
                    "name": other.opts.verbose_name_plural,
                    "database": _display.database(alias),
                    "url": other.list_url(alias, q=term),
                }

    @admin.display(description=_("key"))
    def key_and_endpoint(self, row: Any) -> str:
        key, endpoint = Truncator(row.key).chars(40), Truncator(_display.endpoint(row)).chars(70)
        return format_html("<code>{}</code> <small>{}</small>", key, endpoint)

    # One operation

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        if request.method == "POST" or not self.has_view_permission(request):
            raise PermissionDenied
        if (operation := self.get_object(request, object_id)) is None:
            say(request, object_id)
            return self.redirect(request, self.list_url())
        response = _display.read(operation) if self.may(request, "view_response") else None
        can_erase = is_erasable(operation) and self.may(request, "erase_response")
        return self.page(
            request,
            self.detail_template,
            operation._state.db,
            title=_display.kind(operation) or str(self.opts.verbose_name).capitalize(),
            operation=operation,
            database=_display.database(operation._state.db),
            caller=_display.caller(operation.actor),
            notes=_display.notes(operation),
            has_body=operation.response_body is not None,
            stored=response and _display.stored(response),
            why_unreadable=_display.why_unreadable(operation),
            body_url=self.url_of(operation, "body"),
            erase_url=can_erase and self.keeping_filters(request, self.url_of(operation, "erase")),
            **self.detail_context(request, operation),
        )

    def detail_context(self, request: HttpRequest, operation: Any) -> dict[str, Any]:
        return {}

    def history_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        """Django's log has nothing on these rows, and a record's own page has its history."""
        if not self.has_view_permission(request):
            raise PermissionDenied
        return self.back_to(request, object_id)

    def body_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "view_response")
        operation = self.get_object(request, object_id)
        if not (response := operation and _display.read(operation)):
            raise Http404
        # Never under its own type: a stored page would run its scripts in the admin's origin.
        headers = {
            "Content-Type": "application/octet-stream",
            "Content-Disposition": content_disposition_header(True, f"{operation.command_id}.body"),
            "X-Content-Type-Options": "nosniff",
        }
        return HttpResponse(response.body, headers=headers)


class ReconciliationAdmin(OperationAdmin):
    id_field = "id"
    detail_template = "audit_entry"
    list_display = ("time", "action_and_operator", "key_and_endpoint", "short_note")
    list_filter = (
        _lists.DatabaseFilter,
        _lists.ActionFilter,
        _lists.OperatorFilter,
        ("created_at", _lists.DateFilter),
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
