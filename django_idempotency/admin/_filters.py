"""The filters beside the lists."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from itertools import islice
from typing import Any

from django.conf import settings
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import PAGE_VAR, SEARCH_VAR
from django.db.models import Q
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from django.utils.translation import pgettext_lazy

from .. import _settings
from .._clock import UtcNow
from .._phases import (
    REPLAYABLE,
    CallPhase,
    Phase,
    in_call_phase,
    in_phase,
)
from . import _decisions
from ._display import CALL_LABELS, LABELS, OVERDUE, RECEIPT_LABELS

_FIRST_DAY, _LAST_DAY = "created_at__date__gte", "created_at__date__lte"
TIMES = ("created_at__gte", "created_at__lt", _FIRST_DAY, _LAST_DAY)


class OneOfFilter(admin.SimpleListFilter):
    """One of its choices always applies, so it goes without Django's "All"."""

    def choices(self, changelist: Any) -> Iterator[Any]:
        return islice(super().choices(changelist), 1, None)


class DatabaseFilter(OneOfFilter):
    title = _("database")
    parameter_name = "database"

    @staticmethod
    def chosen(request: HttpRequest) -> str:
        aliases, asked_for = _settings.databases(), request.GET.get("database", "")
        return asked_for if asked_for in aliases else aliases[0]

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(alias, alias) for alias in _settings.databases()]

    def has_output(self) -> bool:
        return len(self.lookup_choices) > 1

    def value(self) -> str:
        return self.chosen(self.request)

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset  # The admin has chosen already: it must even when this filter is hidden.


class ReservationStateFilter(OneOfFilter):
    title = _("state")
    parameter_name = "state"
    states = {
        "attention": _("Needs attention"),
        **{state: label for state, label in LABELS.items() if state != "blocked"},
        "all": pgettext_lazy("reservations", "All"),
    }

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return list(self.states.items())

    def value(self) -> str:
        if (chosen := str(super().value())) in self.states:
            return chosen
        # Whoever searches holds an id, and does not know its state.
        return "all" if self.request.GET.get(SEARCH_VAR, "").strip() else next(iter(self.states))

    @property
    def is_rare(self) -> bool:
        """Whether the index of states finds all of its rows, and they are few enough to sort."""
        return self.value() not in ("all", "completed", "expired")

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        # In order of expiry, the database would read all that began before the chosen days.
        by_expiry = "created_at" if any(map(request.GET.get, TIMES)) else "expires_at"
        overdue = Q(created_at__lt=UtcNow() - OVERDUE)
        running = queryset.running().filter(operation_id=None)
        # One that fails on every retry stays in the list while a retry is under way.
        interrupted = queryset.interrupted() | running.exclude(stalls=None)
        # A blocked operation is listed by its step.
        waiting = queryset.indeterminate() | interrupted.filter(overdue)
        return {
            "attention": waiting.filter(in_phase(*_decisions.UNFINISHED_PHASES)).order_by(
                "created_at"
            ),
            "indeterminate": queryset.failed().order_by("created_at"),
            "abandoned": queryset.abandoned().order_by("created_at"),
            "interrupted": interrupted.filter(in_phase(Phase.RUNNING, Phase.INTERRUPTED)).order_by(
                "created_at"
            ),
            "running": running.filter(stalls=None).order_by("created_at"),
            "completed": queryset.filter(in_phase(*REPLAYABLE)),
            "expired": queryset.expired().order_by(by_expiry),
            "hook_failed": queryset.filter(in_phase(Phase.HOOK_FAILED)),
            "all": queryset,
        }[self.value()]


class ReceiptStateFilter(ReservationStateFilter):
    states = {"all": pgettext_lazy("receipts", "All"), **RECEIPT_LABELS}


class CallStateFilter(ReservationStateFilter):
    states = {"all": pgettext_lazy("calls", "All"), **CALL_LABELS}

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return {
            "all": queryset.order_by("-id"),  # An id begins with its time.
            "given_up": queryset.given_up().order_by("due_at"),
            "failing": queryset.failing().order_by("failing_since"),
            "due": queryset.due().order_by("due_at"),
            "waiting": queryset.filter(in_call_phase(CallPhase.WAITING)).order_by("due_at"),
        }[self.value()]


class AttentionFilter(admin.SimpleListFilter):
    title = _("state")
    parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("attention", _("Needs attention"))]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(needs_attention=True) if self.value() else queryset


class OperatorFilter(admin.AllValuesFieldListFilter):
    def choices(self, changelist: Any) -> Iterator[Any]:
        return (choice for choice in super().choices(changelist) if choice["display"])


class DateFilter(admin.DateFieldListFilter):
    """Django's periods, and a form for any range of days."""

    template = "django_idempotency/date_filter.html"

    def expected_parameters(self) -> list[Any]:
        return list(TIMES)

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        self.others = [each for each in request.GET.items() if each[0] not in (PAGE_VAR, *TIMES)]
        # As times, since no index serves a comparison of dates.
        self.first_day = self.used_parameters.pop(_FIRST_DAY, [""])[-1]  # type: ignore[index]
        self.last_day = self.used_parameters.pop(_LAST_DAY, [""])[-1]  # type: ignore[index]
        if self.first_day:
            queryset = queryset.filter(created_at__gte=_midnight(self.first_day))
        if self.last_day:
            queryset = queryset.filter(created_at__lt=_midnight(self.last_day, days_later=1))
        return super().queryset(request, queryset)


def _midnight(day: Any, days_later: int = 0) -> datetime:
    try:
        start = datetime.combine(date.fromisoformat(day) + timedelta(days_later), time.min)
        return timezone.make_aware(start).astimezone(UTC) if settings.USE_TZ else start
    except (ValueError, OverflowError) as error:
        raise IncorrectLookupParameters(error) from error


DAYS = ("created_at", DateFilter)
OPERATORS = ("operator", OperatorFilter)
