"""The two decisions about a reservation: it did not happen, or it happened."""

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
from django.utils.translation import ngettext

from .. import _settings, reconciliation
from ..maintenance import _Backlog, _backlog
from ..models import Reconciliation
from . import _base, _display, _lists, _records
from ._base import ConsoleAdmin
from ._forms import (
    CompletionForm,
    NoteForm,
    ResponseForm,
    ResultForm,
    ResumeForm,
    StoppedWorkerForm,
    posted,
    posted_note,
)
from ._records import Action, OperationAdmin

_MAX_RELEASED = 100
_USUAL_STATUS = {"POST": 201, "DELETE": 204}


def release_view(console: ConsoleAdmin, request: HttpRequest) -> HttpResponse:
    data = posted(request)
    return release(console, request, (data or request.GET).getlist("id"), data)


def release(
    console: ConsoleAdmin, request: HttpRequest, attempts: list[str], data: Any = None
) -> HttpResponse:
    """Ask about these attempts or, given the answer as `data`, release them."""
    console.require(request, "reconcile")
    if len(attempts) > _MAX_RELEASED:
        message = _("Release at most %(most)s reservations at a time.")
        messages.error(request, message % {"most": _MAX_RELEASED})
        return console.redirect(request, console.list_url())
    attempts = list(dict.fromkeys(attempts))
    waiting = {name: each for name in attempts if (each := _waiting(console, request, name))}
    reservations = list(waiting.values())
    form = _release_form(data, reservations)
    if waiting and not form.is_valid():
        for name in attempts:
            if name not in waiting:
                _records.say(request, name, alone=False)
        return _ask_to_release(console, request, form, waiting)

    released = [name for name in attempts if _is_released(request, name, waiting.get(name), form)]
    if released:
        done = ngettext(
            "Released %(count)s reservation. The next retry will run it.",
            "Released %(count)s reservations. The next retry of each will run it.",
            len(released),
        )
        messages.success(request, done % {"count": len(released)})
    for name in attempts:
        if name not in released:
            _records.say(request, name, alone=not released)
    if len(reservations) == 1 and (reservations[0].operation_id or reservations[0].lease):
        return console.back_to(request, _operation_of(reservations[0]))
    alias = next((each._state.db for each in reservations), None)
    return console.redirect(request, console.list_url(alias))


def _release_form(data: Any, reservations: list[Any]) -> NoteForm:
    if "abandoned" in map(_display.condition, reservations):
        return StoppedWorkerForm(data)
    if len(reservations) == 1 and reservations[0].resume_within:
        return ResumeForm(data, reservations[0])
    return NoteForm(data)


def _operation_of(record: Any) -> str:
    return str(record.operation_id or record.command_id)


def _ask_to_release(
    console: ConsoleAdmin, request: HttpRequest, form: NoteForm, waiting: dict[str, Any]
) -> HttpResponse:
    attempts = [_records.name_of(each) for each in waiting.values()]
    # With its one attempt in the address, the page can be opened again after a login.
    query = f"?id={attempts[0]}" if len(attempts) == 1 else ""
    action = console.keeping_filters(request, console.url("release") + query)
    reservations = list(waiting.values())
    resumed = sum(1 for each in reservations if each.resume_within)
    freed = len(reservations) - resumed
    title = _("It did not happen") if freed else _("Let it resume")
    context = {"action": action, "attempts": attempts, "freed": freed, "resumed": resumed}
    return console.confirmation(request, "release", title, form, reservations, **context)


def _is_released(request: HttpRequest, attempt: str, reservation: Any, form: NoteForm) -> bool:
    if reservation:
        try:
            reconciliation.release(reservation, by=request.user, **form.cleaned_data)
            return True
        except reconciliation.StateChanged:
            pass
    return bool(_records.just_done(request, attempt, Action.RELEASED, posted_note(request)))


def complete_view(console: ConsoleAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    console.require(request, "reconcile")
    reservation = _waiting(console, request, object_id)
    is_request = reservation.method if reservation else "result" not in request.POST
    form_class = ResponseForm if is_request else ResultForm
    form = form_class(posted(request), initial=_usual_response(reservation))
    if reservation and not (form.is_valid() and form.is_confirmed()):
        preview = _display.stored(form.response) if form.is_valid() else None
        title = _("It happened")
        return console.confirmation(request, "complete", title, form, [reservation], stored=preview)
    if form.is_valid() and _is_completed(request, object_id, reservation, form):
        if is_request:
            messages.success(request, _("Completed. The client's retry will get this response."))
        else:
            messages.success(request, _("Completed. A retry will get this result."))
    else:
        _records.say(request, object_id)
    seen = _operation_of(reservation) if reservation else _records.command_id_in(object_id)
    return console.back_to(request, seen)


def _usual_response(reservation: Any) -> dict[str, Any]:
    method = reservation.method if reservation else ""
    return {"status": _USUAL_STATUS.get(method, 200), "object_hidden": method == "DELETE"}


def _is_completed(
    request: HttpRequest, attempt: str, reservation: Any, form: CompletionForm
) -> bool:
    if reservation:
        try:
            reconciliation.complete(reservation, by=request.user, **form.arguments())
            return True
        except reconciliation.StateChanged:
            pass
    entry = _records.just_done(request, attempt, Action.COMPLETED, form.cleaned_data["note"])
    return bool(entry) and _display.read(entry) == form.response


def _waiting(console: ConsoleAdmin, request: HttpRequest, attempt: str) -> Any:
    """The reservation, if this attempt still has the key and awaits a decision."""
    reservation = console.get_object(request, _records.command_id_in(attempt))
    if not (reservation and _records.is_current(reservation, attempt)):
        return None
    is_ready = _display.can_be_settled(reservation) and not _base.in_the_way(reservation)
    return reservation if is_ready else None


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
            "steps": _base.listed(self, request, operation),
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
        _lists.DatabaseFilter,
        _lists.ReceiptStateFilter,
        ("created_at", _lists.DateFilter),
    )


class ReservationAdmin(RecordAdmin):
    list_filter = (
        _lists.DatabaseFilter,
        _lists.ReservationStateFilter,
        ("created_at", _lists.DateFilter),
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
            self.route("release/", "release", release_view),
            self.route("<object_id>/complete/", "complete", complete_view),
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
        step = context["step_in_the_way"] = _base.in_the_way(operation)
        context["can_be_settled"] = _display.can_be_settled(step or operation)
        if self.has_reconcile_permission(request):
            attempt = _records.name_of(step or operation)
            context["release_url"] = self.keeping_filters(
                request, f"{self.url('release')}?id={attempt}"
            )
            context["complete_url"] = self.keeping_filters(request, self.url("complete", attempt))
        return context

    def action_checkbox(self, obj: Any) -> SafeString:
        # Django's holds the primary key, which every attempt at a key shares.
        label = _("Select %(key)s") % {"key": obj.key}
        box = forms.CheckboxInput({"class": "action-select", "aria-label": label}, lambda _: False)
        return box.render(ACTION_CHECKBOX_NAME, _records.name_of(obj))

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
        return release(self, request, request.POST.getlist(ACTION_CHECKBOX_NAME))


def _counts(alias: str) -> _Backlog | None:
    try:
        return _backlog([alias])
    except DatabaseError:
        return None  # One shard that is down must not take the admin's front page with it.
