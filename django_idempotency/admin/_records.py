from __future__ import annotations

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.safestring import SafeString
from django.utils.text import Truncator
from django.utils.timesince import timesince
from django.utils.translation import gettext_lazy as _

from .. import _settings
from ..maintenance import _Backlog, _backlog
from ..models import Reconciliation
from . import _attempts, _display, _filters, _settling, _steps
from ._base import OperationAdmin


class RecordAdmin(OperationAdmin):
    # Not the primary key: a freed key that is claimed again is another operation.
    id_field = "command_id"
    detail_template = "record"
    list_display = ("key_and_endpoint", "state_badge", "age", "caller")

    @admin.display(description=_("state"))
    def state_badge(self, record: Any) -> str:
        return _display.badge(record)

    @admin.display(description=_("age"))
    def age(self, record: Any) -> str:
        return timesince(record.created_at, record.now, depth=1)

    @admin.display(description=_("caller"))
    def caller(self, record: Any) -> str:
        return Truncator(_display.caller(record.actor)).chars(60)

    def detail_context(self, request: HttpRequest, operation: Any) -> dict[str, Any]:
        return {
            "condition": _display.condition(operation),
            "badge": _display.badge(operation),
            "history": self._history(request, operation),
            "steps": _steps.listed(self, request, operation),
            "owner": (owner := operation.operation),
            "owner_url": owner and self.link_to(request, owner),
        }

    def _history(self, request: HttpRequest, record: Any) -> list[tuple[Any, str]]:
        if not self.may(request, "view_reconciliation"):
            return []
        trail = Reconciliation.objects.using(record._state.db).filter(digest=record.digest)
        entries = trail.order_by("created_at").defer("response_body")
        return [(entry, self.link_to(request, entry)) for entry in entries]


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

    def own_urls(self) -> list[URLPattern]:
        return [
            self.route("release/", "release", _settling.release_view),
            self.route("<object_id>/complete/", "complete", _settling.complete_view),
            *super().own_urls(),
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
        # An operation's page settles the step that is in its way.
        step = context["step_in_the_way"] = _steps.in_the_way(operation)
        context["can_be_settled"] = _display.can_be_settled(step or operation)
        if self.has_reconcile_permission(request):
            attempt = _attempts.name_of(step or operation)
            context["release_url"] = self.keeping_filters(
                request, f"{self.url('release')}?id={attempt}"
            )
            context["complete_url"] = self.keeping_filters(request, self.url("complete", attempt))
        return context

    def action_checkbox(self, obj: Any) -> SafeString:
        # Django's holds the primary key, which every attempt at a key shares.
        label = _("Select %(key)s") % {"key": obj.key}
        box = forms.CheckboxInput({"class": "action-select", "aria-label": label}, lambda _: False)
        return box.render(ACTION_CHECKBOX_NAME, _attempts.name_of(obj))

    def response_action(
        self, request: HttpRequest, queryset: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if request.POST.get("action") == "release_selected":
            return self.release_selected(request, queryset.none())
        return super().response_action(request, queryset, *args, **kwargs)

    @admin.action(description=_("Release: these did not happen"), permissions=["reconcile"])
    def release_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        """Goes by the ticks. The queryset is the list as it is now, which nobody has seen."""
        self.require(request, "reconcile")
        if request.POST.get("select_across") == "1":
            message = _("Only the rows that you were shown are selected.")
            self.message_user(request, message, messages.WARNING)
        return _settling.release(self, request, request.POST.getlist(ACTION_CHECKBOX_NAME))


def _counts(alias: str) -> _Backlog | None:
    try:
        return _backlog([alias])
    except DatabaseError:
        return None  # One shard that is down must not take the admin's front page with it.
