"""Showing, retrying and discarding queued calls."""

from contextlib import suppress
from datetime import datetime
from typing import Any
from uuid import UUID

from django.contrib import admin, messages
from django.db.models import Q
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from .. import _ids, reconciliation
from ..models import Reconciliation, Record
from . import _decisions, _display, _filters, _lists, _stored
from ._base import ConsoleAdmin, bare, database
from ._forms import NoteForm, posted
from ._reasons import Action, who_settled

_TITLES = {"retry": _("Try again"), "discard": _("Discard")}
_DONE = {
    "retry": ngettext_lazy("%d call is due now.", "%d calls are due now."),
    "discard": ngettext_lazy("%d call was discarded.", "%d calls were discarded."),
}


def _record(call: Any, digest: object) -> Any:
    records = _lists.visible(Record, call._state.db).with_phase()
    return records.filter(digest=digest).defer("response_body").first()


def _objection(call: Any, decision: str) -> str:
    if decision == "retry":
        return "" if call.phase in ("given_up", "failing") else str(_("%(key)s is not failing."))
    if call.phase != "given_up":
        return str(_("%(key)s is not given up."))
    if (record := _record(call, call.digest)) and not _decisions.has_finished(record):
        return str(_("%(key)s has begun. Settle its record, or try it again."))
    return ""


class QueuedCallAdmin(ConsoleAdmin):
    list_display = ("key_and_endpoint", "state_badge", "age", "last_failure")
    list_filter = (_filters.DatabaseFilter, _filters.CallStateFilter)
    filter_parameters = ("state",)
    large_fields = ("arguments",)
    actions = ("retry_selected", "discard_selected")
    routes = {"retry": "retry/", "discard": "discard/"}
    search_help_text = _(
        "A whole key, a call's id, the command id that queued it, or the name of a function "
        "among the newest calls. Case matters."
    )

    def as_seen(self, call: Any) -> str:
        return f"{call.pk}.{call.attempts}"

    def is_named(self, text: str) -> Q:
        named = Q(key__in={text, _ids.normalised(text)})
        with suppress(ValueError):
            named |= Q(pk=UUID(text)) | Q(parent_id=UUID(text))
        return named

    def search(self, rows: Any, term: str) -> tuple[list[Any], datetime | None]:
        newest = rows.order_by("-id").values_list("id", flat=True)[_lists.STRETCH :].first()
        recent = rows.filter(id__gt=newest) if newest else rows
        return [self._named(rows, term), recent.filter(name=bare(term))], None

    @admin.display(description=_("failure"))
    def last_failure(self, call: Any) -> str:
        return _display.describe(call)["failure"]

    def detail_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if (call := self.get_object(request, object_id)) is None:
            messages.warning(request, self._why_not(request, object_id, "retry"))
            return HttpResponseRedirect(self.list_url(request))
        arguments, why_unreadable = _stored.read(call)
        record, parent = _record(call, call.digest), call.parent
        entries = _lists.visible(Reconciliation, call._state.db).filter(command_id=call.pk)
        context = {
            "title": str(self.opts.verbose_name).capitalize(),
            "database": database(call._state.db),
            "stored": self.may(request, "view_response") and _stored.shown(arguments),
            "why_unreadable": why_unreadable,
            "record": record and _display.describe(record),
            "record_url": self.link_to(request, record),
            "owner": parent,
            "owner_url": self.link_to(request, parent),
            "history": self.history(request, entries),
            "decisions": {
                decision: self.url(request, decision, id=self.as_seen(call))
                for decision in _TITLES
                if self.has_reconcile_permission(request) and not _objection(call, decision)
            },
        }
        return self.page(request, "call", call._state.db, **context, **_display.describe(call))

    @admin.action(description=_TITLES["retry"], permissions=["reconcile"])
    def retry_selected(self, request: HttpRequest, ticks: Any) -> HttpResponse:
        return self._decide(request, "retry", ticks, None)

    @admin.action(description=_TITLES["discard"], permissions=["reconcile"])
    def discard_selected(self, request: HttpRequest, ticks: Any) -> HttpResponse:
        return self._decide(request, "discard", ticks, None)

    def retry_view(self, request: HttpRequest, decision: str = "retry") -> HttpResponse:
        data = posted(request)
        return self._decide(request, decision, (data or request.GET).getlist("id"), data)

    def discard_view(self, request: HttpRequest) -> HttpResponse:
        return self.retry_view(request, "discard")

    def _decide(self, request: Any, decision: str, ticks: list[str], data: Any) -> HttpResponse:
        """Ask about these calls or, given the answer as `data`, retry or discard them."""
        self.require(request, "reconcile")
        calls, form = {}, NoteForm(data)
        for tick in dict.fromkeys(ticks):
            call = self.get_object(request, tick.partition(".")[0])
            if call and tick == self.as_seen(call) and not _objection(call, decision):
                with suppress(reconciliation.StateChanged):
                    if form.is_valid():
                        act = getattr(reconciliation, decision)
                        act(call, by=request.user, **form.cleaned_data)
                    calls[tick] = call
        message = _("Left out: %(reason)s") if calls else _("Nothing was changed: %(reason)s")
        for tick in dict.fromkeys(tick for tick in ticks if tick not in calls):
            messages.warning(request, message % {"reason": self._why_not(request, tick, decision)})
        rows = list(calls.values())
        if rows and not form.is_valid():
            context = {"title": _TITLES[decision], "action": self.url(request, decision)}
            context |= {"form": form, "ids": list(calls), "decision": decision}
            return self.confirmation(request, "decide", rows, **context)
        if rows:
            messages.success(request, _DONE[decision] % len(rows))
        return HttpResponseRedirect(self.list_url(request, rows[0]._state.db if rows else ""))

    def _why_not(self, request: HttpRequest, tick: str, decision: str) -> str:
        call_id = tick.partition(".")[0]
        if (call := self.get_object(request, call_id)) is None:
            gone = _("This call is no longer queued. A call is deleted once it has succeeded.")
            return who_settled(call_id, [Action.DISCARDED]) or str(gone)
        changed = _("%(key)s has changed since you saw it. Look at it again.")
        return (_objection(call, decision) or changed) % {"key": call.key}
