"""Showing, retrying and discarding queued calls."""

from typing import Literal

from django.contrib import admin, messages
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, QueryDict
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from .. import _ids, reconciliation
from .._phases import CallPhase
from ..models import QueuedCall, Reconciliation, Record
from . import _display, _filters, _lists, _stored
from ._base import ConsoleAdmin, as_uuid, unquoted
from ._decisions import has_finished
from ._display import Context, Text
from ._forms import NoteForm, chosen_ids, posted
from ._lists import Matches
from ._reasons import Action, who_settled
from ._rows import alias_of, records_with_digest, visible

_Decision = Literal["retry", "discard"]
_TITLES: dict[_Decision, Text] = {"retry": _("Try again"), "discard": _("Discard")}
_DONE = {
    "retry": ngettext_lazy("%d call is due now.", "%d calls are due now."),
    "discard": ngettext_lazy("%d call was discarded.", "%d calls were discarded."),
}


class QueuedCallAdmin(ConsoleAdmin[QueuedCall]):
    """The list of queued calls that are yet to succeed, and the page of each.

    Viewing them needs the permission `view_queuedcall`. With `reconcile` as well, an operator can
    retry or discard one, and with `view_response` sees its arguments. It is on Django's default
    admin site. For another site::

        site.register(QueuedCall, QueuedCallAdmin)

    Args:
        model: `QueuedCall`.
        admin_site: The site that it is registered on.
    """

    list_display = ("key_and_endpoint", "state_badge", "age", "last_failure")
    list_filter = (_filters.DatabaseFilter, _filters.CallStateFilter)
    filter_parameters = ("state",)
    large_fields = ("arguments", "failure_details")
    actions = ("retry_selected", "discard_selected")
    routes = {"retry": "retry/", "discard": "discard/"}
    search_help_text = _(
        "A whole key, a call's id, the command id that queued it, or the name of a function "
        "among the newest calls. Case matters."
    )

    def as_seen(self, row: QueuedCall) -> str:
        return f"{row.pk}.{row.attempts}"

    def is_named(self, text: str) -> Q:
        named = Q(key__in={text, _ids.normalised(text)})
        uuid = as_uuid(text)
        if uuid:
            named |= Q(pk=uuid) | Q(parent_id=uuid)
        return named

    def search(self, rows: QuerySet[QueuedCall], term: str) -> Matches[QueuedCall]:
        # No index finds a function's name, so only the newest calls are read for it.
        newest_first = rows.order_by("-id").values_list("id", flat=True)
        first_left_out = newest_first[_lists.STRETCH :].first()
        recent = rows.filter(id__gt=first_left_out) if first_left_out else rows
        return Matches([self.named_by(rows, term), recent.filter(name=unquoted(term))])

    @admin.display(description=_("failure"))
    def last_failure(self, call: QueuedCall) -> str:
        return _display.failure(call)

    def detail_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        call = self.get_object(request, object_id)
        if call is None:
            messages.warning(request, self._why_not(request, object_id, "retry"))
            return self.back_to_list(request)
        arguments = _stored.read(call)
        record = _record_of(call)
        parent = call.parent
        entries = visible(Reconciliation.objects.using(alias_of(call))).filter(command_id=call.pk)
        context: Context = {
            **_display.describe(call),
            "title": str(self.opts.verbose_name).capitalize(),
            "why_unreadable": arguments.why_unreadable,
            "owner": parent,
            "owner_url": self.link_to(request, parent),
            "history": self.history(request, entries),
        }
        if record:
            context["record"] = _display.describe(record)
            context["record_url"] = self.link_to(request, record)
        if self.may(request, "view_response"):
            context["stored"] = _stored.shown(arguments.result)
            context["exception"] = _stored.failure_details(call)
        if self.has_reconcile_permission(request):
            context["decisions"] = {
                decision: self.url(request, decision, id=self.as_seen(call))
                for decision in _TITLES
                if not _objection(call, decision)
            }
        return self.page(request, "call", alias_of(call), context)

    @admin.action(description=_TITLES["retry"], permissions=["reconcile"])
    def retry_selected(self, request: HttpRequest, ticks: list[str]) -> HttpResponse:
        return self._decide(request, "retry", ticks, answer=None)

    @admin.action(description=_TITLES["discard"], permissions=["reconcile"])
    def discard_selected(self, request: HttpRequest, ticks: list[str]) -> HttpResponse:
        return self._decide(request, "discard", ticks, answer=None)

    def retry_view(self, request: HttpRequest) -> HttpResponse:
        return self._decide(request, "retry", chosen_ids(request), posted(request))

    def discard_view(self, request: HttpRequest) -> HttpResponse:
        return self._decide(request, "discard", chosen_ids(request), posted(request))

    def _decide(
        self, request: HttpRequest, decision: _Decision, ticks: list[str], answer: QueryDict | None
    ) -> HttpResponse:
        """Ask about these calls or, given a valid answer, retry or discard them."""
        self.require(request, "reconcile")
        form = NoteForm(answer)
        calls = []
        refused_ticks = []
        for tick in dict.fromkeys(ticks):
            call = self.get_object(request, _call_id(tick))
            if call is None or tick != self.as_seen(call) or _objection(call, decision):
                refused_ticks.append(tick)
                continue
            try:
                if form.is_valid():
                    _carry_out(decision, call, by=request.user, note=form.cleaned_data["note"])
            except reconciliation.StateChanged:
                refused_ticks.append(tick)
            else:
                calls.append(call)

        for tick in refused_ticks:
            reason = self._why_not(request, tick, decision)
            self.warn_of_refused(request, reason, others_remain=bool(calls))
        if not calls:
            return self.back_to_list(request)
        if not form.is_valid():
            return self._ask(request, decision, form, calls)
        messages.success(request, _DONE[decision] % len(calls))
        return self.back_to_list(request, calls)

    def _ask(
        self, request: HttpRequest, decision: _Decision, form: NoteForm, calls: list[QueuedCall]
    ) -> HttpResponse:
        context: Context = {
            "title": _TITLES[decision],
            "action": self.url(request, decision),
            "form": form,
            "ids": [self.as_seen(call) for call in calls],
            "decision": decision,
        }
        return self.confirmation(request, "decide", calls, context)

    def _why_not(self, request: HttpRequest, tick: str, decision: _Decision) -> str:
        call = self.get_object(request, _call_id(tick))
        if call is None:
            gone = _("This call is no longer queued. A call is deleted once it has succeeded.")
            return who_settled(_call_id(tick), [Action.DISCARDED]) or str(gone)
        changed = _("%(key)s has changed since you saw it. Look at it again.") % {"key": call.key}
        return _objection(call, decision) or changed


def _call_id(tick: str) -> str:
    return tick.partition(".")[0]


def _record_of(call: QueuedCall) -> Record | None:
    return records_with_digest(alias_of(call), call.digest).defer("response_body").first()


def _objection(call: QueuedCall, decision: _Decision) -> str:
    """Why this decision cannot be made about the call. Empty if it can."""
    if decision == "retry":
        if call.phase not in (CallPhase.GIVEN_UP, CallPhase.FAILING):
            return _("%(key)s is not failing.") % {"key": call.key}
        return ""
    if call.phase != CallPhase.GIVEN_UP:
        return _("%(key)s is not given up.") % {"key": call.key}
    record = _record_of(call)
    if record and not has_finished(record):
        return _("%(key)s has begun. Settle its record, or try it again.") % {"key": call.key}
    return ""


def _carry_out(decision: _Decision, call: QueuedCall, *, by: object, note: str) -> None:
    if decision == "retry":
        reconciliation.retry(call, by=by, note=note)
    else:
        reconciliation.discard(call, by=by, note=note)
