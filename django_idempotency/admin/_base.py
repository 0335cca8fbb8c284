"""What every admin of the console shares, whatever its model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import wraps
from typing import Any
from urllib.parse import parse_qsl, urlencode

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.views.main import SEARCH_VAR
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
from .._clock import UtcNow
from .._phases import Kind, Mode
from ..models import CommandReceipt, QueuedCallQuerySet, Record, RecordQuerySet, Reservation
from . import _display, _filters, _lists

_QUOTES = "\"'`\u2018\u2019\u201c\u201d"


class ConsoleAdmin(admin.ModelAdmin):
    """Lists and shows the rows of every database, and never adds, edits or deletes one."""

    # A subclass has these methods: what a search finds by an index, what it finds among recent
    # rows, the page of one row, and the value of its check box, which goes stale with the row.
    is_named: Callable[..., Q]
    is_described_by: Callable[..., Q]
    detail_view: Callable[..., HttpResponse]
    as_seen: Callable[..., str]

    id_field = "pk"
    large_fields: tuple[str, ...] = ("response_body", "response_headers", "notes")
    # Each is served by the method NAME_view.
    routes: dict[str, str] = {}
    # Django allows any column in the query string, which would let a viewer probe bodies.
    filter_parameters: tuple[str, ...] = ()

    change_list_template = "django_idempotency/list.html"
    search_fields = ("pk",)  # Only so that Django shows the box.
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    list_max_show_all = 0
    sortable_by = ()

    class Media:
        css = {"all": ["django_idempotency/admin.css"]}

    # Permissions

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_delete_permission = has_add_permission

    def may(self, request: Any, codename: str) -> bool:
        permitted = request.user.has_perm(f"django_idempotency.{codename}")
        return permitted and self.has_view_permission(request)

    def has_reconcile_permission(self, request: HttpRequest) -> bool:
        return self.may(request, "reconcile")

    def require(self, request: HttpRequest, codename: str) -> None:
        if not self.may(request, codename):
            raise PermissionDenied

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        # A site-wide action, such as an export, knows nothing of these permissions.
        actions = super().get_actions(request)
        return {name: action for name, action in actions.items() if name in (self.actions or ())}

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        return (
            lookup in ("database", *_filters.TIMES, *self.filter_parameters) and "\0" not in value
        )

    def visible_admins(self, request: HttpRequest) -> list["ConsoleAdmin"]:
        site, models = self.admin_site, self.opts.app_config.get_models()
        ours = [site.get_model_admin(model) for model in models if site.is_registered(model)]
        return [a for a in ours if isinstance(a, ConsoleAdmin) and a.has_view_permission(request)]

    # The list

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[_lists.CappedList]:
        return _lists.CappedList

    def get_queryset(self, request: HttpRequest) -> Any:
        return _lists.visible(self.model, _filters.DatabaseFilter.chosen(request))

    def for_list(self, rows: Any) -> Any:
        if isinstance(rows, RecordQuerySet | QueuedCallQuerySet):
            rows = rows.with_phase()
        return rows.annotate(now=UtcNow()).defer(*self.large_fields)

    @admin.display(description=_("key"))
    def key_and_endpoint(self, row: Any) -> str:
        key = Truncator(_display.key(row)).chars(40)
        endpoint = Truncator(_display.endpoint(row)).chars(70)
        return format_html("<code>{}</code> <small>{}</small>", key, endpoint)

    @admin.display(description=_("state"))
    def state_badge(self, row: Any) -> str:
        return _display.badge(row)

    @admin.display(description=_("age"))
    def age(self, row: Any) -> str:
        return timesince(row.created_at, row.now, depth=1)

    def get_search_results(self, request: Any, queryset: Any, search_term: str) -> Any:
        return queryset, False  # The list calls search().

    def search(self, rows: Any, term: str) -> tuple[list[Any], datetime | None]:
        """Querysets that together hold the matches, and how far back they go."""
        if (named := self._named(rows, term)).exists():
            return [named], None
        recent, back_to = _lists.recent(rows)
        return _lists.in_index_order(recent.filter(self.is_described_by(bare(term)))), back_to

    def _named(self, rows: Any, term: str) -> Any:
        is_named = self.is_named(bare(term)) | self.is_named(term.strip())  # Keys may have quotes.
        # Apart from the list's own conditions, whose index SQLite would prefer.
        named: Any = QuerySet(rows.model, using=rows.db).filter(is_named)
        return rows.filter(pk__in=list(named.values_list("pk", flat=True)[: _lists.STRETCH]))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        context: dict[str, Any] = {"title": str(self.opts.verbose_name_plural).capitalize()}
        if (term := request.GET.get(SEARCH_VAR, "")).strip() and "\0" not in term:
            context["elsewhere"] = list(self._matches_elsewhere(request, term))
        return super().changelist_view(request, context | (extra_context or {}))

    def _matches_elsewhere(self, request: HttpRequest, term: str) -> Iterator[tuple[str, str]]:
        here = self.get_queryset(request)
        is_id = self._named(here, term).exists()
        for other in self.visible_admins(request):
            for alias in _settings.databases():
                rows = _lists.visible(other.model, alias)
                if (other, alias) == (self, here.db):
                    continue
                parts = [other._named(rows, term)] if is_id else other.search(rows, term)[0]
                # In order: `exists()` would look for a match from the table's oldest row on.
                if any(part.values("pk").order_by("-created_at")[:1] for part in parts):
                    name = f"{other.opts.verbose_name_plural}"
                    name += f" ({alias})" if database(alias) else ""
                    yield name, other.list_url(None, alias, q=term)

    def action_checkbox(self, obj: Any) -> SafeString:
        label = _("Select %(key)s") % {"key": obj.key}
        box = forms.CheckboxInput({"class": "action-select", "aria-label": label}, lambda _: False)
        return box.render(ACTION_CHECKBOX_NAME, self.as_seen(obj))

    def response_action(self, request: Any, queryset: Any, *args: Any, **kwargs: Any) -> Any:
        """Our actions get the ticks. The queryset is the list as it is now, which nobody saw."""
        ticks, action = request.POST.getlist(ACTION_CHECKBOX_NAME), request.POST.get("action")
        if ticks and action in self.get_actions(request):
            return getattr(self, action)(request, ticks)
        return super().response_action(request, queryset, *args, **kwargs)

    # One row

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        with suppress(ValidationError, ValueError):
            for alias in _settings.databases():
                rows = self.for_list(_lists.visible(self.model, alias)).defer(None)
                for row in rows.filter(**{self.id_field: object_id}):
                    return row
        return None

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        if request.method == "POST" or not self.has_view_permission(request):
            raise PermissionDenied
        return self.detail_view(request, object_id)

    # Django's log has nothing on these rows.
    history_view = change_view

    def page(self, request: HttpRequest, template: str, alias: str, **context: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        frame = {"opts": self.opts, "media": self.media, "list_url": self.list_url(request, alias)}
        context = self.admin_site.each_context(request) | frame | context
        return TemplateResponse(request, f"django_idempotency/{template}.html", context)

    def confirmation(
        self, request: HttpRequest, template: str, rows: Sequence[Any], **context: Any
    ) -> HttpResponse:
        context.setdefault("subjects", [_display.describe(each) for each in rows])
        if len(rows) == 1:
            context |= {"row": rows[0], "back_url": self.url_of(request, rows[0])}
        return self.page(request, template, rows[0]._state.db, **context)

    def history(self, request: HttpRequest, entries: Any) -> list[tuple[Any, str]]:
        entries = entries.order_by("created_at").defer("response_body")
        may_see = self.may(request, "view_reconciliation")
        return [(entry, self.link_to(request, entry)) for entry in entries] if may_see else []

    def unchanged(self, request: HttpRequest, object_id: str, reason: object) -> HttpResponse:
        messages.warning(request, _("Nothing was changed: %(reason)s") % {"reason": reason})
        return self.back_to(request, object_id)

    def back_to(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """To the row's page, or to the list if the row is gone."""
        row = self.get_object(request, object_id)
        return HttpResponseRedirect(self.url_of(request, row) if row else self.list_url(request))

    # Addresses

    def get_urls(self) -> list[URLPattern]:
        protect, prefix = self.admin_site.admin_view, f"django_idempotency_{self.opts.model_name}"
        patterns = [
            path(route, protect(getattr(self, f"{name}_view")), name=f"{prefix}_{name}")
            for name, route in self.routes.items()
        ] + super().get_urls()
        for each in patterns:
            each.callback = self._telling_of_lost_forms(each.callback)
        return patterns

    def _telling_of_lost_forms(self, view: Callable[..., Any]) -> Callable[..., Any]:
        """Django answers a form from an ended session with its login page, and forgets the form."""

        @wraps(view)
        def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            if request.method == "POST" and not self.admin_site.has_permission(request):
                message = _("Your session had ended, so nothing was changed. Please do it again.")
                messages.error(request, message, fail_silently=True)
            return view(request, *args, **kwargs)

        return wrapper

    def url(self, request: HttpRequest | None, name: str, *args: object, **query: str) -> str:
        """With the filters and search of the list that the request came from."""
        # Django's add_preserved_filters() does not know the list's address when it has a query.
        kept = dict(parse_qsl(self.get_preserved_filters(request))) if request else {}
        if name == "changelist":
            kept = dict(parse_qsl(kept.get("_changelist_filters", "")))
        name = f"admin:django_idempotency_{self.opts.model_name}_{name}"
        address = reverse(name, args=args, current_app=self.admin_site.name)
        return f"{address}?{urlencode(kept | query)}".removesuffix("?")

    def url_of(self, request: HttpRequest | None, row: Any, name: str = "change") -> str:
        return self.url(request, name, getattr(row, self.id_field))

    def link_to(self, request: HttpRequest, row: Any) -> str:
        """The page of a row of any model, or nothing if this operator may not see it."""
        for other in self.visible_admins(request) if row else ():
            if other.model in _lists_with(row):
                return other.url_of(None, row)
        return ""

    def list_url(self, request: HttpRequest | None, alias: str = "", **query: str) -> str:
        if database(alias):
            query["database"] = alias
        return self.url(request, "changelist", **query)


def _lists_with(row: Any) -> list[Any]:
    if not isinstance(row, Record):
        return [type(row)]
    if row.mode != Mode.RECEIPT:
        return [Reservation]
    return [CommandReceipt] if row.kind == Kind.REQUEST else [Reservation, CommandReceipt]


def database(alias: str) -> str:
    """It is named only where there is more than one."""
    return alias if len(_settings.databases()) > 1 else ""


def bare(term: str) -> str:
    return term.strip().strip(_QUOTES).strip() or term
