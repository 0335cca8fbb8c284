"""The filters beside a list."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import SEARCH_VAR
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from .. import _settings
from ..models import FINISHED, State, UtcNow
from . import _display


def chosen_database(request: HttpRequest) -> str:
    aliases = _settings.databases()
    chosen = request.GET.get(DatabaseFilter.parameter_name)
    return chosen if chosen and chosen in aliases else aliases[0]


class _FilterWithDefault(admin.SimpleListFilter):
    """Opens on its first choice instead of on "All"."""

    def chosen(self) -> str:
        values = [value for value, _label in self.lookup_choices]
        return str(self.value() if self.value() in values else values[0])

    def choices(self, changelist: Any) -> Iterator[Any]:
        for value, label in self.lookup_choices:
            yield {
                "selected": value == self.chosen(),
                "query_string": changelist.get_query_string({self.parameter_name: value}),
                "display": label,
            }


class DatabaseFilter(_FilterWithDefault):
    title = _("database")
    parameter_name = "database"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(alias, alias) for alias in _settings.databases()]

    def has_output(self) -> bool:
        return len(self.lookup_choices) > 1

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset  # The admin has chosen already: it must even when this filter is hidden.


class _StateFilter(_FilterWithDefault):
    title = _("state")
    parameter_name = "state"
    states: tuple[str, ...]

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        labels = {**_display.LABELS, "attention": _("Needs attention"), "all": _("All")}
        return [(state, labels[state]) for state in self.states]

    def chosen(self) -> str:
        # Whoever searches holds an id, and does not know its state.
        searching = self.request.GET.get(SEARCH_VAR, "").strip()
        return "all" if searching else super().chosen()

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        match self.chosen():
            case "attention":
                return queryset.indeterminate().order_by("created_at")
            case "indeterminate":
                return queryset.failed().order_by("created_at")
            case "abandoned":
                return queryset.abandoned().order_by("created_at")
            case "running":
                return queryset.running().order_by("created_at")
            case "completed":
                return queryset.filter(state__in=FINISHED).exclude(expires_at__lte=UtcNow())
            case "expired":
                # Failed hooks have their own choice, and one state keeps the index in order.
                return queryset.expired().filter(state=State.COMPLETED).order_by("expires_at")
            case "hook_failed":
                return queryset.filter(state=State.HOOK_FAILED)
        return queryset


class ReservationStateFilter(_StateFilter):
    states = ("attention", "indeterminate", "abandoned", "running", "completed", "expired", "all")


class ReceiptStateFilter(_StateFilter):
    states = ("all", "hook_failed", "completed", "expired")
