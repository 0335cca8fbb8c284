"""What every admin of the console shares, whatever its model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, Generic, cast
from urllib.parse import parse_qsl, urlencode
from uuid import UUID

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.views.main import PAGE_VAR, SEARCH_VAR
from django.contrib.auth.models import PermissionsMixin
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.text import Truncator
from django.utils.timesince import timesince
from django.utils.translation import gettext_lazy as _

from .. import _settings
from .._phases import Kind, Mode
from ..models import (
    CommandReceipt,
    QueuedCallQuerySet,
    Reconciliation,
    Record,
    RecordQuerySet,
    Reservation,
)
from . import _display, _drafts, _filters, _lists, _rows
from ._display import Context, Text
from ._lists import Matches
from ._rows import Row, RowT, alias_of, has_several_databases
from ._ticks import Tick

# A confirmation shows this many of its rows.
MOST_SUBJECTS = 5
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"


class ConsoleAdmin(admin.ModelAdmin, Generic[RowT]):
    """Lists and shows the rows of every database, and never adds, edits or deletes one."""

    # The field that names a row in its page's address.
    id_field = "pk"
    # A list defers these.
    large_fields: tuple[str, ...] = ("response_body", "response_headers", "notes")
    # The admin's own pages, by name. The method NAME_view serves each.
    routes: dict[str, str] = {}
    # Django allows any column in the query string, which would let a viewer probe bodies.
    filter_parameters: tuple[str, ...] = ()

    change_list_template = "django_idempotency/list.html"
    search_fields = ("pk",)  # Django shows the search box only if there is a field here.
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    list_max_show_all = 0
    sortable_by = ()

    class Media:
        css = {"all": ["django_idempotency/admin.css"]}

    # What a subclass supplies

    def is_named(self, text: str) -> Q:
        """The rows that have this text as a key or an id. An index finds them at any age."""
        raise NotImplementedError

    def search(self, rows: QuerySet[RowT], term: str) -> Matches[RowT]:
        """All that the search box finds for this term."""
        raise NotImplementedError

    def detail_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """The page of one row."""
        raise NotImplementedError

    def as_seen(self, row: RowT) -> str:
        """The value of the row's check box. It changes with the row, so a stale tick is refused."""
        raise NotImplementedError

    def decisions_about_all(self, request: HttpRequest) -> list[tuple[Text, str]]:
        """The label and the address of each decision that fits all that the list matches."""
        return []

    def links_about_all(
        self, request: HttpRequest, offered: list[tuple[Text, str]]
    ) -> list[tuple[Text, str]]:
        """Each label with the address of its route, which keeps the list's filters."""
        if not self.has_reconcile_permission(request):
            return []
        query = {name: value for name, value in request.GET.dict().items() if name != PAGE_VAR}
        return [(label, f"{self.url(None, route)}?{urlencode(query)}") for label, route in offered]

    def tick(self, row: RowT) -> str:
        """For a row from `for_page()`."""
        return str(Tick(self.as_seen(row), _rows.read_time(row)))

    # Permissions

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: RowT | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: RowT | None = None) -> bool:
        return False

    def has_reconcile_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "reconcile")

    def may(self, request: HttpRequest, codename: str) -> bool:
        """Whether the operator has this permission of ours, and may also view this list."""
        user = cast("PermissionsMixin", request.user)
        return user.has_perm(f"django_idempotency.{codename}") and self.has_view_permission(request)

    def require(self, request: HttpRequest, codename: str) -> None:
        if not self.may(request, codename):
            raise PermissionDenied

    def get_actions(self, request: HttpRequest, action_location: object = None) -> dict[str, Any]:
        # A site-wide action, such as an export, knows nothing of these permissions.
        ours = self.actions or ()
        actions = super().get_actions(request)
        return {name: action for name, action in actions.items() if name in ours}

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        allowed = ("database", *_filters.TIME_PARAMETERS, *self.filter_parameters)
        # PostgreSQL raises an error for text that has a NUL in it.
        return lookup in allowed and "\0" not in value

    def visible_admins(self, request: HttpRequest) -> list[ConsoleAdmin[Row]]:
        """The console's admins on this site whose lists the operator may view."""
        admins: list[ConsoleAdmin[Row]] = []
        for model in self.opts.app_config.get_models():
            if not self.admin_site.is_registered(model):
                continue
            model_admin = self.admin_site.get_model_admin(model)
            if isinstance(model_admin, ConsoleAdmin) and model_admin.has_view_permission(request):
                admins.append(model_admin)
        return admins

    # The list

    def get_changelist(self, request: HttpRequest, **kwargs: object) -> type[_lists.CappedList]:
        return _lists.CappedList

    def get_queryset(self, request: HttpRequest) -> QuerySet[RowT]:
        return self.rows_in(_filters.DatabaseFilter.chosen(request))

    def rows_in(self, alias: str) -> QuerySet[RowT]:
        return _rows.visible(self.model.objects.using(alias))

    def for_page(self, rows: QuerySet[RowT]) -> QuerySet[RowT]:
        """The rows, with what a page needs besides their columns."""
        if isinstance(rows, RecordQuerySet | QueuedCallQuerySet):
            rows = cast("QuerySet[RowT]", rows.with_phase())
        return _rows.with_read_time(rows)

    def for_list(self, rows: QuerySet[RowT]) -> QuerySet[RowT]:
        return self.for_page(rows).defer(*self.large_fields)

    @admin.display(description=_("key"))
    def key_and_endpoint(self, row: RowT) -> str:
        key = Truncator(_display.key(row)).chars(40)
        endpoint = Truncator(_display.endpoint(row)).chars(70)
        return format_html("<code>{}</code> <small>{}</small>", key, endpoint)

    @admin.display(description=_("state"))
    def state_badge(self, row: RowT) -> str:
        return _display.badge(row)

    @admin.display(description=_("age"))
    def age(self, row: RowT) -> str:
        return timesince(row.created_at, _rows.read_time(row), depth=1)

    def changelist_view(
        self, request: HttpRequest, extra_context: Context | None = None
    ) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        context: Context = {"title": str(self.opts.verbose_name_plural).capitalize()}
        term = request.GET.get(SEARCH_VAR, "")
        if term.strip() and "\0" not in term:
            context["elsewhere"] = list(self._lists_with_matches(request, term))
        context.update(extra_context or {})
        return super().changelist_view(request, context)

    def action_checkbox(self, obj: RowT) -> SafeString:
        label = _("Select %(key)s") % {"key": obj.key}
        attrs = {"class": "action-select", "aria-label": label}
        box = forms.CheckboxInput(attrs, check_test=lambda value: False)
        return box.render(ACTION_CHECKBOX_NAME, self.tick(obj))

    def response_action(
        self, request: HttpRequest, queryset: QuerySet[RowT], *args: Any, **kwargs: Any
    ) -> HttpResponse | None:
        """Our actions get the ticks. The queryset is the list as it is now, which nobody saw."""
        ticks = request.POST.getlist(ACTION_CHECKBOX_NAME)
        action = request.POST.get("action", "")
        if ticks and action in self.get_actions(request):
            return getattr(self, action)(request, list(map(Tick.read, dict.fromkeys(ticks))))
        return super().response_action(request, queryset, *args, **kwargs)

    # Searching

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[RowT], search_term: str
    ) -> tuple[QuerySet[RowT], bool]:
        # `CappedList` calls `search()` instead, which may answer with several querysets.
        return queryset, False

    def named_by(self, rows: QuerySet[RowT], term: str) -> QuerySet[RowT]:
        """Those of the rows that have the term as a key or an id."""
        # The quotes around a term may be part of the key.
        is_named = self.is_named(unquoted(term)) | self.is_named(term.strip())
        # This is a query of its own, because SQLite would prefer the index of the list's filters.
        named = _rows.whole_table(rows).filter(is_named).values_list("pk", flat=True)
        return rows.filter(pk__in=list(named[: _lists.STRETCH]))

    def _lists_with_matches(self, request: HttpRequest, term: str) -> Iterator[tuple[str, str]]:
        """The name and address of each other list in which this search finds something."""
        here = self.get_queryset(request)
        is_an_id = self.named_by(here, term).exists()
        for other in self.visible_admins(request):
            for alias in _settings.databases():
                if other is self and alias == here.db:
                    continue
                if other._has_match(alias, term, is_an_id=is_an_id):
                    yield other._list_name(alias), other.list_url(None, alias, q=term)

    def _has_match(self, alias: str, term: str, *, is_an_id: bool) -> bool:
        rows = self.rows_in(alias)
        parts = [self.named_by(rows, term)] if is_an_id else self.search(rows, term).parts
        # `exists()` drops the ordering, and would look for a match from the oldest row on.
        return any(part.values("pk").order_by("-created_at")[:1] for part in parts)

    def _list_name(self, alias: str) -> str:
        name = str(self.opts.verbose_name_plural)
        return f"{name} ({alias})" if has_several_databases() else name

    # One row

    def get_object(
        self, request: HttpRequest, object_id: UUID | str, from_field: str | None = None
    ) -> RowT | None:
        for alias in _settings.databases():
            try:
                found = self.for_page(self.rows_in(alias)).filter(**{self.id_field: object_id})
            except (ValidationError, ValueError):
                return None  # The id is not a UUID.
            # `first()` would add an ordering, for which the database might choose another index.
            if found:
                return found[0]
        return None

    def change_view(
        self, request: HttpRequest, object_id: str, *args: object, **kwargs: object
    ) -> HttpResponse:
        if request.method == "POST" or not self.has_view_permission(request):
            raise PermissionDenied
        return self.detail_view(request, object_id)

    # Django's admin log has nothing on these rows. A row's own page shows its history.
    history_view = change_view

    def page(
        self, request: HttpRequest, template: str, alias: str, context: Context
    ) -> HttpResponse:
        request.current_app = self.admin_site.name
        context = {
            **self.admin_site.each_context(request),
            "opts": self.opts,
            "media": self.media,
            "list_url": self.list_url(request, alias),
            "database": alias if has_several_databases() else "",
            **context,
        }
        return TemplateResponse(request, f"django_idempotency/{template}.html", context)

    def confirmation(
        self, request: HttpRequest, template: str, rows: Sequence[RowT], context: Context
    ) -> HttpResponse:
        """A page that asks the operator to confirm a decision about these rows."""
        subjects = [_display.describe(row) for row in rows[:MOST_SUBJECTS]]
        context = {"subjects": subjects, "not_shown": len(rows) - len(subjects), **context}
        if len(rows) > 1:
            context["by_name"] = Counter(map(_display.endpoint, rows)).most_common(MOST_SUBJECTS)
        form = cast("forms.Form", context["form"])
        form.initial.setdefault("note", _drafts.find(request))
        if len(rows) == 1:
            context["row"] = rows[0]
            context.setdefault("back_url", self.url_of(request, rows[0]))
        return self.page(request, template, alias_of(rows[0]), context)

    def history(
        self, request: HttpRequest, entries: QuerySet[Reconciliation]
    ) -> list[tuple[Reconciliation, str, str]]:
        """Each audit entry with its address and its note, if the operator may view the trail."""
        if not self.may(request, "view_reconciliation"):
            return []
        entries = entries.order_by("created_at").defer("response_body")
        return [(entry, self.link_to(request, entry), _display.note(entry)) for entry in entries]

    def unchanged(self, request: HttpRequest, object_id: str, reason: Text) -> HttpResponse:
        messages.warning(request, _("Nothing was changed: %(reason)s") % {"reason": reason})
        return self.back_to(request, object_id)

    def succeeded(self, request: HttpRequest, news: Text) -> None:
        _drafts.forget(request)
        messages.success(request, news)

    def back_to(self, request: HttpRequest, object_id: UUID | str) -> HttpResponse:
        """Redirect to the row's page, or to the list if the row is gone."""
        row = self.get_object(request, object_id)
        if row is None:
            return self.back_to_list(request)
        return HttpResponseRedirect(self.url_of(request, row))

    def back_to_list(self, request: HttpRequest, rows: Sequence[RowT] = ()) -> HttpResponse:
        """Redirect to the list of the database that these rows came from."""
        alias = alias_of(rows[0]) if rows else ""
        return HttpResponseRedirect(self.list_url(request, alias))

    # Addresses

    def get_urls(self) -> list[URLPattern]:
        patterns = []
        for name, route in self.routes.items():
            view = self.admin_site.admin_view(getattr(self, f"{name}_view"))
            patterns.append(path(route, view, name=self._url_name(name)))
        patterns += super().get_urls()
        for pattern in patterns:
            pattern.callback = self._telling_of_lost_forms(pattern.callback)
        return patterns

    def _url_name(self, name: str) -> str:
        return f"django_idempotency_{self.opts.model_name}_{name}"

    def _telling_of_lost_forms(self, view: Callable[..., Any]) -> Callable[..., HttpResponse]:
        """Django answers a form from an ended session with its login page, and forgets the form."""

        @wraps(view)
        def wrapper(request: HttpRequest, *args: object, **kwargs: object) -> HttpResponse:
            if request.method == "POST":
                _drafts.keep(request)
                if not self.admin_site.has_permission(request):
                    message = _(
                        "Your session had ended, so nothing was changed. Your note is kept."
                    )
                    messages.error(request, message, fail_silently=True)
            return view(request, *args, **kwargs)

        return wrapper

    def url(self, request: HttpRequest | None, name: str, *args: object, **query: str) -> str:
        """The address of a page. Given a request, it keeps the filters of the list it came from."""
        # Django's add_preserved_filters() does not know the list's address when it has a query.
        kept = dict(parse_qsl(self.get_preserved_filters(request))) if request else {}
        if name == "changelist":
            kept = dict(parse_qsl(kept.get("_changelist_filters", "")))
        view_name = f"admin:{self._url_name(name)}"
        address = reverse(view_name, args=args, current_app=self.admin_site.name)
        query_string = urlencode(kept | query)
        return f"{address}?{query_string}" if query_string else address

    def url_of(self, request: HttpRequest | None, row: RowT, name: str = "change") -> str:
        return self.url(request, name, getattr(row, self.id_field))

    def link_to(self, request: HttpRequest, row: Row | None) -> str:
        """The address of a row of any model. Empty if this operator may not see it."""
        if row is None:
            return ""
        for other in self.visible_admins(request):
            if other.model in _models_that_list(row):
                return other.url_of(None, row)
        return ""

    def list_url(self, request: HttpRequest | None, alias: str = "", **query: str) -> str:
        if alias and has_several_databases():
            query["database"] = alias
        return self.url(request, "changelist", **query)


def _models_that_list(row: Row) -> list[type[Row]]:
    if not isinstance(row, Record):
        return [type(row)]
    if row.mode != Mode.RECEIPT:
        return [Reservation]
    if row.kind == Kind.REQUEST:
        return [CommandReceipt]
    return [Reservation, CommandReceipt]


def unquoted(term: str) -> str:
    """A search term without the quotes that came along when it was copied."""
    return term.strip().strip(_QUOTES).strip() or term


def as_uuid(text: str) -> UUID | None:
    try:
        return UUID(text)
    except ValueError:
        return None
