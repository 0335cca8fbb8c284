"""The two decisions about a reservation: it did not happen, or it happened."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext_lazy as _

from .. import reconciliation
from .._encryption import CannotDecrypt
from .._phases import (
    Phase,
    State,
)
from ..models import Reservation
from . import _decisions, _display, _filters, _forms, _lists, _stored
from ._reasons import gone, who_settled
from ._records import RecordAdmin

_MAX_RELEASED = 100


def _attempt_of(record: Any) -> str:
    """Names what the operator saw. Every tick, link and form carries it, and goes stale with it.

    A freed key gets a new command id. A resumable record keeps its own, so it adds its lease. A
    worker that has reported back or begun a step since was alive while the operator looked.
    """
    steps = zlib.crc32(ascii(record.step_names).encode())
    lease = f".{record.lease}.{steps}" if record.lease else ""
    return f"{record.command_id}{lease}" + (".running" if record.state == State.RUNNING else "")


def _command_id(attempt: str) -> str:
    return attempt.partition(".")[0]


def _provider_keys(record: Any, asked_for: str) -> list[tuple[str, str]] | None:
    """The names that the code gave `downstream_key()` are not stored. Its steps' are likely."""
    names = filter(None, [asked_for, record.step_name, *(record.step_names or ())])
    with suppress(LookupError, CannotDecrypt, ImproperlyConfigured):
        return [(name, record.downstream_key(name)) for name in dict.fromkeys(names)]
    return None


def _example(record: Any) -> Any:
    """The newest success of the same code, which shows what a completion has to look like."""
    recent, _back_to = _lists.recent(_lists.visible(Reservation, record._state.db))
    alike = {name: getattr(record, name) for name in ("mode", "kind", "view_name", "method")}
    found = recent.filter(**alike).exclude(response_body=None).exclude(response_status__gte=300)
    other = found.order_by("-created_at").first()
    return other and _stored.shown(_stored.read(other)[0])


class ReservationAdmin(RecordAdmin):
    list_filter = (_filters.DatabaseFilter, _filters.ReservationStateFilter, _filters.DAYS)
    actions = ("release_selected",)
    routes = {"release": "release/", "complete": "<attempt>/complete/", **RecordAdmin.routes}
    as_seen = staticmethod(_attempt_of)

    def __init__(self, model: Any, admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        # It extends the usual front page, so a project's own "admin/index.html" still applies.
        admin_site.index_template = admin_site.index_template or "django_idempotency/index.html"

    def detail_context(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        context = super().detail_context(request, row)
        # An operation's page settles the step that is in its way.
        step = context["step_in_the_way"] = _decisions.step_in_the_way(row)
        context["can_be_settled"] = _decisions.can_be_settled(step or row)
        if self.has_reconcile_permission(request):
            context["release_url"] = self.url(request, "release", id=_attempt_of(step or row))
            context["complete_url"] = self.url(request, "complete", _attempt_of(step or row))
            if context["can_be_settled"]:
                context["provider_keys"] = _provider_keys(row, request.GET.get("name", "").strip())
        return context

    def confirmation(
        self, request: HttpRequest, template: str, rows: Sequence[Any], **context: Any
    ) -> HttpResponse:
        context["steps"] = self.steps(request, rows[0]) if len(rows) == 1 else {}
        return super().confirmation(request, template, rows, **context)

    @admin.action(description=_("Release: these did not happen"), permissions=["reconcile"])
    def release_selected(self, request: HttpRequest, ticks: Any) -> HttpResponse:
        return self._release(request, ticks, None)

    def release_view(self, request: HttpRequest) -> HttpResponse:
        data = _forms.posted(request)
        return self._release(request, (data or request.GET).getlist("id"), data)

    def _release(self, request: HttpRequest, attempts: list[str], data: Any) -> HttpResponse:
        """Ask about these attempts or, given the answer as `data`, release them."""
        self.require(request, "reconcile")
        if len(attempts) > _MAX_RELEASED:
            message = _("Release at most %(most)s keys at a time.")
            messages.error(request, message % {"most": _MAX_RELEASED})
            return HttpResponseRedirect(self.list_url(request))
        waiting = {name: each for name in attempts if (each := self._waiting(request, name))}
        records = list(waiting.values())
        form = _forms.release_form(data, records)
        if is_confirmed := form.is_valid():
            for name, record in list(waiting.items()):
                try:
                    reconciliation.release(record, by=request.user, **form.cleaned_data)
                except reconciliation.StateChanged:
                    del waiting[name]
            if released := list(waiting.values()):
                several = _("%(count)s keys") % {"count": len(released)}
                what = several if len(released) > 1 else released[0].key
                done = _("Released %(what)s.") % {"what": what}
                self._tell(request, done, released, _("The next retry will run the work again."))
        message = _("Left out: %(reason)s") if waiting else _("Nothing was changed: %(reason)s")
        for name in dict.fromkeys(name for name in attempts if name not in waiting):
            messages.warning(request, message % {"reason": self._why_not(request, name)})
        if waiting and not is_confirmed:
            return self._ask_to_release(request, form, records)
        if len(records) == 1 and (records[0].operation_id or records[0].lease):
            return self.back_to(request, records[0].operation_id or records[0].command_id)
        return HttpResponseRedirect(self.list_url(request, records[0]._state.db if records else ""))

    def _ask_to_release(self, request: HttpRequest, form: Any, records: list[Any]) -> HttpResponse:
        attempts = [_attempt_of(each) for each in records]
        resumed = sum(1 for each in records if each.resume_within)
        of_steps = sum(1 for each in records if each.operation_id)
        # With its one attempt in the address, the page can be opened again after a login.
        query = {"id": attempts[0]} if len(attempts) == 1 else {}
        context = {
            "title": _("It did not happen") if resumed < len(records) else _("Let it resume"),
            "action": self.url(request, "release", **query),
            "freed": len(records) - resumed - of_steps,
            "of_steps": of_steps,
            "resumed": resumed,
            "subjects": [
                _display.describe(each)
                | {"caused": self.caused_by(request, each.operation_id or each.command_id)}
                for each in records
            ],
        }
        return self.confirmation(request, "release", records, form=form, ids=attempts, **context)

    def complete_view(self, request: HttpRequest, attempt: str) -> HttpResponse:
        self.require(request, "reconcile")
        if record := self._waiting(request, attempt):
            form = _forms.completion_form(_forms.posted(request), record)
            if not (form.is_valid() and form.was_previewed()):
                example = self.may(request, "view_response") and _example(record)
                context = {"title": _("It happened"), "form": form, "example": example}
                preview = _stored.shown(form.stored) if form.is_valid() else None
                return self.confirmation(request, "complete", [record], stored=preview, **context)
            with suppress(reconciliation.StateChanged):
                reconciliation.complete(record, by=request.user, **form.cleaned_data)
                done = _("Completed %(what)s.") % {"what": record.key}
                self._tell(request, done, [record], _("A retry will get what you wrote."))
                return self.back_to(request, record.operation_id or record.command_id)
        return self.unchanged(request, _command_id(attempt), self._why_not(request, attempt))

    def _tell(self, request: HttpRequest, done: str, records: list[Any], usual: Any) -> None:
        """What a retry will now get. For a step, that is up to its operation."""
        outcomes, refused = set(), set()
        for record in records:
            operation = self.get_object(request, record.operation_id or record.command_id)
            if operation is None or _decisions.has_finished(operation):
                ended = _("No retry will reach a step whose operation has ended.")
                outcomes.add(ended if record.operation_id else usual)
            elif operation.phase == Phase.INTERRUPTED:
                outcomes.add(_("The next retry will resume the operation."))
            else:
                refused.add(operation.key)
        messages.success(request, " ".join([done, *sorted(map(str, outcomes))]))
        for key in sorted(refused):
            message = _("Retries of %(key)s are still refused. Its page says why.")
            messages.warning(request, message % {"key": key})

    def _waiting(self, request: HttpRequest, attempt: str) -> Any:
        """The record, if this attempt still has the key and awaits a decision."""
        record = self.get_object(request, _command_id(attempt))
        if record and attempt == _attempt_of(record) and _decisions.can_be_settled(record):
            return None if _decisions.step_in_the_way(record) else record
        return None

    def _why_not(self, request: HttpRequest, attempt: str) -> str:
        record = self.get_object(request, _command_id(attempt))
        is_current = (
            record and attempt == _attempt_of(record) and not _decisions.has_finished(record)
        )
        if not is_current and (decision := who_settled(_command_id(attempt))):
            return decision
        if record is None:
            return gone(attempt)
        if _decisions.has_finished(record):
            message = _("the worker of %(key)s finished by itself.")
        elif record.phase == Phase.RUNNING:
            message = _("%(key)s is still running.")
        elif step := _decisions.step_in_the_way(record):
            message = _("the step “%(step)s” of %(key)s has to end or be settled first.")
            return message % {"step": step.step_name, "key": record.key}
        elif not _decisions.can_be_settled(record):
            message = _("%(key)s is a step that the next retry of its operation will resume.")
        else:
            message = _("%(key)s has changed since you saw it. Look at it again.")
        return message % {"key": record.key}
