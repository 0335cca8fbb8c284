"""The two decisions about a reservation: it did not happen, or it happened."""

import zlib
from collections.abc import Sequence
from uuid import UUID

from django.contrib import admin, messages
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse, QueryDict
from django.utils.translation import gettext_lazy as _

from .. import reconciliation
from .._encryption import CannotDecrypt
from .._phases import Phase, State
from ..models import Record, Reservation
from . import _display, _filters, _forms, _lists, _stored
from ._decisions import can_be_settled, has_finished, step_in_the_way
from ._display import Context, Text
from ._reasons import gone, who_settled
from ._records import RecordAdmin
from ._rows import alias_of

_MAX_RELEASED = 100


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
    routes = {"release": "release/", "complete": "<attempt>/complete/", **RecordAdmin.routes}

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
        if self.has_reconcile_permission(request):
            context["release_url"] = self.url(request, "release", id=_attempt_of(to_settle))
            context["complete_url"] = self.url(request, "complete", _attempt_of(to_settle))
            if can_be_settled(to_settle):
                context["provider_keys"] = _provider_keys(row, request.GET.get("name", "").strip())
        return context

    def confirmation(
        self, request: HttpRequest, template: str, rows: Sequence[Reservation], context: Context
    ) -> HttpResponse:
        if len(rows) == 1:
            context = {**context, "steps": self.steps(request, rows[0])}
        return super().confirmation(request, template, rows, context)

    # It did not happen

    @admin.action(description=_("Release: these did not happen"), permissions=["reconcile"])
    def release_selected(self, request: HttpRequest, ticks: list[str]) -> HttpResponse:
        return self._release(request, ticks, answer=None)

    def release_view(self, request: HttpRequest) -> HttpResponse:
        return self._release(request, _forms.chosen_ids(request), _forms.posted(request))

    def _release(
        self, request: HttpRequest, attempts: list[str], answer: QueryDict | None
    ) -> HttpResponse:
        """Ask about these attempts or, given a valid answer, release them."""
        self.require(request, "reconcile")
        if len(attempts) > _MAX_RELEASED:
            message = _("Release at most %(most)s keys at a time.")
            messages.error(request, message % {"most": _MAX_RELEASED})
            return self.back_to_list(request)

        records = []
        for attempt in dict.fromkeys(attempts):
            record = self._awaiting_decision(request, attempt)
            if record:
                records.append(record)

        form = _forms.release_form(answer, records)
        if form.is_valid():
            released = self._release_each(request, records, form)
            self._warn_of_the_rest(request, attempts, released)
        else:
            self._warn_of_the_rest(request, attempts, records)
            if records:
                return self._ask_to_release(request, form, records)

        # A step's operation, or a resumable one, keeps its record, whose page says what is next.
        if len(records) == 1 and (records[0].operation_id or records[0].lease):
            return self.back_to(request, _operation_id_of(records[0]))
        return self.back_to_list(request, records)

    def _release_each(
        self, request: HttpRequest, records: list[Reservation], form: _forms.NoteForm
    ) -> list[Reservation]:
        """Release those that have not changed meanwhile, and return them."""
        released = []
        for record in records:
            try:
                reconciliation.release(record, by=request.user, **form.cleaned_data)
            except reconciliation.StateChanged:
                continue
            released.append(record)
        if released:
            several = _("%(count)s keys") % {"count": len(released)}
            what = released[0].key if len(released) == 1 else several
            done = _("Released %(what)s.") % {"what": what}
            self._report(request, done, released, _("The next retry will run the work again."))
        return released

    def _warn_of_the_rest(
        self, request: HttpRequest, attempts: list[str], accepted: list[Reservation]
    ) -> None:
        accepted_attempts = {_attempt_of(record) for record in accepted}
        for attempt in dict.fromkeys(attempts):
            if attempt not in accepted_attempts:
                reason = self._why_not(request, attempt)
                self.warn_of_refused(request, reason, others_remain=bool(accepted))

    def _ask_to_release(
        self, request: HttpRequest, form: _forms.NoteForm, records: list[Reservation]
    ) -> HttpResponse:
        attempts = [_attempt_of(record) for record in records]
        resumed = len([record for record in records if record.resume_within])
        of_steps = len([record for record in records if record.operation_id])
        subjects = []
        for record in records:
            caused = self.caused_by(request, _operation_id_of(record))
            subjects.append({**_display.describe(record), "caused": caused})
        # With its one attempt in the address, the page can be opened again after a login.
        query = {"id": attempts[0]} if len(attempts) == 1 else {}
        context: Context = {
            "title": _("Let it resume") if resumed == len(records) else _("It did not happen"),
            "action": self.url(request, "release", **query),
            "form": form,
            "ids": attempts,
            "freed": len(records) - resumed - of_steps,
            "of_steps": of_steps,
            "resumed": resumed,
            "subjects": subjects,
        }
        return self.confirmation(request, "release", records, context)

    # It happened

    def complete_view(self, request: HttpRequest, attempt: str) -> HttpResponse:
        self.require(request, "reconcile")
        record = self._awaiting_decision(request, attempt)
        if record is None:
            return self.unchanged(request, _command_id(attempt), self._why_not(request, attempt))
        form = _forms.completion_form(_forms.posted(request), record)
        if not (form.is_valid() and form.was_previewed()):
            return self._ask_to_complete(request, form, record)
        try:
            reconciliation.complete(record, by=request.user, **form.cleaned_data)
        except reconciliation.StateChanged:
            return self.unchanged(request, _command_id(attempt), self._why_not(request, attempt))
        done = _("Completed %(what)s.") % {"what": record.key}
        self._report(request, done, [record], _("A retry will get what you wrote."))
        return self.back_to(request, _operation_id_of(record))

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

    def _awaiting_decision(self, request: HttpRequest, attempt: str) -> Reservation | None:
        """The record, if this attempt still has the key and can be settled now."""
        record = self.get_object(request, _command_id(attempt))
        if record is None or attempt != _attempt_of(record):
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
            if operation is None or has_finished(operation):
                if record.operation_id:
                    outcomes.add(str(_("No retry will reach a step whose operation has ended.")))
                else:
                    outcomes.add(str(usual_outcome))
            elif operation.phase == Phase.INTERRUPTED:
                outcomes.add(str(_("The next retry will resume the operation.")))
            else:
                refused_keys.add(operation.key)
        messages.success(request, " ".join([done, *sorted(outcomes)]))
        for key in sorted(refused_keys):
            message = _("Retries of %(key)s are still refused. Its page says why.")
            messages.warning(request, message % {"key": key})

    def _why_not(self, request: HttpRequest, attempt: str) -> str:
        """Why this attempt cannot be settled."""
        command_id = _command_id(attempt)
        record = self.get_object(request, command_id)
        if record is None:
            return who_settled(command_id) or gone(attempt)
        if has_finished(record):
            by_itself = _("the worker of %(key)s finished by itself.") % {"key": record.key}
            return who_settled(command_id) or by_itself
        if attempt != _attempt_of(record):
            return who_settled(command_id) or _why_unfinished_is_refused(record)
        return _why_unfinished_is_refused(record)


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


def _command_id(attempt: str) -> str:
    return attempt.partition(".")[0]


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
