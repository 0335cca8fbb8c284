"""Showing, retrying and discarding queued calls."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial

from django.contrib import admin, messages
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.http import HttpRequest, HttpResponse, QueryDict
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from .. import _ids, _settings, reconciliation
from .._calls.registry import registry
from .._phases import (
    UNFINISHED_PHASES,
    UNRESOLVED,
    CallPhase,
    Mode,
    Phase,
    Wait,
    has_phase,
    in_call_phase,
)
from ..models import QueuedCall, Reconciliation, Record
from . import _bulk, _display, _filters, _lists, _stored, _tree
from ._base import ConsoleAdmin, as_uuid, unquoted
from ._bulk import Decision
from ._display import Context, Text
from ._forms import NoteForm, chosen_ticks, posted
from ._lists import Matches
from ._reasons import Action, who_settled
from ._rows import alias_of, records_with_digest, visible
from ._ticks import Tick

_MOST_IN_A_QUERY = 500


def _given_up_by(time: datetime) -> Q:
    return in_call_phase(CallPhase.GIVEN_UP) & (Q(give_up_at=None) | Q(give_up_at__lte=time))


def _failed_by(time: datetime) -> Q:
    return _given_up_by(time) | (in_call_phase(CallPhase.FAILING) & Q(failing_since__lte=time))


def _could_be_discarded_by(time: datetime) -> Q:
    return _given_up_by(time) & ~_has_a_record_to_settle()


def _has_a_record_to_settle() -> Q:
    """Discarding ends only an operation that has stopped, and has no reservation in doubt."""
    unfinished = Record.objects.filter(has_phase(*UNFINISHED_PHASES))
    steps = unfinished.filter(operation_id=OuterRef("command_id")).exclude(mode=Mode.RESUMABLE)
    cannot_be_ended = Q(resume_within=None) | has_phase(Phase.RUNNING) | Exists(steps)
    return Q(Exists(unfinished.filter(cannot_be_ended, digest=OuterRef("digest"))))


_DECISIONS: dict[str, Decision[QueuedCall]] = {
    "retry": Decision(
        title=_("Try again"),
        action=Action.RETRIED,
        carry_out=reconciliation.retry,
        done=ngettext_lazy("%d call is due now.", "%d calls are due now."),
        fitted_by=_failed_by,
    ),
    "discard": Decision(
        title=_("Discard"),
        action=Action.DISCARDED,
        carry_out=reconciliation.discard,
        done=ngettext_lazy("%d call was discarded.", "%d calls were discarded."),
        fitted_by=_could_be_discarded_by,
    ),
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
    list_filter = (_filters.DatabaseFilter, _filters.CallStateFilter, _filters.FunctionFilter)
    filter_parameters = ("state", "function")
    large_fields = ("arguments", "failure_details")
    actions = ("retry_selected", "discard_selected")
    routes = {
        "retry": "retry/",
        "discard": "discard/",
        "retry_all": "retry/all/",
        "discard_all": "discard/all/",
    }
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
            messages.warning(request, self._why_not(request, "retry", Tick(object_id, None)))
            return self.back_to_list(request)
        arguments = _stored.read(call)
        record = _record_of(call)
        parent = call.parent
        awaited = _awaited_by(call, record)
        entries = visible(Reconciliation.objects.using(alias_of(call))).filter(command_id=call.pk)
        context: Context = {
            **_display.describe(call),
            "title": str(self.opts.verbose_name).capitalize(),
            "state": _display.state_of(call),
            "why_unreadable": arguments.why_unreadable,
            "owner": parent,
            "owner_url": self.link_to(request, parent),
            "history": self.history(request, entries),
        }
        origin = _tree.origin_of(parent) if parent else None
        if origin != parent:
            context["origin"] = origin
            context["origin_url"] = self.link_to(request, origin)
        if awaited:
            context["awaited"] = _display.name(awaited)
            context["awaited_url"] = self.link_to(request, awaited)
        if record:
            context["record"] = _display.describe(record)
            context["record_url"] = self.link_to(request, record)
        if self.may(request, "view_response"):
            context["stored"] = _stored.shown(arguments.result)
            context["exception"] = _stored.failure_details(call)
        if self.has_reconcile_permission(request):
            context["decisions"] = {
                decision: self.url(request, decision, id=self.tick(call))
                for decision in _DECISIONS
                if not _objection(call, decision)
            }
        return self.page(request, "call", alias_of(call), context)

    # All that the list matches

    def decisions_about_all(self, request: HttpRequest) -> list[tuple[Text, str]]:
        phase = _filters.chosen_phase(request)
        offered: list[tuple[Text, str]] = []
        if phase in (CallPhase.GIVEN_UP, CallPhase.FAILING):
            offered.append((_("Try all of these again"), "retry_all"))
        if phase == CallPhase.GIVEN_UP:
            offered.append((_("Discard all of these"), "discard_all"))
        return self.links_about_all(request, offered)

    def retry_all_view(self, request: HttpRequest) -> HttpResponse:
        return self._decide_about_all(request, "retry")

    def discard_all_view(self, request: HttpRequest) -> HttpResponse:
        return self._decide_about_all(request, "discard")

    def _decide_about_all(self, request: HttpRequest, decision: str) -> HttpResponse:
        page = _bulk.AboutAll(self, request, _DECISIONS[decision])
        form = NoteForm(posted(request))
        return page.respond("decide", lambda calls: form, partial(_consequences, decision))

    # Those that were ticked

    @admin.action(description=_DECISIONS["retry"].title, permissions=["reconcile"])
    def retry_selected(self, request: HttpRequest, ticks: list[Tick]) -> HttpResponse:
        return self._decide(request, "retry", ticks, answer=None)

    @admin.action(description=_DECISIONS["discard"].title, permissions=["reconcile"])
    def discard_selected(self, request: HttpRequest, ticks: list[Tick]) -> HttpResponse:
        return self._decide(request, "discard", ticks, answer=None)

    def retry_view(self, request: HttpRequest) -> HttpResponse:
        return self._decide(request, "retry", chosen_ticks(request), posted(request))

    def discard_view(self, request: HttpRequest) -> HttpResponse:
        return self._decide(request, "discard", chosen_ticks(request), posted(request))

    def _decide(
        self, request: HttpRequest, name: str, ticks: list[Tick], answer: QueryDict | None
    ) -> HttpResponse:
        """Ask about these calls or, given a valid answer, retry or discard them."""
        self.require(request, "reconcile")
        decision = _DECISIONS[name]
        form = NoteForm(answer)
        calls = []
        unfit = []
        for tick in ticks:
            call = self._awaiting_decision(request, name, tick)
            if call and (not form.is_valid() or decision.tried_on(call, request, form)):
                calls.append(call)
            else:
                unfit.append(tick)
        refused = _bulk.refused_ticks(request, decision, unfit)
        done = len(ticks) - len(refused)
        why = partial(self._why_not, request, name)
        _bulk.warn_of(request, refused, why, others_remain=bool(done))
        if calls and not form.is_valid():
            return self._ask(request, name, form, calls)
        if done:
            self.succeeded(request, decision.done % done)
        elif len(ticks) == 1:
            return self.back_to(request, ticks[0].id)
        return self.back_to_list(request, calls)

    def _awaiting_decision(self, request: HttpRequest, name: str, tick: Tick) -> QueuedCall | None:
        call = self.get_object(request, tick.id)
        if call is None or tick.version != self.as_seen(call) or _objection(call, name):
            return None
        return call

    def _ask(
        self, request: HttpRequest, name: str, form: NoteForm, calls: list[QueuedCall]
    ) -> HttpResponse:
        ticks = [self.tick(call) for call in calls]
        # With its one call in the address, the page can be opened again after a login.
        query = {"id": ticks[0]} if len(ticks) == 1 else {}
        context: Context = {
            **_consequences(name, calls),
            "title": _DECISIONS[name].title,
            "action": self.url(request, name, **query),
            "form": form,
            "ids": ticks,
        }
        return self.confirmation(request, "decide", calls, context)

    def _why_not(self, request: HttpRequest, decision: str, tick: Tick) -> str:
        call = self.get_object(request, tick.id)
        if call is None:
            gone = _("This call is no longer queued. It has succeeded, or was cancelled.")
            return who_settled(tick.id, [Action.DISCARDED]) or str(gone)
        who_retried = who_settled(tick.id, [Action.RETRIED], tick.seen_at) if tick.seen_at else ""
        changed = _("%(key)s has changed since you saw it. Look at it again.")
        return who_retried or _objection(call, decision) or changed % {"key": _display.name(call)}


def _record_of(call: QueuedCall) -> Record | None:
    return records_with_digest(alias_of(call), call.digest).defer("response_body").first()


def _awaited_by(call: QueuedCall, record: Record | None) -> Record | QueuedCall | None:
    """What a waiting call waits for, if that has a page."""
    if call.waiting_for == Wait.TURN:
        return visible(QueuedCall.objects.using(alias_of(call))).filter(turn=call.line).first()
    if call.waits_for is None:
        return record
    for alias in _settings.databases():
        found = records_with_digest(alias, call.waits_for).defer("response_body").first()
        if found:
            return found
    return None


def _objection(call: QueuedCall, decision: str) -> str:
    """Why this decision cannot be made about the call. Empty if it can."""
    facts = {"key": _display.name(call), "state": _display.label(call)}
    if decision == "retry":
        if call.phase in (CallPhase.GIVEN_UP, CallPhase.FAILING):
            return ""
        return _("%(key)s needs no retry. Its state is “%(state)s”.") % facts
    if call.phase != CallPhase.GIVEN_UP:
        return _("%(key)s is not given up. Its state is “%(state)s”.") % facts
    stored = QueuedCall.objects.using(alias_of(call)).filter(pk=call.pk)
    if stored.filter(_has_a_record_to_settle()).exists():
        return _("%(key)s has begun. Settle its record, or try it again.") % facts
    return ""


def _consequences(decision: str, calls: Sequence[QueuedCall]) -> Context:
    """What `decide.html` tells the operator."""
    context: Context = {"decision": decision, "count": len(calls)}
    if decision == "retry":
        context["has_retention"] = any(_may_have_a_retention(call.name) for call in calls)
    else:
        begun = 0
        steps_in_doubt: Counter[str] = Counter()
        for operations in _unfinished_operations_of(calls):
            command_ids = list(operations.values_list("command_id", flat=True))
            begun += len(command_ids)
            steps = Record.objects.using(operations.db).filter(operation_id__in=command_ids)
            unfinished = steps.filter(state__in=UNRESOLVED)
            steps_in_doubt.update(unfinished.values_list("view_name", flat=True))
        context |= {"begun": begun, "steps_in_doubt": steps_in_doubt.most_common(10)}
    return context


def _may_have_a_retention(name: str) -> bool:
    """This process may not have imported the function."""
    functions = registry.get(name, {}).values()
    return not functions or any(function.rules.retention for function in functions)


def _unfinished_operations_of(calls: Sequence[QueuedCall]) -> Iterator[QuerySet[Record]]:
    for alias in {alias_of(call) for call in calls}:
        digests = [call.digest for call in calls if alias_of(call) == alias]
        records = Record.objects.using(alias).filter(state__in=UNRESOLVED, mode=Mode.RESUMABLE)
        for start in range(0, len(digests), _MOST_IN_A_QUERY):
            yield records.filter(digest__in=digests[start : start + _MOST_IN_A_QUERY])
