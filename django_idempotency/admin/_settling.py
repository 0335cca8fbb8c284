"""The two decisions about a reservation: it did not happen, or it happened."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from .. import reconciliation
from . import _attempts, _display, _stored, _too_late
from ._forms import CompleteForm, NoteForm, StoppedWorkerForm, posted, posted_note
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
    any_abandoned = "abandoned" in map(_display.condition, waiting.values())
    form = (StoppedWorkerForm if any_abandoned else NoteForm)(data)
    if waiting and not form.is_valid():
        for name in attempts:
            if name not in waiting:
                _too_late.say(request, name, alone=False)
        return _ask_to_release(console, request, form, waiting)

    released = [name for name in attempts if _is_released(request, name, waiting.get(name), form)]
    if released:
        done = ngettext(
            "Released %(count)s reservation. The client's retry will run the request.",
            "Released %(count)s reservations. The clients' retries will run the requests.",
            len(released),
        )
        messages.success(request, done % {"count": len(released)})
    for name in attempts:
        if name not in released:
            _too_late.say(request, name, alone=not released)
    alias = next((each._state.db for each in waiting.values()), None)
    return console.redirect(request, console.list_url(alias))


def _ask_to_release(
    console: ConsoleAdmin, request: HttpRequest, form: NoteForm, waiting: dict[str, Any]
) -> HttpResponse:
    attempts = [_attempts.name_of(each) for each in waiting.values()]
    # With its one attempt in the address, the page can be opened again after a login.
    query = f"?id={attempts[0]}" if len(attempts) == 1 else ""
    action = console.keeping_filters(request, console.url("release") + query)
    title, reservations = _("It did not happen"), list(waiting.values())
    return console.confirmation(
        request, "release", title, form, reservations, action=action, attempts=attempts
    )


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
    form = CompleteForm(posted(request), initial=_usual_response(reservation))
    if reservation and not (form.is_valid() and form.is_confirmed()):
        preview = _stored.shown(form.response) if form.is_valid() else None
        title = _("It happened")
        return console.confirmation(request, "complete", title, form, [reservation], stored=preview)
    if form.is_valid() and _is_completed(request, object_id, reservation, form):
        messages.success(request, _("Completed. The client's retry will get this response."))
    else:
        _too_late.say(request, object_id)
    return console.back_to(request, _attempts.command_id_in(object_id))


def _usual_response(reservation: Any) -> dict[str, Any]:
    method = reservation.method if reservation else ""
    return {"status": _USUAL_STATUS.get(method, 200), "object_hidden": method == "DELETE"}


def _is_completed(request: HttpRequest, attempt: str, reservation: Any, form: CompleteForm) -> bool:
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
    return reservation if _display.condition(reservation) in _display.WAITING else None
