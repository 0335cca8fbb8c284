"""The two decisions about a reservation: it did not happen, or it happened."""

import zlib
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from uuid import UUID

from django.contrib import admin, messages
from django.contrib.admin.views.main import SEARCH_VAR
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext_lazy

from .. import reconciliation
from .._encryption import CannotDecrypt
from .._engine.mode_changes import NO_LONGER_RESUMABLE
from .._engine.trail import LATE_SUCCESS
from .._phases import IN_DOUBT, Phase, State, has_phase
from ..models import QueuedCall, Record, Reservation
from . import _bulk, _display, _filters, _forms, _lists, _stored
from ._base import MOST_SUBJECTS
from ._bulk import Decision
from ._decisions import can_be_settled, has_finished, may_be_running, step_in_the_way
from ._display import Context, Text
from ._reasons import Action, gone, who_settled
from ._records import RecordAdmin
from ._rows import alias_of, read_time, visible
from ._ticks import Tick


def _in_doubt_by(time: datetime) -> Q:
    has_not_failed_since = Q(failed_at=None) | Q(failed_at__lte=time)
    was_past_its_time = Q(abandon_at__lte=time) & ~Q(resume_until__gt=time)
    was_in_doubt = Q(state=State.INDETERMINATE) | was_past_its_time
    return has_phase(*IN_DOUBT) & Q(created_at__lte=time) & has_not_failed_since & was_in_doubt


def _could_be_released_by(time: datetime) -> Q:
    """Among thousands, nobody would notice the one that is known to have succeeded."""
    return _in_doubt_by(time) & ~Q(failure=LATE_SUCCESS)


_RELEASE: Decision[Reservation] = Decision(
    title=_("It did not happen"),
    action=Action.RELEASED,
    carry_out=reconciliation.release,
    done=ngettext_lazy("Released %d key.", "Released %d keys."),
    fitted_by=_could_be_released_by,
)


class ReservationAdmin(RecordAdmin[Reservation]):
    """The list of reservations, resumable operations and steps, and the pages that settle one.

    Viewing them needs the permission `view_reservation`. With `reconcile` as well, an operator
    can release or complete one. `view_response` shows stored responses, and `erase_response`
    erases them. It is on Django's default admin site. For another site::

        site.register(Reservation, ReservationAdmin)

    Args:
        model: `Reservation`.
        admin_site: The site that it is registered on. Unless that has an `index_template`, its
            front page gains the counts of unfinished work.
    """

    list_filter = (_filters.DatabaseFilter, _filters.ReservationStateFilter, _filters.DAYS)
    actions = ("release_selected",)
    routes = {
        "release": "release/",
        "release_all": "release/all/",
        "complete": "<attempt>/complete/",
        **RecordAdmin.routes,
    }

    def __init__(self, model: type[Reservation], admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        if not admin_site.index_template:
            # It extends the usual front page, so a project's own "admin/index.html" still applies.
            admin_site.index_template = "django_idempotency/index.html"

    def as_seen(self, row: Reservation) -> str:
        return _attempt_of(row)

    def detail_context(self, request: HttpRequest, row: Reservation) -> Context:
        context = super().detail_context(request, row)
        step = step_in_the_way(row)
        # An operation's page settles the step that is in its way.
        to_settle = step or row
        context["step_in_the_way"] = step
        context["can_be_settled"] = can_be_settled(to_settle)
        context["has_lookup"] = to_settle.settles_within is not None
        if self.has_reconcile_permission(request):
            tick = str(Tick(_attempt_of(to_settle), read_time(row)))
            context["release_url"] = self.url(request, "release", id=tick)
            context["complete_url"] = self.url(request, "complete", tick)
            if can_be_settled(to_settle):
                context["provider_keys"] = _provider_keys(row, request.GET.get("name", "").strip())
        return context

    def confirmation(
        self, request: HttpRequest, template: str, rows: Sequence[Reservation], context: Context
    ) -> HttpResponse:
        if len(rows) == 1:
            [record] = rows
            operation = self.get_object(request, _operation_id_of(record)) or record
            context = {
                **context,
                "steps": self.steps(request, record),
                "may_be_running": may_be_running(record) or may_be_running(operation),
                "has_given_up_call": _given_up_calls(operation).exists(),
            }
        return super().confirmation(request, template, rows, context)

    # It did not happen

    def decisions_about_all(self, request: HttpRequest) -> list[tuple[Text, str]]:
        is_a_search = bool(request.GET.get(SEARCH_VAR, "").strip())
        state = request.GET.get("state", "all" if is_a_search else "attention")
        if state not in ("attention", *IN_DOUBT):
            return []
        return self.links_about_all(request, [(_("Release all of these"), "release_all")])

    def release_all_view(self, request: HttpRequest) -> HttpResponse:
        def make_form(records: list[Reservation]) -> _forms.NoteForm:
            return _forms.release_form(_forms.posted(request), records)

        return _bulk.AboutAll(self, request, _RELEASE).respond("release", make_form, _kinds_of)

    @admin.action(description=_("Release: these did not happen"), permissions=["reconcile"])
    def release_selected(self, request: HttpRequest, ticks: list[Tick]) -> HttpResponse:
        return self._release(request, ticks, answer=None)

    def release_view(self, request: HttpRequest) -> HttpResponse:
        return self._release(request, _forms.chosen_ticks(request), _forms.posted(request))

    def _release(
        self, request: HttpRequest, ticks: list[Tick], answer: QueryDict | None
    ) -> HttpResponse:
        """Ask about these attempts or, given a valid answer, release them."""
        self.require(request, "reconcile")
        found = [self._awaiting_decision(request, tick) for tick in ticks]
        records = list({record.pk: record for record in found if record}.values())
        form = _forms.release_form(answer, records)
        accepted = records
        if form.is_valid():
            accepted = [record for record in records if _RELEASE.tried_on(record, request, form)]
        accepted_attempts = set(map(_attempt_of, accepted))
        unfit = [tick for tick in ticks if tick.version not in accepted_attempts]
        refused = _bulk.refused_ticks(request, _RELEASE, unfit)
        done = len(accepted) + len(unfit) - len(refused)
        _bulk.warn_of(request, refused, partial(self._why_not, request), others_remain=bool(done))
        if records and not form.is_valid():
            return self._ask_to_release(request, form, records)
        if done:
            news = _RELEASE.done % done
            if done == len(accepted) == 1:
                news = _("Released %(what)s.") % {"what": _display.name(accepted[0])}
            self._report(request, news, accepted, _("The next retry will run the work again."))
        if len(records) == 1:
            return self._on_from(request, records[0])
        return self.back_to_list(request, records)

    def _ask_to_release(
        self, request: HttpRequest, form: _forms.NoteForm, records: list[Reservation]
    ) -> HttpResponse:
        ticks = [self.tick(record) for record in records]
        subjects = []
        for record in records[:MOST_SUBJECTS]:
            caused = self.caused_by(request, record.operation or record)
            subjects.append({**_display.describe(record), "caused": caused.nodes})
        # With its one attempt in the address, the page can be opened again after a login.
        query = {"id": ticks[0]} if len(ticks) == 1 else {}
        kinds = _kinds_of(records)
        context: Context = {
            **kinds,
            "title": _("Let it resume") if kinds["resumed"] == len(records) else _RELEASE.title,
            "action": self.url(request, "release", **query),
            "form": form,
            "ids": ticks,
            "subjects": subjects,
        }
        return self.confirmation(request, "release", records, context)

    # It happened

    def complete_view(self, request: HttpRequest, attempt: str) -> HttpResponse:
        self.require(request, "reconcile")
        tick = Tick.read(attempt)
        record = self._awaiting_decision(request, tick)
        if record is None:
            return self._not_completed(request, tick)
        form = _forms.completion_form(_forms.posted(request), record)
        if not (form.is_valid() and form.was_previewed()):
            return self._ask_to_complete(request, form, record)
        try:
            reconciliation.complete(record, by=request.user, **form.cleaned_data)
        except reconciliation.StateChanged:
            return self._not_completed(request, tick)
        done = _("Completed %(what)s.") % {"what": _display.name(record)}
        self._report(request, done, [record], _("A retry will get what you wrote."))
        return self._on_from(request, record, is_kept=True)

    def _not_completed(self, request: HttpRequest, tick: Tick) -> HttpResponse:
        record = self.get_object(request, tick.id)
        if record and _bulk.made_already(request, Action.COMPLETED, [tick.id], tick.seen_at):
            self.succeeded(request, _("Completed %(what)s.") % {"what": _display.name(record)})
            return self._on_from(request, record, is_kept=True)
        return self.unchanged(request, tick.id, self._why_not(request, tick))

    def _ask_to_complete(
        self, request: HttpRequest, form: _forms.CompletionForm, record: Reservation
    ) -> HttpResponse:
        context: Context = {"title": _("It happened"), "form": form}
        if self.may(request, "view_response"):
            context["example"] = self._example_for(record)
        if form.is_valid():
            context["stored"] = _stored.shown(form.stored)
        return self.confirmation(request, "complete", [record], context)

    def _example_for(self, record: Reservation) -> Context | None:
        """The newest success of the same code, which shows what a completion has to look like."""
        recent, _back_to = _lists.recent(self.rows_in(alias_of(record)))
        alike = recent.filter(
            mode=record.mode, kind=record.kind, view_name=record.view_name, method=record.method
        )
        successes = alike.exclude(response_body=None).exclude(response_status__gte=300)
        newest = successes.order_by("-created_at").first()
        if newest is None:
            return None
        return _stored.shown(_stored.read(newest).result)

    # What both decisions share

    def _on_from(
        self, request: HttpRequest, record: Reservation, *, is_kept: bool = False
    ) -> HttpResponse:
        """To the page that says what is next for a record that has just been settled."""
        operation = self.get_object(request, _operation_id_of(record))
        call_url = self.link_to(request, _given_up_calls(operation or record).first())
        if call_url:
            return HttpResponseRedirect(call_url)
        if is_kept or record.operation_id or record.lease:
            return self.back_to(request, _operation_id_of(record))
        return self.back_to_list(request, [record])

    def _awaiting_decision(self, request: HttpRequest, tick: Tick) -> Reservation | None:
        """The record, if this attempt still has the key and can be settled now."""
        record = self.get_object(request, tick.id)
        if record is None or tick.version != _attempt_of(record):
            return None
        if not can_be_settled(record) or step_in_the_way(record):
            return None
        return record

    def _report(
        self, request: HttpRequest, done: str, records: list[Reservation], usual_outcome: Text
    ) -> None:
        """Say what was done, and what a retry will now get. For a step, its operation decides."""
        outcomes = set()
        refused_keys = set()
        for record in records:
            operation = self.get_object(request, _operation_id_of(record))
            if _given_up_calls(operation or record).exists():
                outcomes.add(
                    str(_("A call of it is still given up. Try that again, or discard it."))
                )
            elif operation is None or has_finished(operation):
                if record.operation_id:
                    outcomes.add(str(_("No retry will reach a step whose operation has ended.")))
                else:
                    outcomes.add(str(usual_outcome))
            elif operation.phase == Phase.INTERRUPTED:
                outcomes.add(str(_("The next retry will resume the operation.")))
            else:
                refused_keys.add(operation.key)
        self.succeeded(request, " ".join([done, *sorted(outcomes)]))
        if refused_keys:
            message = _("Retries of %(key)s are still refused. Its page says why.")
            messages.warning(request, message % {"key": ", ".join(sorted(refused_keys))})

    def _why_not(self, request: HttpRequest, tick: Tick) -> str:
        """Why this attempt cannot be settled. An earlier decision is not what has changed it."""
        record = self.get_object(request, tick.id)
        is_open = record is not None and not has_finished(record)
        if tick.seen_at or not is_open:
            decision = who_settled(tick.id, since=tick.seen_at)
            if decision:
                return decision
        if record is None:
            return gone(tick.version)
        if is_open:
            return _why_unfinished_is_refused(record)
        return _("the worker of %(key)s finished by itself.") % {"key": record.key}


def _kinds_of(records: Sequence[Record]) -> Context:
    """The numbers that `release.html` gives."""
    resumed = len([record for record in records if _keeps_its_steps(record)])
    of_steps = len([record for record in records if record.operation_id])
    return {
        "freed": len(records) - resumed - of_steps,
        "of_steps": of_steps,
        "resumed": resumed,
        "succeeded": [_display.name(each) for each in records if each.failure == LATE_SUCCESS],
    }


def _keeps_its_steps(record: Record) -> bool:
    return bool(record.resume_within) and record.failure != NO_LONGER_RESUMABLE


def _given_up_calls(operation: Record) -> QuerySet[QueuedCall]:
    calls = visible(QueuedCall.objects.using(alias_of(operation))).given_up()
    return calls.filter(key=operation.key, digest=operation.digest).defer("arguments")


def _why_unfinished_is_refused(record: Record) -> str:
    if record.phase == Phase.RUNNING:
        return _("%(key)s is still running.") % {"key": record.key}
    step = step_in_the_way(record)
    if step:
        message = _("the step “%(step)s” of %(key)s has to end or be settled first.")
        return message % {"step": step.step_name, "key": record.key}
    if can_be_settled(record):
        message = _("%(key)s has changed since you saw it. Look at it again.")
    else:
        message = _("%(key)s is a step that the next retry of its operation will resume.")
    return message % {"key": record.key}


def _attempt_of(record: Record) -> str:
    """Names what the operator saw. Every tick, link and form carries it, and goes stale with it."""
    # A key that is freed and claimed again gets a new command id.
    parts = [str(record.command_id)]
    if record.lease:
        # A resumable record keeps its command id, but each attempt has its own lease.
        parts.append(str(record.lease))
        # A worker that has begun another step was alive while the operator looked.
        parts.append(str(zlib.crc32(ascii(record.step_names).encode())))
    # So was one that has since reported back. That changes the stored state, and time does not.
    if record.state == State.RUNNING:
        parts.append("running")
    return ".".join(parts)


def _operation_id_of(record: Record) -> UUID:
    """The command id of a step's operation, or else the record's own."""
    return record.operation_id or record.command_id


def _provider_keys(record: Record, asked_for: str) -> list[tuple[str, str]] | None:
    """Likely names, each with its downstream key. None if the keys cannot be derived.

    The names that the code gave `downstream_key()` are not stored, so the steps' names stand in.
    """
    likely_names = dict.fromkeys([asked_for, record.step_name, *(record.step_names or ())])
    try:
        return [(name, record.downstream_key(name)) for name in likely_names if name]
    except (LookupError, CannotDecrypt, ImproperlyConfigured):
        return None
