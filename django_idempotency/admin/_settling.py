"""The two decisions about a reservation: it did not happen, or it happened."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from .. import reconciliation
from . import _attempts, _display, _steps, _stored, _too_late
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
from ._too_late import Action

if TYPE_CHECKING:
    from ._pages import ConsoleAdmin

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
                _too_late.say(request, name, alone=False)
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
            _too_late.say(request, name, alone=not released)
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
    attempts = [_attempts.name_of(each) for each in waiting.values()]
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
    return bool(_too_late.just_done(request, attempt, Action.RELEASED, posted_note(request)))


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
        _too_late.say(request, object_id)
    seen = _operation_of(reservation) if reservation else _attempts.command_id_in(object_id)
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
    entry = _too_late.just_done(request, attempt, Action.COMPLETED, form.cleaned_data["note"])
    return bool(entry) and _stored.read(entry) == form.response


def _waiting(console: ConsoleAdmin, request: HttpRequest, attempt: str) -> Any:
    """The reservation, if this attempt still has the key and awaits a decision."""
    reservation = console.get_object(request, _attempts.command_id_in(attempt))
    if not (reservation and _attempts.is_current(reservation, attempt)):
        return None
    is_ready = _display.can_be_settled(reservation) and not _steps.in_the_way(reservation)
    return reservation if is_ready else None
