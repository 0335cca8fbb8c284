"""What the three admins share: they show and search, and never add, edit or delete."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.contrib.admin.views.main import SEARCH_VAR
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from .. import _settings, reconciliation
from .._http import keys
from ..models import CommandReceipt, Reconciliation, Record, Reservation, UtcNow
from . import _display, _filters, _lists, _search
from ._forms import NoteForm


class OperationAdmin(admin.ModelAdmin):
    id_field: str
    detail_template: str

    change_list_template = "django_idempotency/list.html"
    search_fields = ("key",)
    search_help_text = _("A whole key, command id, request id, caller or path.")
    paginator = _lists.CappedPaginator
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    list_max_show_all = 0
    sortable_by = ()

    class Media:
        css = {"all": ["django_idempotency/admin.css"]}

    # Permissions

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def may(self, request: Any, codename: str) -> bool:
        permitted = request.user.has_perm(f"django_idempotency.{codename}")
        return permitted and self.has_view_permission(request)

    def require(self, request: HttpRequest, codename: str) -> None:
        if not self.may(request, codename):
            raise PermissionDenied

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        # Django allows any column in the query string, which would let a viewer probe bodies.
        return lookup in _filters.PARAMETERS

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        # A site-wide action, such as an export, knows nothing of these permissions.
        actions = super().get_actions(request)
        return {name: action for name, action in actions.items() if name in (self.actions or ())}

    # The list

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[_lists.OperationList]:
        return _lists.OperationList

    def get_queryset(self, request: HttpRequest) -> Any:
        rows = self.model.objects.using(_filters.chosen_database(request))
        return rows.annotate(now=UtcNow()).defer("response_body", "response_headers", "notes")

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        if search_term.strip():
            queryset = _search.matching(queryset, search_term, _lists.MAX_LISTED)
        return queryset, False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        context = {
            "title": str(self.opts.verbose_name_plural).capitalize(),
            "matches_elsewhere": list(self._matches_elsewhere(request)),
            "max_listed": _lists.MAX_LISTED,
            **self.list_context(request),
        }
        return super().changelist_view(request, {**context, **(extra_context or {})})

    def list_context(self, request: HttpRequest) -> dict[str, Any]:
        return {}

    def _matches_elsewhere(self, request: HttpRequest) -> Iterator[dict[str, Any]]:
        if not (term := request.GET.get(SEARCH_VAR, "").strip()):
            return
        for model in (Reservation, CommandReceipt, Reconciliation):
            if not (other := self.visible_admin(request, model)):
                continue
            for alias in _settings.databases():
                is_here = other is self and alias == _filters.chosen_database(request)
                if not is_here and _search.matching(model.objects.using(alias), term, 1).exists():
                    yield {
                        "name": model._meta.verbose_name_plural,
                        "database": _display.database(alias),
                        "url": other.list_url(alias, q=term),
                    }

    @admin.display(description=_("endpoint"))
    def endpoint(self, operation: Any) -> str:
        return f"{operation.method} {Truncator(operation.path).chars(60)}"

    @admin.display(description=_("key"))
    def short_key(self, operation: Any) -> str:
        return Truncator(operation.key).chars(40)

    # One operation

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        if keys.fits(object_id, keys.ANY_UUID):
            for alias in _settings.databases():
                rows = self.model.objects.using(alias).annotate(now=UtcNow())
                for operation in rows.filter(**{self.id_field: object_id}):
                    return operation
        return None

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        if request.method == "POST" or not self.has_view_permission(request):
            raise PermissionDenied
        if (operation := self.get_object(request, object_id)) is None:
            return self.too_late(request, object_id)
        has_body = operation.response_body is not None
        shows_body = has_body and self.may(request, "view_response")
        can_erase = self.is_erasable(operation) and self.may(request, "erase_response")
        return self.page(
            request,
            self.detail_template,
            title=str(self.opts.verbose_name).capitalize(),
            operation=operation,
            database=_display.database(operation._state.db),
            notes=_display.notes(operation),
            has_body=has_body,
            stored=_display.response(operation) if shows_body else None,
            erase_url=self.keeping_filters(request, self.url_of(operation, "erase"))
            if can_erase
            else "",
            **self.detail_context(request, operation),
        )

    def detail_context(self, request: HttpRequest, operation: Any) -> dict[str, Any]:
        return {}

    def is_erasable(self, operation: Any) -> bool:
        return operation.response_body is not None or bool(operation.notes)

    def erase_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.require(request, "erase_response")
        operation = self.get_object(request, object_id)
        if operation is None or not self.is_erasable(operation):
            return self.too_late(request, object_id)
        form = NoteForm(posted(request))
        remains = self._newer_record_notice(request, operation)
        if not form.is_valid():
            title = _("Erase the response")
            return self.confirmation(request, "erase", title, form, [operation], remains=remains)
        try:
            reconciliation.erase_response(operation, by=request.user, **form.cleaned_data)
        except reconciliation.StateChanged:
            return self.too_late(request, object_id)
        self.message_user(request, _("The response was erased."), messages.SUCCESS)
        if remains:
            self.message_user(request, remains, messages.WARNING)
        return self.redirect(request, self.url_of(operation))

    def _newer_record_notice(self, request: HttpRequest, operation: Any) -> str:
        with_key = Record.objects.using(operation._state.db).filter(digest=operation.digest)
        if not (newer := with_key.exclude(command_id=operation.command_id).first()):
            return ""
        notice = _("This key has a newer record. What that one stores stays, and retries get it.")
        model = CommandReceipt if newer.mode == "receipt" else Reservation
        if not (other := self.visible_admin(request, model)):
            return str(notice)
        link = _("Open it to erase that too.")
        return format_html('{} <a href="{}">{}</a>', notice, other.url_of(newer), link)

    def too_late(self, request: HttpRequest, object_id: str) -> HttpResponse:
        self.say_too_late(request, object_id)
        operation = self.get_object(request, object_id)
        return self.redirect(request, self.url_of(operation) if operation else self.list_url())

    def say_too_late(self, request: HttpRequest, object_id: str) -> None:
        message = _("Nothing was changed: %(id)s is gone, or is not in a state that allows this.")
        values: dict[str, Any] = {"id": object_id}
        for alias in _settings.databases() if keys.fits(object_id, keys.ANY_UUID) else ():
            trail = Reconciliation.objects.using(alias).filter(command_id=object_id)
            trail = trail.exclude(action=Reconciliation.Action.LATE_RESULT)
            if entry := trail.order_by("created_at").last():
                message = _("Nothing was changed: %(who)s already settled %(key)s (%(action)s).")
                values = {
                    "who": entry.operator or _("the reconciler"),
                    "key": entry.key,
                    "action": entry.get_action_display().lower(),
                }
        self.message_user(request, message % values, messages.WARNING)

    # Pages and addresses

    def page(self, request: HttpRequest, template: str, **context: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        shown = context.get("operation") or context["operations"][0]
        list_url = self.keeping_filters(request, self.list_url(shown._state.db))
        common = {"opts": self.opts, "media": self.media, "list_url": list_url}
        context = {**self.admin_site.each_context(request), **common, **context}
        return TemplateResponse(request, f"django_idempotency/{template}.html", context)

    def confirmation(
        self,
        request: HttpRequest,
        template: str,
        title: Any,
        form: forms.Form,
        operations: Sequence[Any],
        **context: Any,
    ) -> HttpResponse:
        back_url = self.url_of(operations[0]) if len(operations) == 1 else self.list_url()
        back_url = self.keeping_filters(request, back_url)
        context.update(title=title, form=form, operations=operations, back_url=back_url)
        return self.page(request, template, **context)

    def get_urls(self) -> list[URLPattern]:
        return [self.route("<object_id>/erase/", "erase"), *super().get_urls()]

    def route(self, pattern: str, name: str) -> URLPattern:
        view = self.admin_site.admin_view(getattr(self, f"{name}_view"))
        return path(pattern, view, name=self._url_name(name))

    def url(self, name: str, *args: object) -> str:
        return reverse(f"admin:{self._url_name(name)}", args=args, current_app=self.admin_site.name)

    def url_of(self, operation: Any, name: str = "change") -> str:
        return self.url(name, getattr(operation, self.id_field))

    def list_url(self, alias: str | None = None, **query: str) -> str:
        if alias and _display.database(alias):
            query["database"] = alias
        return self.url("changelist") + (f"?{urlencode(query)}" if query else "")

    def keeping_filters(self, request: HttpRequest, url: str) -> str:
        """The address, with the filters and search of the list that the operator came from."""
        context = {"preserved_filters": self.get_preserved_filters(request), "opts": self.opts}
        return add_preserved_filters(context, url)  # type: ignore[arg-type]

    def redirect(self, request: HttpRequest, url: str) -> HttpResponse:
        return HttpResponseRedirect(self.keeping_filters(request, url))

    def visible_admin(self, request: HttpRequest, model: Any) -> Any:
        if not self.admin_site.is_registered(model):
            return None
        other = self.admin_site.get_model_admin(model)
        return other if other.has_view_permission(request) else None

    def _url_name(self, name: str) -> str:
        return f"{self.opts.app_label}_{self.opts.model_name}_{name}"


def posted(request: HttpRequest) -> Any:
    return request.POST if request.method == "POST" else None
