from __future__ import annotations

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.timesince import timesince
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from .. import _settings, reconciliation
from .._db.backlog import Backlog, backlog
from ..models import FINISHED, Reconciliation
from . import _attempts, _display, _filters
from ._base import OperationAdmin, posted
from ._forms import CompleteForm, NoteForm, StoppedWorkerForm

_MAX_RELEASED = 100
_USUAL_STATUS = {"POST": 201, "DELETE": 204}


class RecordAdmin(OperationAdmin):
    # Not the primary key: a freed key that is claimed again is another operation.
    id_field = "command_id"
    detail_template = "record"
    list_display = ("short_key", "state_badge", "age", "actor", "endpoint")

    @admin.display(description=_("state"))
    def state_badge(self, record: Any) -> str:
        return _display.badge(record)

    @admin.display(description=_("age"))
    def age(self, record: Any) -> str:
        return timesince(record.created_at, record.now)

    def is_erasable(self, operation: Any) -> bool:
        return operation.state in FINISHED and super().is_erasable(operation)

    def detail_context(self, request: HttpRequest, operation: Any) -> dict[str, Any]:
        trail = Reconciliation.objects.using(operation._state.db).filter(digest=operation.digest)
        audit_admin = self.visible_admin(request, Reconciliation)
        return {
            "condition": _display.condition(operation),
            "badge": _display.badge(operation),
            "history": [
                (entry, audit_admin.url_of(entry) if audit_admin else "")
                for entry in trail.order_by("created_at").defer("response_body")
            ],
        }


class CommandReceiptAdmin(RecordAdmin):
    list_filter = (
        _filters.DatabaseFilter,
        _filters.ReceiptStateFilter,
        ("created_at", _filters.DateFilter),
    )


class ReservationAdmin(RecordAdmin):
    list_filter = (
        _filters.DatabaseFilter,
        _filters.ReservationStateFilter,
        ("created_at", _filters.DateFilter),
    )
    actions = ("release_selected",)

    def __init__(self, model: Any, admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        # It extends the usual front page, so a project's own "admin/index.html" still applies.
        admin_site.index_template = admin_site.index_template or "django_idempotency/index.html"

    def has_reconcile_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "reconcile")

    def get_urls(self) -> list[URLPattern]:
        return [
            self.route("release/", "release"),
            self.route("<object_id>/complete/", "complete"),
            *super().get_urls(),
        ]

    def list_context(self, request: HttpRequest) -> dict[str, Any]:
        return {"backlogs": self.backlogs()}

    def backlogs(self) -> list[dict[str, Any]]:
        return [
            {
                "database": _display.database(alias),
                "url": self.list_url(alias, state=""),
                "counts": _counts(alias),
            }
            for alias in _settings.databases()
        ]

    def detail_context(self, request: HttpRequest, operation: Any) -> dict[str, Any]:
        context = super().detail_context(request, operation)
        if self.has_reconcile_permission(request):
            attempt = _attempts.name_of(operation)
            context["release_url"] = self.keeping_filters(
                request, f"{self.url('release')}?id={attempt}"
            )
            context["complete_url"] = self.keeping_filters(request, self.url("complete", attempt))
        return context

    def action_checkbox(self, obj: Any) -> str:
        # Django's holds the primary key, which every attempt at a key shares.
        label = _("Select %(key)s") % {"key": obj.key}
        box = forms.CheckboxInput({"class": "action-select", "aria-label": label}, lambda _: False)
        return box.render(ACTION_CHECKBOX_NAME, _attempts.name_of(obj))

    def response_action(self, request: HttpRequest, queryset: Any) -> Any:
        if request.POST.get("action") == "release_selected":
            return self.release_selected(request, queryset.none())
        return super().response_action(request, queryset)

    @admin.action(description=_("Release: these did not happen"), permissions=["reconcile"])
    def release_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        """Goes by the ticks. The queryset is the list as it is now, which nobody has seen."""
        self.require(request, "reconcile")
        if request.POST.get("select_across") == "1":
            message = _("Only the rows that you were shown are selected.")
            self.message_user(request, message, messages.WARNING)
        return self._release(request, request.POST.getlist(ACTION_CHECKBOX_NAME), None)

    def release_view(self, request: HttpRequest) -> HttpResponse:
        self.require(request, "reconcile")
        data = posted(request)
        return self._release(request, (data or request.GET).getlist("id"), data)

    def _release(self, request: HttpRequest, ids: list[str], data: Any) -> HttpResponse:
        if len(ids) > _MAX_RELEASED:
            message = _("Release at most %(most)s reservations at a time.")
            self.message_user(request, message % {"most": _MAX_RELEASED}, messages.ERROR)
            return self.redirect(request, self.list_url())
        reservations = [each for id_ in dict.fromkeys(ids) if (each := self._waiting(request, id_))]
        if not reservations:
            return self.redirect(request, self.list_url())
        any_abandoned = "abandoned" in map(_display.condition, reservations)
        form = (StoppedWorkerForm if any_abandoned else NoteForm)(data)
        if not form.is_valid():
            title, action = (
                _("It did not happen"),
                self.keeping_filters(request, self.url("release")),
            )
            return self.confirmation(request, "release", title, form, reservations, action=action)
        released = 0
        for reservation in reservations:
            try:
                reconciliation.release(reservation, by=request.user, **form.cleaned_data)
                released += 1
            except reconciliation.StateChanged:
                self.say_too_late(request, str(reservation.command_id))
        if released:
            done = ngettext(
                "Released %(count)s reservation. The client's retry will run the request.",
                "Released %(count)s reservations. The clients' retries will run the requests.",
                released,
            )
            self.message_user(request, done % {"count": released}, messages.SUCCESS)
        return self.redirect(request, self.list_url(reservations[0]._state.db))

    def complete_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "reconcile")
        if not (reservation := self._waiting(request, object_id)):
            return self.redirect(request, self.list_url())
        initial = {
            "status": _USUAL_STATUS.get(reservation.method, 200),
            "object_hidden": reservation.method == "DELETE",
        }
        form = CompleteForm(posted(request), initial=initial)
        if not form.is_valid():
            return self.confirmation(request, "complete", _("It happened"), form, [reservation])
        try:
            reconciliation.complete(reservation, by=request.user, **form.cleaned_data)
        except reconciliation.StateChanged:
            return self.too_late(request, str(reservation.command_id))
        message = _("Completed. The client's retry will get this response.")
        self.message_user(request, message, messages.SUCCESS)
        return self.redirect(request, self.url_of(reservation))

    def _waiting(self, request: HttpRequest, attempt: str) -> Any:
        """The reservation if this attempt awaits a decision. If not, the operator is told why."""
        command_id = _attempts.command_id_in(attempt)
        reservation = self.get_object(request, command_id)
        if (
            reservation
            and _attempts.is_current(reservation, attempt)
            and _display.condition(reservation) in ("indeterminate", "abandoned")
        ):
            reservation.badge = _display.badge(reservation)
            reservation.attempt_name = _attempts.name_of(reservation)
            return reservation
        self.say_too_late(request, command_id)
        return None


def _counts(alias: str) -> Backlog | None:
    try:
        return backlog([alias])
    except DatabaseError:
        return None  # One shard that is down must not take the admin's front page with it.
