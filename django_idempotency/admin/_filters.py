"""The filters beside the lists."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from itertools import islice
from typing import Any, cast

from django.conf import settings
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import PAGE_VAR, SEARCH_VAR, ChangeList
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from django.utils.translation import pgettext_lazy

from .. import _settings
from .._backlog import not_told_to_wait, on_a_retry, on_first_attempt, without_a_call
from .._calls import lanes
from .._clock import UtcNow
from .._phases import REPLAYABLE, UNFINISHED_PHASES, CallPhase, Phase, in_call_phase, in_phase
from ..models import QueuedCallQuerySet, Reconciliation, Record, RecordQuerySet
from ._display import CALL_LABELS, LABELS, OVERDUE, RECEIPT_LABELS, Text
from ._rows import Row

_MOST_COUNTED = 1000
_FIRST_DAY = "created_at__date__gte"
_LAST_DAY = "created_at__date__lte"
TIME_PARAMETERS = ("created_at__gte", "created_at__lt", _FIRST_DAY, _LAST_DAY)


class OneOfFilter(admin.SimpleListFilter):
    """One of its choices always applies, so it goes without Django's "All"."""

    def choices(self, changelist: ChangeList) -> Iterator[Any]:
        return islice(super().choices(changelist), 1, None)


class DatabaseFilter(OneOfFilter):
    title = _("database")
    parameter_name = "database"

    @staticmethod
    def chosen(request: HttpRequest) -> str:
        aliases = _settings.databases()
        asked_for = request.GET.get("database", "")
        return asked_for if asked_for in aliases else aliases[0]

    def lookups(self, request: HttpRequest, model_admin: admin.ModelAdmin) -> list[tuple[str, str]]:
        return [(alias, alias) for alias in _settings.databases()]

    def has_output(self) -> bool:
        return len(self.lookup_choices) > 1

    def value(self) -> str:
        return self.chosen(self.request)

    def queryset(self, request: HttpRequest, queryset: QuerySet[Row]) -> QuerySet[Row]:
        # The admin's get_queryset() chooses the database, since Django skips a hidden filter.
        return queryset


class StateFilter(OneOfFilter):
    """A choice of phase, which the pages call a state."""

    title = _("state")
    parameter_name = "state"
    # The label of each choice. The first choice is the default.
    labels: dict[str, Text]

    def lookups(
        self, request: HttpRequest, model_admin: admin.ModelAdmin
    ) -> list[tuple[str, Text]]:
        return list(self.labels.items())

    def value(self) -> str:
        chosen = str(super().value())
        if chosen in self.labels:
            return chosen
        # Someone who searches has an id, and does not know its state.
        if self.request.GET.get(SEARCH_VAR, "").strip():
            return "all"
        return next(iter(self.labels))

    @property
    def is_rare(self) -> bool:
        """Whether the index on the state finds the chosen rows, and they are few enough to sort."""
        return self.value() not in ("all", Phase.COMPLETED, Phase.EXPIRED)


class RecordStateFilter(StateFilter):
    def queryset(  # type: ignore[override]
        self, request: HttpRequest, records: RecordQuerySet[Record]
    ) -> RecordQuerySet[Record]:
        match self.value():
            case "attention":
                return _needing_attention(records).order_by("created_at")
            case Phase.INDETERMINATE:
                return not_told_to_wait(records).failed().order_by("created_at")
            case Phase.ABANDONED:
                return not_told_to_wait(records).abandoned().order_by("created_at")
            case Phase.INTERRUPTED:
                return _interrupted(records).order_by("created_at")
            case Phase.RUNNING:
                return on_first_attempt(records).order_by("created_at")
            case Phase.COMPLETED:
                return records.filter(in_phase(*REPLAYABLE))
            case Phase.HOOK_FAILED | Phase.DISCARDED:
                return records.filter(in_phase(Phase(self.value())))
            case Phase.EXPIRED:
                return records.expired().order_by(_order_of_expired(request))
            case _:
                return records


def _interrupted(records: RecordQuerySet[Record]) -> RecordQuerySet[Record]:
    """An operation that fails on every retry stays in the list while a retry is under way."""
    either = records.interrupted() | on_a_retry(records)
    # The database uses the index on the state only if this condition is outside the OR.
    either = either.filter(in_phase(Phase.INTERRUPTED, Phase.RUNNING))
    return without_a_call(not_told_to_wait(either))


def _needing_attention(records: RecordQuerySet[Record]) -> RecordQuerySet[Record]:
    """A blocked operation is not among them, because the step that blocks it is."""
    overdue = _interrupted(records).filter(created_at__lt=UtcNow() - OVERDUE)
    either = not_told_to_wait(records).indeterminate() | overdue
    # The database uses the index on the state only if this condition is outside the OR.
    return either.filter(in_phase(*UNFINISHED_PHASES))


def _order_of_expired(request: HttpRequest) -> str:
    if any(request.GET.get(name) for name in TIME_PARAMETERS):
        # In order of expiry, the database would read all that began before the chosen days.
        return "created_at"
    return "expires_at"


class ReservationStateFilter(RecordStateFilter):
    labels = {
        "attention": _("Needs attention"),
        **{phase: label for phase, label in LABELS.items() if phase != Phase.BLOCKED},
        "all": pgettext_lazy("reservations", "All"),
    }


class ReceiptStateFilter(RecordStateFilter):
    labels = {"all": pgettext_lazy("receipts", "All"), **RECEIPT_LABELS}


class CallStateFilter(StateFilter):
    labels = {"all": pgettext_lazy("calls", "All"), **CALL_LABELS}

    def queryset(  # type: ignore[override]
        self, request: HttpRequest, calls: QueuedCallQuerySet
    ) -> QueuedCallQuerySet:
        phase = chosen_phase(request)
        if phase:
            order = "failing_since" if phase == CallPhase.FAILING else "due_at"
            return calls.filter(in_call_phase(phase)).order_by(order)
        # An id begins with its time, so this puts the newest first. No index does so by function.
        return calls.order_by("due_at" if request.GET.get("function") else "-id")


class FunctionFilter(admin.SimpleListFilter):
    """Each function that has calls in the chosen state, with their number."""

    title = _("function")
    parameter_name = "function"

    def lookups(self, request: HttpRequest, model_admin: admin.ModelAdmin) -> list[tuple[str, str]]:
        calls = cast("QueuedCallQuerySet", model_admin.get_queryset(request))
        its_lanes = lanes.all_lanes(calls.db)
        choices = []
        for name in sorted({lane.name for lane in its_lanes}):
            own_lanes = [lane for lane in its_lanes if lane.name == name]
            parts = in_parts(calls, chosen_phase(request), own_lanes)
            count = sum(part.values("name")[: _MOST_COUNTED + 1].count() for part in parts)
            shown = f"{_MOST_COUNTED}+" if count > _MOST_COUNTED else count
            if count or name == self.value():
                choices.append((name, f"{name} ({shown})"))
        return choices

    def has_output(self) -> bool:
        # Django skips a filter that it hides, and a decision would then reach other functions.
        return bool(self.lookup_choices or self.value())

    def queryset(self, request: HttpRequest, calls: QuerySet[Row]) -> QuerySet[Row]:
        return calls.filter(Q(name=self.value())) if self.value() else calls


def chosen_phase(request: HttpRequest) -> CallPhase | None:
    state = request.GET.get("state")
    return CallPhase(state) if state in CALL_LABELS else None


def in_parts(
    calls: QueuedCallQuerySet, phase: CallPhase | None, its_lanes: list[lanes.Lane]
) -> list[QueuedCallQuerySet]:
    if phase:
        return lanes.in_index_order(calls, phase, its_lanes)
    return [calls.filter(name=lane.name, queue=lane.queue).order_by("due_at") for lane in its_lanes]


class AttentionFilter(admin.SimpleListFilter):
    title = _("state")
    parameter_name = "state"

    def lookups(
        self, request: HttpRequest, model_admin: admin.ModelAdmin
    ) -> list[tuple[str, Text]]:
        return [("attention", _("Needs attention"))]

    def queryset(
        self, request: HttpRequest, entries: QuerySet[Reconciliation]
    ) -> QuerySet[Reconciliation]:
        if self.value():
            return entries.filter(needs_attention=True)
        return entries


class OperatorFilter(admin.AllValuesFieldListFilter):
    """Leaves out the blank choice, which entries without an operator would add."""

    def choices(self, changelist: ChangeList) -> Iterator[Any]:
        return (choice for choice in super().choices(changelist) if choice["display"])


class DateFilter(admin.DateFieldListFilter):
    """Django's periods, and a form for any range of days."""

    template = "django_idempotency/date_filter.html"

    def expected_parameters(self) -> list[str | None]:
        return list(TIME_PARAMETERS)

    def queryset(self, request: HttpRequest, queryset: QuerySet[Row]) -> QuerySet[Row] | None:
        # The form sends these again, so that choosing days keeps the search and the other filters.
        self.other_parameters = [
            (name, value)
            for name, value in request.GET.items()
            if name not in (PAGE_VAR, *TIME_PARAMETERS)
        ]
        self.first_day = self._take_parameter(_FIRST_DAY)
        self.last_day = self._take_parameter(_LAST_DAY)
        # Days are compared as times, because no index serves a comparison of dates.
        if self.first_day:
            queryset = queryset.filter(created_at__gte=_midnight(self.first_day))
        if self.last_day:
            queryset = queryset.filter(created_at__lt=_midnight(self.last_day, days_later=1))
        return super().queryset(request, queryset)

    def _take_parameter(self, name: str) -> str:
        """Remove it from those that Django filters by, and give its last value."""
        values = cast("list[str]", self.used_parameters.pop(name, [""]))
        return values[-1]


def _midnight(day: str, days_later: int = 0) -> datetime:
    try:
        start = datetime.combine(date.fromisoformat(day) + timedelta(days_later), time.min)
        if settings.USE_TZ:
            return timezone.make_aware(start).astimezone(UTC)
        return start
    except (ValueError, OverflowError) as error:
        raise IncorrectLookupParameters(error) from error


DAYS = ("created_at", DateFilter)
OPERATORS = ("operator", OperatorFilter)
