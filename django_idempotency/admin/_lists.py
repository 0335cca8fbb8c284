"""Filters, search, and lists that cost the same however large the table is."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote
from uuid import UUID

from django.conf import settings
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import SEARCH_VAR, ChangeList
from django.core.paginator import Paginator
from django.db.models import Case, Q, Value, When
from django.db.models.functions import Lower, Replace
from django.db.models.lookups import In
from django.http import HttpRequest
from django.utils import timezone
from django.utils.encoding import escape_uri_path
from django.utils.translation import gettext_lazy as _
from django.utils.translation import pgettext_lazy

from .. import _settings
from .._text import storable
from ..models import FINISHED, UNRESOLVED, CommandReceipt, Kind, Mode, Reconciliation, State, UtcNow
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


# SQLite compares times as text, and writes its own with fewer digits than Django does.
_MARGIN = timedelta(milliseconds=1)


def rows_of(model: Any, alias: str) -> Any:
    return model.objects.using(alias)


def by_mode(rows: Any) -> list[Any]:
    if rows.model is Reconciliation:
        return [rows]
    pairs = {(mode, kind) for mode in Mode for kind in Kind} - {(Mode.RECEIPT, Kind.REQUEST)}
    if rows.model is CommandReceipt:
        pairs = {(Mode.RECEIPT, kind) for kind in Kind}
    return [rows.filter(mode=mode, kind=kind) for mode, kind in sorted(pairs)]


def first(parts: Iterable[Any], order: str, limit: int, *columns: str) -> list[tuple[Any, ...]]:
    """The ordering column, and these others, of the first rows of all the parts together."""
    column = order.removeprefix("-")
    heads = (part.order_by(order).values_list(column, *columns)[:limit] for part in parts)
    return sorted((row for head in heads for row in head), reverse=order != column)[:limit]


def cut_short(records: Any, order: str, limit: int) -> Any:
    """The records up to the time of the last that fits, so that only those are left to sort."""
    parts = [records] if order == "expires_at" else by_mode(records)
    if not (found := first(parts, order, limit)):
        return records.none()
    (last,) = found[-1]
    if order.startswith("-"):
        return records.filter(**{f"{order[1:]}__gt": last - _MARGIN})
    return records.filter(**{f"{order}__lt": last + _MARGIN})


_QUOTES = "\"'`()[]<>*\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"
_PUNCTUATION = ".,;:!?\u2026"
_MAX_LAYERS = 10


def readings(term: str) -> list[str]:
    """The text as it stands, then with one wrapping after another taken off.

    Each is kept, since a key may itself end in a stop or a quote.
    """
    found = [storable(term.strip())]
    text = "".join(each for each in found[0] if unicodedata.category(each) != "Cf").strip()
    for _layer in range(_MAX_LAYERS):
        if not text:
            break
        found.append(text)
        text = _unwrapped(text).strip()
    return list(dict.fromkeys(found))


def _unwrapped(text: str) -> str:
    if text[-1] in _PUNCTUATION:
        return text[:-1]
    return text[text[0] in _QUOTES : len(text) - (text[-1] in _QUOTES)]


def uuids(texts: list[str]) -> set[UUID]:
    found = set()
    for text in texts:
        with suppress(ValueError):
            found.add(UUID(text))
    return found


def spellings(texts: list[str]) -> set[str]:
    """The texts in either case, and a UUID with and without its dashes."""
    forms = {*texts, *(form for each in uuids(texts) for form in (str(each), each.hex))}
    return {spelt for form in forms for spelt in (form, form.lower(), form.upper())}


# The rows of each mode that one search reads without an index.
STRETCH = 20_000


class Found(NamedTuple):
    rows: Any
    # Set if older rows were searched only for ids.
    back_to: datetime | None = None


def matching(rows: Any, term: str, limit: int) -> Found:
    """The matches of an id, the closest first, and then up to `limit` of the newest others."""
    texts = readings(term)
    found, back_to = _by_id(rows, texts, limit), None
    if not found:
        back_to = _end_of_stretch(rows)
        recent = rows.filter(created_at__gte=back_to) if back_to else rows
        found = _newest(by_mode(recent.filter(_any_description(rows, texts))), limit)
    return Found(_closest_first(rows, found, texts), back_to)


def matching_id(rows: Any, term: str, limit: int) -> Any:
    texts = readings(term)
    return _closest_first(rows, _by_id(rows, texts, limit), texts)


def _newest(parts: Iterable[Any], limit: int) -> set[Any]:
    return {pk for _time, pk in first(parts, "-created_at", limit, "pk")}


def _end_of_stretch(rows: Any) -> datetime | None:
    times = rows.order_by("-created_at").values_list("created_at", flat=True)
    ends = [time for part in by_mode(times) for time in part[STRETCH : STRETCH + 1]]
    return max(ends, default=None)


def _closest_first(rows: Any, pks: set[Any], texts: list[str]) -> Any:
    # `contains` minds case where MySQL's `=` does not.
    exact = [Q(key=t, key__contains=t) | Q(request_id=t, request_id__contains=t) for t in texts]
    ranks = [When(match, then=rank) for rank, match in enumerate([*exact, _any_id(texts)])]
    return rows.filter(pk__in=pks).order_by(Case(*ranks, default=len(ranks)), "-created_at")


# Ids


def _by_id(rows: Any, texts: list[str], limit: int) -> set[Any]:
    ways = [_any_id(texts)]
    if rows.model is not Reconciliation:
        ways.append(_id_spelt_anyhow(texts) & Q(state__in=UNRESOLVED))
    return {pk for way in ways for pk in _newest([rows.filter(way)], limit)}


def _any_id(texts: list[str]) -> Q:
    spelt = spellings(texts)
    return Q(key__in=spelt) | Q(request_id__in=spelt) | Q(command_id__in=uuids(texts))


def _id_spelt_anyhow(texts: list[str]) -> Q:
    """No index finds "pay_aB-1" from "PAY_AB1", so this is tried only where rows are few."""
    bare = [text.lower().replace("-", "") for text in texts]
    key, request_id = (Lower(Replace(column, Value("-"))) for column in ("key", "request_id"))
    return Q(In(key, bare)) | Q(In(request_id, bare))


# Callers, paths, functions' names and notes


def _any_description(rows: Any, texts: list[str]) -> Q:
    ways = [*map(_is_by, _callers(texts)), *map(_is_at, _endpoints(texts))]
    if rows.model is Reconciliation:
        text = texts[-1]
        ways += [Q(operator__iexact=text), Q(note__icontains=text), Q(notes__icontains=text)]
        ways.append(_id_spelt_anyhow(texts))
    return Q(*ways, _connector=Q.OR)


def _is_by(caller: str) -> Q:
    """A caller is stored as a name, and then perhaps a comma and the credential."""
    return Q(actor__iexact=caller) | Q(actor__istartswith=f"{caller},")


def _is_at(endpoint: str) -> Q:
    return Q(path=endpoint) | Q(path="", view_name=endpoint)


def _callers(texts: list[str]) -> set[str]:
    names = {text for text in (texts[0], texts[-1]) if not _is_path(text) and text[:1] != ","}
    return {"anonymous" if name.lower() == _display.caller("anonymous") else name for name in names}


def _endpoints(texts: list[str]) -> set[str]:
    found = set()
    for text in (texts[0], texts[-1]):
        if _is_path(text):
            path = escape_uri_path(unquote(text.rpartition(" ")[2].partition("?")[0])).rstrip("/")
            found |= {path, f"{path}/"}
        else:
            found.add(text)
    return found - {""}


def _is_path(text: str) -> bool:
    return text.rpartition(" ")[2].startswith("/")  # The lists show a path after its method.


MAX_LISTED = 1000


class CappedPaginator(Paginator):
    @cached_property
    def count(self) -> int:
        rows: Any = self.object_list
        return len(rows.values_list("created_at")[:MAX_LISTED])


class OperationList(ChangeList):
    model_admin: Any
    ignores_filters = False
    searched_back_to: datetime | None = None
    unfiltered_url = earlier_url = ""

    def get_ordering(self, request: HttpRequest, queryset: Any) -> list[Any]:
        # Django's own adds the primary key, and then no index gives the order.
        return list(queryset.query.order_by) or ["-created_at"]

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        self.request = request
        rows = super().get_queryset(request, exclude_parameters)
        if self.query.strip():
            return self._explained(request, rows)
        if self.model is Reconciliation or shows_few(self):
            return rows
        return cut_short(rows, str(rows.query.order_by[0]), MAX_LISTED)

    def _explained(self, request: HttpRequest, shown: Any) -> Any:
        """No filter hides a match in silence, and none hides the only match of an id."""
        self.searched_back_to = getattr(request, "searched_back_to", None)
        if self.searched_back_to:
            self.earlier_url = self.get_query_string(
                {"created_at__lt": self.searched_back_to.isoformat()}
            )
        if not narrow(request):
            return shown
        if not shown.exists():
            by_id = matching_id(self.root_queryset, self.query, MAX_LISTED)
            if by_id.exists():
                self.ignores_filters = True
                return by_id
        everything = matching(self.root_queryset, self.query, MAX_LISTED).rows
        if everything.exclude(pk__in=list(shown.values_list("pk", flat=True))).exists():
            self.unfiltered_url = self.model_admin.list_url(everything.db, q=self.query)
        return shown

    def url_for_result(self, result: Any) -> str:
        return self.model_admin.keeping_filters(self.request, self.model_admin.url_of(result))


class AuditList(OperationList):
    """Pages by time, so that it reaches any entry, and new ones shift no page."""

    older_url = newest_url = ""

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        # Like a page number, the place is no filter, and no link to another list carries it.
        self.params.pop("before", None)
        self.filter_params.pop("before", None)
        entries = super().get_queryset(request, exclude_parameters)
        if self.query.strip():
            return entries
        if place := request.GET.get("before"):
            self.newest_url = self.get_query_string()
            entries = entries.filter(_before(place))
        return entries.order_by("-created_at", "-id")

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        if self.multi_page and not self.query.strip():
            last = list(self.result_list)[-1]
            place = f"{last.created_at.isoformat()}_{last.id}"
            self.older_url = self.get_query_string({"before": place})


def _before(place: str) -> Q:
    time, _underscore, entry_id = place.partition("_")
    try:
        moment, last_id = datetime.fromisoformat(time), UUID(entry_id)
        moment = moment.astimezone(UTC) if settings.USE_TZ else moment.replace(tzinfo=None)
        # SQLite compares times as text, in which its own spelling of a time never equals Django's.
        just_before, just_after = moment - moment.resolution, moment + moment.resolution
    except (ValueError, OverflowError) as error:
        raise IncorrectLookupParameters(error) from error
    # Entries can share a time, and a page can end among them.
    return Q(created_at__lt=just_after) & (Q(created_at__lte=just_before) | Q(id__lt=last_id))
