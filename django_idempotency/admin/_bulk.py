"""A decision about several rows: those that were ticked, or all that a list matches."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, cast

from django.contrib import messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _

from .. import reconciliation
from .._accounting import operator_name
from .._clock import UtcNow
from .._text import storable
from . import _forms, _rows, _ticks
from ._base import ConsoleAdmin
from ._display import Context, Text
from ._lists import CappedList
from ._reasons import decisions_about
from ._rows import RowT
from ._ticks import Tick

_MOST_AT_ONCE = 10_000
# A server commonly ends a request after 30 seconds.
_MOST_SECONDS = 20


@dataclass(frozen=True, kw_only=True)
class Decision(Generic[RowT]):
    title: Text
    # The action of its entries in the audit trail.
    action: str
    # A function of `reconciliation`.
    carry_out: Callable[..., None]
    # It takes their number.
    done: Any
    # Gives the condition for the rows that it fits, and that were in that state by this time.
    fitted_by: Callable[[datetime], Q]

    def tried_on(self, row: RowT, request: HttpRequest, form: _forms.NoteForm) -> bool:
        try:
            self.carry_out(row, by=request.user, **form.cleaned_data)
        except reconciliation.StateChanged:
            return False
        return True


def made_already(
    request: HttpRequest, action: str, ids: list[str] | None, since: datetime | None
) -> set[str]:
    """The ids for which this very form has made a decision, as a double click does."""
    if since is None:
        return set()
    form = _forms.NoteForm(request.POST)
    if not form.is_valid():
        return set()
    note = storable(form.cleaned_data["note"])
    found: set[str] = set()
    for entries in decisions_about(ids, [action], since):
        own = entries.filter(operator=operator_name(request.user), note=note)
        found.update(map(str, own.values_list("command_id", flat=True)))
    return found


def refused_ticks(
    request: HttpRequest, decision: Decision[RowT], ticks: Sequence[Tick]
) -> list[Tick]:
    """Of those that could not be acted on, the ones that the operator needs to hear about."""
    seen_at = min((tick.seen_at for tick in ticks if tick.seen_at), default=None)
    done = made_already(request, decision.action, [tick.id for tick in ticks], seen_at)
    return [tick for tick in ticks if tick.id not in done]


def warn_of(
    request: HttpRequest,
    refused: Sequence[Tick],
    why: Callable[[Tick], str],
    *,
    others_remain: bool,
) -> None:
    """In one sentence, however many they are."""
    if not refused:
        return
    facts = {"count": len(refused), "reason": why(refused[0])}
    if others_remain and len(refused) > 1:
        message = _("%(count)s were left out. The first: %(reason)s")
    elif others_remain:
        message = _("Left out: %(reason)s")
    elif len(refused) > 1:
        message = _("None of the %(count)s was changed. The first: %(reason)s")
    else:
        message = _("Nothing was changed: %(reason)s")
    messages.warning(request, message % facts)


class AboutAll(Generic[RowT]):
    """One request to the page that decides about all that a list matches.

    Its address has the list's query, and its form names the rows that were counted. It leaves alone
    any other row, and one that has changed since.
    """

    def __init__(
        self, admin: ConsoleAdmin[RowT], request: HttpRequest, decision: Decision[RowT]
    ) -> None:
        admin.require(request, "reconcile")
        self._admin = admin
        self._request = request
        self._decision = decision
        self._list_url = f"{admin.list_url(None)}?{request.GET.urlencode()}"

    def respond(
        self,
        template: str,
        make_form: Callable[[list[RowT]], _forms.NoteForm],
        describe: Callable[[list[RowT]], Context],
    ) -> HttpResponse:
        seen_at = _ticks.time_of(self._request.POST.get("seen_at", ""))
        try:
            rows = self._matching(seen_at)
        except IncorrectLookupParameters:
            return HttpResponseRedirect(self._admin.list_url(None))
        counted = set(self._request.POST.get("counted", "").split())
        if seen_at:
            rows = [row for row in rows if row.pk.hex in counted]
        form = make_form(rows)
        if seen_at and form.is_valid():
            self._carry_out(rows, form, seen_at, len(counted))
        elif rows:
            return self._ask(template, rows, {**describe(rows), "form": form})
        else:
            messages.warning(self._request, _("Nothing in this list can be decided in that way."))
        return HttpResponseRedirect(self._list_url)

    def _matching(self, seen_at: datetime | None) -> list[RowT]:
        changes = cast("CappedList", self._admin.get_changelist_instance(self._request))
        fits = self._decision.fitted_by(seen_at or cast("datetime", UtcNow()))
        rows: dict[object, RowT] = {}
        for part in changes.matching:
            fitting = self._admin.for_list(cast("QuerySet[RowT]", part).filter(fits))
            rows.update((row.pk, row) for row in fitting[: _MOST_AT_ONCE - len(rows)])
        return list(rows.values())

    def _ask(self, template: str, rows: list[RowT], context: Context) -> HttpResponse:
        seen_at = min(map(_rows.read_time, rows))
        context |= {
            "title": self._decision.title,
            "seen_at": _ticks.stamp_of(seen_at),
            # One field holds them all, since Django limits the number of fields.
            "counted": " ".join(row.pk.hex for row in rows),
            "back_url": self._list_url,
            "is_only_the_first": len(rows) == _MOST_AT_ONCE,
        }
        return self._admin.confirmation(self._request, template, rows, context)

    def _carry_out(
        self, rows: list[RowT], form: _forms.NoteForm, seen_at: datetime, counted: int
    ) -> None:
        deadline = time.monotonic() + _MOST_SECONDS
        left = len(rows)
        for row in rows:
            if time.monotonic() > deadline:
                break
            self._decision.tried_on(row, self._request, form)
            left -= 1
        done = len(made_already(self._request, self._decision.action, None, seen_at))
        if done:
            self._admin.succeeded(self._request, self._decision.done % done)
        if done + left < counted:
            message = _("%(count)s of them had changed since you saw them, and were left alone.")
            messages.warning(self._request, message % {"count": counted - done - left})
        if left:
            message = _("There was no time for the last %(count)s. Do the same again.")
            messages.warning(self._request, message % {"count": left})
