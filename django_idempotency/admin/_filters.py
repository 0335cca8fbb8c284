"""The filters beside a list."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from django.conf import settings
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import SEARCH_VAR
from django.db.models import Q
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from django.utils.translation import pgettext_lazy

from .. import _settings
from .._text import storable
from ..models import FINISHED, Reconciliation, State, UtcNow
from . import _display

_FIRST_DAY, _LAST_DAY = "created_at__date__gte", "created_at__date__lte"
_TIMES = ("created_at__gte", "created_at__lt", _FIRST_DAY, _LAST_DAY)
_NARROWING = ("state", "action__exact", "operator", *_TIMES)
PARAMETERS = ("database", *_NARROWING)


def narrow(request: HttpRequest) -> bool:
    return any(request.GET.get(name) for name in _NARROWING)


def shows_few(changelist: Any) -> bool:
    """Whether the chosen state is a rare one, all of whose rows the state's own index finds."""
    states = [each.chosen() for each in changelist.filter_specs if isinstance(each, _StateFilter)]
    return bool(set(states) - {"all", "completed", "expired"})


def chosen_database(request: HttpRequest) -> str:
    aliases = _settings.databases()
    chosen = request.GET.get(DatabaseFilter.parameter_name)
    return chosen if chosen and chosen in aliases else aliases[0]


class _Filter(admin.SimpleListFilter):
    """Lists every choice itself, "All" included, and opens on the first."""

    def chosen(self) -> str:
        values = [value for value, _label in self.lookup_choices]
        return str(self.value() if self.value() in values else values[0])

    def choices(self, changelist: Any) -> Iterator[Any]:
        for value, label in self.lookup_choices:
            yield {
                "selected": value == self.chosen(),
                "query_string": changelist.get_query_string({self.parameter_name: value or None}),
                "display": label,
            }


class DatabaseFilter(_Filter):
    title = _("database")
    parameter_name = "database"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(alias, alias) for alias in _settings.databases()]

    def has_output(self) -> bool:
        return len(self.lookup_choices) > 1

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset  # The admin has chosen already: it must even when this filter is hidden.


class _StateFilter(_Filter):
    title = _("state")
    parameter_name = "state"
    states: tuple[str, ...]
    noun: str
    all_label: Any

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        labels = _display.labels(self.noun)
        labels |= {"attention": _("Needs attention"), "all": self.all_label}
        return [(state, labels[state]) for state in self.states]

    def chosen(self) -> str:
        # Whoever searches holds an id, and does not know its state.
        searching = self.request.GET.get(SEARCH_VAR, "").strip()
        return "all" if searching and not self.value() else super().chosen()

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        match self.chosen():
            case "attention":
                return queryset.indeterminate().order_by("created_at")
            case "indeterminate":
                return queryset.failed().order_by("created_at")
            case "abandoned":
                return queryset.abandoned().order_by("created_at")
            case "running":
                return queryset.running().filter(operation_id=None).order_by("created_at")
            case "interrupted":
                return queryset.interrupted().order_by("created_at")
            case "completed":
                return queryset.filter(
                    Q(expires_at=None) | Q(expires_at__gt=UtcNow()), state__in=FINISHED
                )
            case "expired":
                # Failed hooks have their own choice.
                expired = queryset.expired().filter(state=State.COMPLETED)
                # In order of expiry, the database would read all that began before the dates.
                dated = any(request.GET.get(name) for name in _TIMES)
                return expired.order_by("created_at" if dated else "expires_at")
            case "hook_failed":
                return queryset.filter(state=State.HOOK_FAILED)
        return queryset


class ReservationStateFilter(_StateFilter):
    states = (
        "attention",
        "indeterminate",
        "abandoned",
        "interrupted",
        "running",
        "completed",
        "expired",
        "all",
    )
    noun = "reservation"
    all_label = pgettext_lazy("reservations", "All")


class ReceiptStateFilter(_StateFilter):
    states = ("all", "hook_failed", "completed", "expired")
    noun = "receipt"
    all_label = pgettext_lazy("receipts", "All")


class ActionFilter(_Filter):
    title = _("action")
    parameter_name = "action__exact"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [("", pgettext_lazy("actions", "All")), *Reconciliation.Action.choices]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(action=self.chosen()) if self.chosen() else queryset


class OperatorFilter(_Filter):
    title = _("operator")
    parameter_name = "operator"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        named = Reconciliation.objects.using(chosen_database(request)).exclude(operator="")
        names = {*named.values_list("operator", flat=True).distinct(), storable(self.value() or "")}
        everyone = ("", pgettext_lazy("operators", "All"))
        return [everyone, *((name, name) for name in sorted(names) if name)]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(operator=storable(self.value())) if self.value() else queryset


class DateFilter(admin.DateFieldListFilter):
    """Django's periods, and a form for any range of days."""

    template = "django_idempotency/date_filter.html"

    def expected_parameters(self) -> list[Any]:
        return list(_TIMES)

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        # As times, since no index serves a comparison of dates.
        self.first_day = self.used_parameters.pop(_FIRST_DAY, [""])[-1]  # type: ignore[index]
        self.last_day = self.used_parameters.pop(_LAST_DAY, [""])[-1]  # type: ignore[index]
        self.other_parameters = [
            (name, value)
            for name, value in request.GET.items()
            if name in (SEARCH_VAR, *PARAMETERS) and name not in _TIMES
        ]
        if self.first_day:
            queryset = queryset.filter(created_at__gte=_midnight(self.first_day))
        if self.last_day:
            queryset = queryset.filter(created_at__lt=_midnight(self.last_day, days_later=1))
        return super().queryset(request, queryset)


def _midnight(day: Any, days_later: int = 0) -> datetime:
    try:
        start = datetime.combine(date.fromisoformat(day) + timedelta(days_later), time.min)
        if not settings.USE_TZ:
            return start
        return timezone.make_aware(start).astimezone(UTC)
    except (ValueError, OverflowError) as error:
        raise IncorrectLookupParameters(error) from error
